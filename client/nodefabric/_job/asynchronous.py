"""The asyncio endpoint of a rank."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nodefabric._collectives.calls import Call
from nodefabric._endpoint.asynchronous import Endpoint, TaskCancelled
from nodefabric._errors import Cancelled
from nodefabric._job.base import Member

if TYPE_CHECKING:
    from nodefabric._types import Buffer


class JoinedEndpoint(Member, Endpoint):
    """An endpoint that knows its job. It takes a rank wherever it takes an address.

    All ranks call the same collectives in the same order. If a collective fails or is cancelled on one rank,
    it raises on the ranks that wait for that rank. Its buffers are then undefined, and later collectives
    still work.
    """

    async def barrier(self) -> None:
        """Returns once every rank has called it."""
        await self._run(self._calls.barrier())

    async def broadcast(self, buffer: Buffer, root: int = 0) -> None:
        """Fill every rank's `buffer` with the root's. All have the same size."""
        await self._run(self._calls.broadcast(buffer, root))

    async def allreduce(self, array: Buffer, op: str = "sum") -> None:
        """Combine all ranks' arrays in place, by sum, prod, max, min, land, lor, lxor, band, bor or bxor."""
        await self._run(self._calls.allreduce(array, op))

    async def allgather(self, data: Buffer) -> list[memoryview]:
        """Every rank's `data`, by rank. Sizes may differ."""
        return list(await self._run(self._calls.allgather(data)))

    async def alltoall(self, blocks: Sequence[Buffer]) -> list[memoryview]:
        """Send the i-th block to rank i. Returns what each rank sent here. Sizes may differ."""
        return list(await self._run(self._calls.alltoall(blocks)))

    async def _run(self, call: Call) -> Any:
        run, schedule = call
        request = run.start(schedule)
        try:
            if not self._waiter.ready(request):
                await self._waiter.wait([request])
        except (asyncio.CancelledError, MemoryError) as error:
            cause = "ran out of memory" if isinstance(error, MemoryError) else "was cancelled"
            run.abandon(Cancelled(f"its task {cause}"))
            await self._waiter.outlast(request)
            raise
        request.result(TaskCancelled)
        return run.result
