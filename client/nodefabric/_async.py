"""The asyncio endpoint."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self

from fabric_core.client.errors import Cancelled
from fabric_core.client.requests import FLUSHING, REACHING, WATCHING
from fabric_core.client.requests import Request as Operation
from nodefabric._face import Address, Face, Handle, Tag, outcome
from nodefabric._loop import LoopWaiter

if TYPE_CHECKING:
    from nodefabric._attachment import Attachment
    from nodefabric._messages import Envelope, Message
    from nodefabric._types import Buffer


class TaskCancelled(Cancelled, asyncio.CancelledError):
    """Awaiting a cancelled request is like awaiting a cancelled future."""


class Request(Handle):
    """A started operation, to be awaited. Cancelling the task that awaits it leaves it posted."""

    _waiter: LoopWaiter

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._waiter.ready(self._request):
            yield from self._waiter.wait([self._request]).__await__()
        return outcome(self._request, TaskCancelled)


class Endpoint(Face):
    """A named mailbox. `nodefabric.open` makes one.

    A receive whose task is cancelled loses no message. A cancelled send arrives whole or not at all.
    """

    def __init__(self, attachment: Attachment) -> None:
        super().__init__(attachment)
        self._waiter = LoopWaiter(self._engine)

    async def _settle(self, request: Operation) -> None:
        try:
            await self._waiter.wait([request])
        except GeneratorExit:
            raise  # the garbage collector ends a forgotten task, perhaps from inside the engine
        except BaseException:
            self._engine.retract(request)
            raise

    async def _complete(self, request: Operation) -> Any:
        if not self._waiter.ready(request):
            await self._settle(request)
        return outcome(request, TaskCancelled)

    async def send(self, to: Address, data: Buffer, tag: Tag = 0) -> None:
        """Returns when `data` may be reused."""
        request = self._send(to, data, tag)
        if not self._waiter.ready(request):  # as `_complete` does, less the cost of a second coroutine
            await self._settle(request)
        outcome(request, TaskCancelled)
        self._engine.give_way()

    async def recv(self, source: Address | None = None, tag: Tag | None = None) -> Message:
        """The next message that fits. `None` fits any source or tag."""
        request = self._receive(source, tag)
        if not self._waiter.ready(request):
            await self._settle(request)
        message: Message = outcome(request, TaskCancelled)
        return message

    async def recv_into(
        self, buffer: Buffer, source: Address | None = None, tag: Tag | None = None
    ) -> Envelope:
        """Like `recv`, into the start of `buffer`. Raises `Truncated` if that is too small."""
        envelope: Envelope = await self._complete(self._receive_into(buffer, source, tag))
        return envelope

    async def probe(
        self, source: Address | None = None, tag: Tag | None = None, wait: bool = True
    ) -> Envelope | None:
        """The envelope of the next match, which stays queued. Without `wait`, None if there is none."""
        found = self._probe(source, tag, wait)
        if found is not None:
            envelope: Envelope = await self._complete(found)
            return envelope
        if self._has_died(source):
            await self._complete(self._engine.begin(REACHING, self._source(source)))
        await asyncio.sleep(0)  # a loop that polls must not starve the task that it waits for
        return None

    def _started(self, operation: Operation) -> Request:
        request = Request()
        request._waiter = self._waiter
        self._handle(request, operation)
        return request

    def isend(self, to: Address, data: Buffer, tag: Tag = 0) -> Request:
        """Start a `send`."""
        return self._started(self._send(to, data, tag))

    def irecv(self, source: Address | None = None, tag: Tag | None = None) -> Request:
        """Start a `recv`."""
        return self._started(self._receive(source, tag))

    def irecv_into(self, buffer: Buffer, source: Address | None = None, tag: Tag | None = None) -> Request:
        """Start a `recv_into`."""
        return self._started(self._receive_into(buffer, source, tag))

    def _results(self, operations: list[Operation]) -> list[Any]:
        return [outcome(operation, TaskCancelled) for operation in operations]

    async def wait_all(self, requests: Iterable[Request]) -> list[Any]:
        """Every result, in order. The first error is raised once all have settled."""
        operations = self._requests(requests)
        for operation in operations:
            if not self._waiter.ready(operation):
                await self._waiter.wait([operation])
        return self._results(operations)

    async def wait_any(self, requests: Iterable[Request]) -> Request:
        """One of the requests that has finished."""
        handles = list(requests)
        if not handles:
            raise ValueError("there is no request to wait for")
        await self._waiter.wait(self._requests(handles))
        return next(handle for handle in handles if handle._request.finished)

    def messages(self, source: Address | None = None, tag: Tag | None = None) -> AsyncIterator[Message]:
        """Repeated `recv`, until the endpoint is closed."""
        self._source(source)
        self._filter(tag)
        return Messages(self, source, tag)

    async def lost(self, address: Address) -> None:
        """Returns when that endpoint's present life ends."""
        await self._complete(self._engine.begin(WATCHING, self._contact(address)))

    async def flush(self) -> None:
        """Returns when every earlier send is at its receiver's node. Raises any send error not yet seen."""
        await self._complete(self._engine.begin(FLUSHING, None))

    async def close(self) -> None:
        """Cancel receives, refuse new messages, and wait for the sends that have not returned.

        Cancelling it aborts those sends.
        """
        await self._close(False)

    async def _close(self, abort: bool) -> None:
        try:
            for request in self._attachment.begin_close(abort):
                if not request.finished:
                    await self._waiter.wait([request])
        finally:
            self._waiter.leave()
            self._attachment.detach()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            async with asyncio.timeout(None if kind is None else self._attachment.ABORT_TIMEOUT):
                await self._close(kind is not None)
        except TimeoutError:
            pass  # the daemon is stuck, and the exception that ends the block matters more


class Messages:
    """Not an asynchronous generator, so that `break` leaves nothing to clean up."""

    def __init__(self, endpoint: Endpoint, source: Address | None, tag: Tag | None) -> None:
        self._endpoint = endpoint
        self._source = source
        self._tag = tag

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        endpoint = self._endpoint
        if endpoint._attachment.closed:
            raise StopAsyncIteration
        request = endpoint._receive(self._source, self._tag)
        if not endpoint._waiter.ready(request):
            await endpoint._settle(request)
        if request.cancelled:
            raise StopAsyncIteration
        message: Message = outcome(request, TaskCancelled)
        return message
