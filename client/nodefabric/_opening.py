"""`open` and `join` for asyncio. Both can be awaited or entered."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from nodefabric._daemon.control import SocketPath
from nodefabric._endpoint.asynchronous import Endpoint
from nodefabric._endpoint.attachment import Attachment
from nodefabric._job.asynchronous import JoinedEndpoint
from nodefabric._job.joining import CONNECT_TIMEOUT, attach_rank, meet

E = TypeVar("E", bound=Endpoint)
T = TypeVar("T")


class _Opening(Coroutine[Any, Any, E], Generic[E]):
    """A coroutine that is also an asynchronous context manager."""

    def __init__(self, opening: Coroutine[Any, Any, E]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, E]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> E:
        self._endpoint = await self._opening
        return self._endpoint

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        await self._endpoint.__aexit__(kind, *rest)


async def _in_own_thread(work: Callable[[], T], undo: Callable[[T], None]) -> T:
    """Run `work` on a new thread. If the task is cancelled, `undo` gets the result once there is one.

    The loop's executor has too few threads: when many ranks join in one process, each blocks a thread until
    all the others have come.
    """

    def undo_if_done(job: Future[T]) -> None:
        if not job.cancelled() and job.exception() is None:
            undo(job.result())

    pool = ThreadPoolExecutor(1)
    job = pool.submit(work)
    pool.shutdown(wait=False)
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        job.add_done_callback(undo_if_done)
        raise


def open(
    name: str | None = None, *, socket: SocketPath = None, connect_timeout: float | None = 30.0
) -> _Opening[Endpoint]:
    """Open an endpoint, under a unique name if none is given. Await the result, or use `async with`.

    A later call that names an endpoint which is not yet open waits `connect_timeout` seconds for it.
    Cancelling the task leaves no endpoint open.
    """

    async def opening() -> Endpoint:
        return Endpoint(
            await _in_own_thread(lambda: Attachment(name, socket, connect_timeout), Attachment.detach)
        )

    return _Opening(opening())


def join(
    *, socket: SocketPath = None, connect_timeout: float | None = CONNECT_TIMEOUT
) -> _Opening[JoinedEndpoint]:
    """Open this rank's endpoint, and wait for the other ranks. Await the result, or use `async with`.

    If no daemon is set up, a job on one machine gets a private one. Unless `connect_timeout` is given, a late
    rank is waited for as long as `fabricctl run` sees it alive. Cancelling the task closes the endpoint
    again.
    """

    async def joining() -> JoinedEndpoint:
        attachment, place = await _in_own_thread(
            lambda: attach_rank(socket, connect_timeout), lambda attached: attached[0].detach()
        )
        try:
            addresses = await _in_own_thread(
                lambda: meet(attachment.core, place, connect_timeout), lambda _: None
            )
        except BaseException:
            attachment.detach()
            raise
        return JoinedEndpoint(attachment, place.rank, addresses)

    return _Opening(joining())
