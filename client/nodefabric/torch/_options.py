"""The arguments after the tensors in a call: torch's options object, or single options."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from torch.distributed import ReduceOp


def seconds(timeout: timedelta | None) -> float | None:
    """Torch uses zero or less to mean no time-out."""
    return None if timeout is None or timeout <= timedelta(0) else timeout.total_seconds()


class Options:
    """Each option has a type of its own, so the arguments' order and names do not matter."""

    op: Any = ReduceOp.SUM
    root = 0
    timeout: float | None = None
    asynchronous = True

    def __init__(self, *given: Any, **named: Any) -> None:
        for value in (*given, *named.values()):
            if hasattr(value, "asyncOp"):
                self.op = getattr(value, "reduceOp", self.op)
                self.root = getattr(value, "rootRank", 0)
                self.timeout, self.asynchronous = seconds(value.timeout), value.asyncOp
            elif isinstance(value, int):
                self.root = value
            elif isinstance(value, timedelta):
                self.timeout = seconds(value)
            elif isinstance(value, ReduceOp):
                self.op = value
            elif value is not None:
                raise TypeError(f"expected options, a root, a ReduceOp or a timedelta, not {value!r}")
