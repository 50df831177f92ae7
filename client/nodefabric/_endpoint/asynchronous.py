# compile: cython
"""The asyncio endpoint."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from nodefabric._endpoint.attachment import ABORT_TIMEOUT, Attachment
from nodefabric._endpoint.base import Address, BaseEndpoint, BaseRequest, Tag
from nodefabric._endpoint.loop import LoopWaiter, Waker
from nodefabric._errors import Cancelled
from nodefabric._libnf.core import FLUSH, REACH, SYNC, WATCH
from nodefabric._libnf.core import Request as Operation

if TYPE_CHECKING:
    from nodefabric._libnf.core import Envelope, Message
    from nodefabric._types import Buffer

PATIENCE = 0.5  # seconds that `alloc` and `cancel`, which are not awaited, may hold the loop for the daemon


class TaskCancelled(Cancelled, asyncio.CancelledError):
    """Awaiting a cancelled request is like awaiting a cancelled future."""


class Request(BaseRequest):
    """A started operation, to be awaited. Cancelling the task that awaits it leaves it posted."""

    def __await__(self) -> Generator[Any, None, Any]:
        waiter: LoopWaiter = self._owner()._waiter
        if not waiter.ready(self._request):
            yield from waiter.wait([self._request]).__await__()
        return self._request.result(TaskCancelled)

    def _owner(self) -> Endpoint:
        return self._endpoint  # type: ignore[return-value]

    # As much of a future as `asyncio.wait` needs. It does not claim to be one, or `wait_for` would cancel it.

    def cancelled(self) -> bool:
        return self._request.cancelled

    def result(self) -> Any:
        if not self.done():
            raise asyncio.InvalidStateError("the request is still pending")
        return self._request.result(TaskCancelled)

    def exception(self) -> BaseException | None:
        try:
            self.result()
        except BaseException as error:
            if error is not self._request.error:
                raise
        return self._request.error

    def add_done_callback(
        self, callback: Callable[[Request], object], *, context: Context | None = None
    ) -> None:
        owner = self._owner()
        self.remove_done_callback(callback)
        waker = owner._callbacks[self, callback] = owner._waiter.enlist([self._request])
        waker.future.add_done_callback(partial(self._call_back, callback), context=context)

    def _call_back(self, callback: Callable[[Request], object], _: object) -> None:
        if self.remove_done_callback(callback):
            callback(self)

    def remove_done_callback(self, callback: Callable[[Request], object]) -> int:
        waker = self._owner()._callbacks.pop((self, callback), None)
        if waker is not None:
            self._owner()._waiter.discharge([self._request], waker)
        return waker is not None


class Endpoint(BaseEndpoint):
    """A named mailbox. `nodefabric.open` makes one.

    A receive whose task is cancelled loses no message. A cancelled send arrives whole or not at all.
    """

    def __init__(self, attachment: Attachment) -> None:
        super().__init__(attachment, PATIENCE)
        self._waiter = LoopWaiter(self._core)
        self._callbacks: dict[tuple[Request, object], Waker] = {}
        attachment.loop = asyncio.get_running_loop()

    def _waiting(self, request: Operation) -> Awaitable[None] | None:
        """What to await first, if anything. A receive makes no other coroutine: that may fail for memory."""
        try:
            return None if self._waiter.ready(request) else self._settle(request)
        except BaseException as error:
            if request.finished and isinstance(error, MemoryError):  # putting it back could take more
                return None
            self._core.retract(request)
            self._core.wait(request, PATIENCE)
            raise

    async def _settle(self, request: Operation) -> None:
        try:
            await self._waiter.wait([request])
        except GeneratorExit:
            raise  # the garbage collector ends a forgotten task, on any thread
        except BaseException as error:
            if request.finished and isinstance(error, MemoryError):
                return
            self._core.retract(request)
            await self._waiter.outlast(request)
            raise

    async def _complete(self, request: Operation) -> Any:
        if (waiting := self._waiting(request)) is not None:
            await waiting
        return request.hand_over(TaskCancelled)

    async def send(self, to: Address, data: Buffer, tag: Tag = 0) -> None:
        """Returns when `data` may be reused."""
        request = self._send(to, data, tag, False)
        if (waiting := self._waiting(request)) is not None:  # as `_complete`, less a second coroutine
            await waiting
        request.result(TaskCancelled)
        self._core.give_way()

    async def recv(self, source: Address | None = None, tag: Tag | None = None) -> Message:
        """The next message that fits. `None` fits any source or tag."""
        request = self._receive(source, tag)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        message: Message = request.hand_over(TaskCancelled)
        return message

    async def recv_into(
        self, buffer: Buffer, source: Address | None = None, tag: Tag | None = None
    ) -> Envelope:
        """Like `recv`, into the start of `buffer`. Raises `Truncated` if that is too small."""
        request = self._receive_into(buffer, source, tag, True)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        envelope: Envelope = request.hand_over(TaskCancelled)
        return envelope

    async def send_object(self, to: Address, obj: object, tag: Tag = 0) -> None:
        """Pickle `obj` into one message. Returns when it may be changed."""
        await self._complete(self._send_object(to, obj, tag, False))
        self._core.give_way()

    async def recv_object(self, source: Address | None = None, tag: Tag | None = None) -> Any:
        """The object in the next message that fits. Unpickling it runs whatever code its sender chose."""
        request = self._receive(source, tag)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        return self._object_in(request.hand_over(TaskCancelled), request)

    async def probe(
        self, source: Address | None = None, tag: Tag | None = None, wait: bool = True
    ) -> Envelope | None:
        """The envelope of the next match, which stays queued. Without `wait`, None if there is none."""
        contact = self._source(source)
        wanted = self._filter(tag)
        found = self._core.probe(contact, wanted) if wait else self._core.peek(contact, wanted, wait=False)
        if found is None and self._core.was_behind():
            await self._complete(self._core.begin(SYNC))
            found = self._core.peek(contact, wanted, wait=False)
        if found is not None:
            envelope: Envelope = await self._complete(found)
            return envelope
        if self._has_died(contact):
            await self._complete(self._core.begin(REACH, contact))
        await asyncio.sleep(0)  # a loop that polls must not starve the task that it waits for
        return None

    def isend(self, to: Address, data: Buffer, tag: Tag = 0) -> Request:
        """Start a `send`."""
        request: Request = self._started(Request.__new__(Request), self._send(to, data, tag, False))
        return request

    def irecv(self, source: Address | None = None, tag: Tag | None = None) -> Request:
        """Start a `recv`."""
        request: Request = self._started(Request.__new__(Request), self._receive(source, tag))
        return request

    def irecv_into(self, buffer: Buffer, source: Address | None = None, tag: Tag | None = None) -> Request:
        """Start a `recv_into`."""
        request: Request = self._started(
            Request.__new__(Request), self._receive_into(buffer, source, tag, False)
        )
        return request

    def _results(self, operations: list[Operation]) -> list[Any]:
        return [operation.result(TaskCancelled) for operation in operations]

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
        await self._complete(self._core.begin(WATCH, self._core.resolve(address)))

    async def flush(self) -> None:
        """Returns when every earlier send is at its receiver's node. Raises any send error not yet seen."""
        await self._complete(self._core.begin(FLUSH))

    async def close(self) -> None:
        """Cancel receives, refuse new messages, and wait for the sends that have not returned.

        Cancelling it aborts those sends.
        """
        await self._close(False)

    async def _close(self, abort: bool) -> None:
        try:
            await self._waiter.wait([self._attachment.begin_close(abort)])
        finally:
            self._waiter.leave()
            self._attachment.detach()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            async with asyncio.timeout(None if kind is None else ABORT_TIMEOUT):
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
        if (waiting := endpoint._waiting(request)) is not None:
            await waiting
        if request.cancelled:
            raise StopAsyncIteration
        message: Message = request.hand_over(TaskCancelled)
        return message
