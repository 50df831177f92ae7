"""`Grequest`: a request that the program completes itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from nodefabric._libnf.core import CUSTOM
from nodefabric.MPI._errors import call_back
from nodefabric.MPI._operations import Operation
from nodefabric.MPI._request import Request
from nodefabric.MPI._status import Status
from nodefabric.MPI._world import COMM_SELF

Callback = Callable[..., None] | None


class Generalized(Operation):
    def __init__(self, callbacks: dict[str, Callback], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        communicator = COMM_SELF._communicator
        super().__init__(communicator, communicator.core.begin(CUSTOM, None, "a generalized request"))
        self.callbacks, self.args, self.kwargs = callbacks, args, kwargs
        self.result: Any = None
        self.released = False

    def _call(self, name: str, *leading: object) -> None:
        if (callback := self.callbacks[name]) is not None:
            call_back(callback, *leading, *self.args, **self.kwargs)

    def report(self, status: Status | None) -> None:
        super().report(status)
        self._call("query", Status() if status is None else status)

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.report(status)
        self._call("free")
        return self.result

    def cancel(self) -> None:
        self._call("cancel", self.is_complete())

    def release(self) -> None:
        self.released = True
        if self.is_complete():
            self._call("free")

    def complete(self, result: Any) -> None:
        assert self.request is not None
        self.result = result
        self.communicator.core.finish(self.request)
        if self.released:
            self._call("free")


class Grequest(Request):
    """A generalized request. It can be waited for together with requests of any other kind."""

    @classmethod
    def _admits(cls, state: Operation) -> bool:
        return isinstance(state, Generalized)

    @classmethod
    def Start(
        cls,
        query_fn: Callback = None,
        free_fn: Callback = None,
        cancel_fn: Callback = None,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Self:
        return cls._of(
            Generalized({"query": query_fn, "free": free_fn, "cancel": cancel_fn}, args or (), kwargs or {})
        )

    def complete(self, obj: Any = None) -> None:
        assert isinstance(self._live, Generalized)
        self._live.complete(obj)

    Complete = complete
