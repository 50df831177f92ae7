"""The blocking endpoint of a rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nodefabric._collectives.calls import Call
from nodefabric._endpoint.blocking import Endpoint
from nodefabric._job.base import Member

if TYPE_CHECKING:
    from nodefabric._types import Buffer


class JoinedEndpoint(Member, Endpoint):
    """An endpoint that knows its job. It takes a rank wherever it takes an address.

    All ranks call the same collectives in the same order. If a collective fails or times out on one rank, it
    raises on the ranks that wait for that rank. Its buffers are then undefined, and later collectives still
    work.
    """

    def barrier(self, timeout: float | None = None) -> None:
        """Returns once every rank has called it."""
        self._run(self._calls.barrier(), timeout)

    def broadcast(self, buffer: Buffer, root: int = 0, timeout: float | None = None) -> None:
        """Fill every rank's `buffer` with the root's. All have the same size."""
        self._run(self._calls.broadcast(buffer, root), timeout)

    def allreduce(self, array: Buffer, op: str = "sum", timeout: float | None = None) -> None:
        """Combine all ranks' arrays in place, by sum, prod, max, min, land, lor, lxor, band, bor or bxor."""
        self._run(self._calls.allreduce(array, op), timeout)

    def allgather(self, data: Buffer, timeout: float | None = None) -> list[memoryview]:
        """Every rank's `data`, by rank. Sizes may differ."""
        return list(self._run(self._calls.allgather(data), timeout))

    def alltoall(self, blocks: Sequence[Buffer], timeout: float | None = None) -> list[memoryview]:
        """Send the i-th block to rank i. Returns what each rank sent here. Sizes may differ."""
        return list(self._run(self._calls.alltoall(blocks), timeout))

    def _run(self, call: Call, timeout: float | None) -> Any:
        run, schedule = call
        return run.complete(schedule, timeout)
