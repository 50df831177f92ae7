"""How the lower-case calls turn objects into bytes and back."""

from __future__ import annotations

import os
import pickle as standard
from collections.abc import Callable, Iterable
from typing import Any

from fabric_core.native.memory import Memory, borrow
from nodefabric.MPI._buffer import buffer


class Pickle:
    """Call `MPI.pickle.__init__(dumps, loads)` to use another serialiser."""

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        if dumps is None and protocol is None:
            protocol = int(os.environ.get("MPI4PY_PICKLE_PROTOCOL", standard.HIGHEST_PROTOCOL))
        self._dumps: Callable[..., bytes] = dumps or standard.dumps
        self._loads: Callable[..., Any] = loads or standard.loads
        self.PROTOCOL = protocol
        self.THRESHOLD = 1 << 18 if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any) -> Any:
        return self._loads(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        """The pickle, and apart from it the buffers of at least `THRESHOLD` bytes."""
        apart = []

        def in_band(candidate: standard.PickleBuffer) -> bool:
            if small := candidate.raw().nbytes < self.THRESHOLD:
                return small
            apart.append(buffer(candidate))
            return False

        return standard.dumps(obj, standard.HIGHEST_PROTOCOL, buffer_callback=in_band), apart

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return standard.loads(data, buffers=buffers)


pickle = Pickle()


def dumped(obj: Any) -> Memory:
    return borrow(pickle.dumps(obj))


def loaded(data: Memory | None) -> Any:
    """No bytes at all, as from `PROC_NULL`, mean None."""
    return pickle.loads(memoryview(data)) if data is not None and data.size else None
