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

DAEMON_TIMEOUT = 0.5  # seconds that `alloc` and `cancel`, which are not awaited, may block the event loop


class TaskCancelled(Cancelled, asyncio.CancelledError):
    """Raised by awaiting a cancelled request. As for a cancelled future, it is a `CancelledError`."""


def _keeps_its_result(request: Operation, error: BaseException) -> bool:
    """Whether to ignore `error`, because queueing the message again could need still more memory."""
    return request.finished and isinstance(error, MemoryError)


class Request(BaseRequest):
    """A started operation, to be awaited. Cancelling the task that awaits it leaves it posted."""

    def __await__(self) -> Generator[Any, None, Any]:
        waiter: LoopWaiter = self._owner()._waiter
        if not waiter.ready(self._request):
            yield from waiter.wait([self._request]).__await__()
        return self._request.result(TaskCancelled)

    def _owner(self) -> Endpoint:
        return self._endpoint  # type: ignore[return-value]

    # The methods below are the part of a future that `asyncio.wait` needs. A request does not claim to be a
    # future, because `asyncio.wait_for` would then cancel it on a time-out.

    def cancelled(self) -> bool:
        """Whether the request was cancelled, or ended by `close()`."""
        return self._request.cancelled

    def result(self) -> Any:
        """What awaiting the request would return or raise. Raises `InvalidStateError` while it is pending."""
        if not self.done():
            raise asyncio.InvalidStateError("the request is still pending")
        return self._request.result(TaskCancelled)

    def exception(self) -> BaseException | None:
        """The request's error, or None. Raises as `result` does if the request is pending or cancelled."""
        try:
            self.result()
        except BaseException as error:
            if error is not self._request.error:
                raise
        return self._request.error

    def add_done_callback(
        self, callback: Callable[[Request], object], *, context: Context | None = None
    ) -> None:
        """Have the event loop call `callback(request)` once the request is done."""
        owner = self._owner()
        self.remove_done_callback(callback)
        waker = owner._callbacks[self, callback] = owner._waiter.enlist([self._request])
        waker.future.add_done_callback(partial(self._call_back, callback), context=context)

    def _call_back(self, callback: Callable[[Request], object], _: object) -> None:
        if self.remove_done_callback(callback):
            callback(self)

    def remove_done_callback(self, callback: Callable[[Request], object]) -> int:
        """Undo `add_done_callback`. Returns how many callbacks were removed."""
        waker = self._owner()._callbacks.pop((self, callback), None)
        if waker is not None:
            self._owner()._waiter.discharge([self._request], waker)
        return waker is not None


class Endpoint(BaseEndpoint):
    """A named mailbox. `nodefabric.open` makes one.

    Cancelling a task that is in one of these calls is safe. A receive loses no message, and a send arrives
    whole or not at all. Once the call has raised, its buffer is never touched again.
    """

    def __init__(self, attachment: Attachment) -> None:
        super().__init__(attachment, DAEMON_TIMEOUT)
        self._waiter = LoopWaiter(self._core)
        self._callbacks: dict[tuple[Request, object], Waker] = {}
        attachment.loop = asyncio.get_running_loop()

    def _waiting(self, request: Operation) -> Awaitable[None] | None:
        """None if the request has finished, and otherwise an awaitable that waits for it.

        This is not itself a coroutine, because creating one takes memory. A `MemoryError` at that point would
        lose a message that the receive has already taken.
        """
        try:
            return None if self._waiter.ready(request) else self._settle(request)
        except BaseException as error:
            if not _keeps_its_result(request, error):
                self._core.retract(request)
                self._core.wait(request, DAEMON_TIMEOUT)
                raise
        return None

    async def _settle(self, request: Operation) -> None:
        """Wait for the request. If the task is cancelled, retract it, and wait until its buffer is free."""
        try:
            await self._waiter.wait([request])
        except GeneratorExit:
            raise  # the garbage collector is closing a forgotten task, perhaps on another thread
        except BaseException as error:
            if not _keeps_its_result(request, error):
                self._core.retract(request)
                await self._waiter.outlast(request)
                raise

    async def _complete(self, request: Operation) -> Any:
        if (waiting := self._waiting(request)) is not None:
            await waiting
        return request.hand_over(TaskCancelled)

    async def send(self, to: Address, data: Buffer, tag: Tag = 0) -> None:
        """Send `data` to an endpoint. Returns when `data` may be reused.

        If the task is cancelled, the message arrives whole or not at all.
        """
        request = self._send(to, data, tag, False)
        if (waiting := self._waiting(request)) is not None:  # `_complete`, inlined to save a coroutine
            await waiting
        request.result(TaskCancelled)
        self._core.give_way()

    async def recv(self, source: Address | None = None, tag: Tag | None = None) -> Message:
        """Receive the next message that matches. `None` matches any source or tag.

        If the task is cancelled, the message stays queued, in its original order.
        """
        request = self._receive(source, tag)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        message: Message = request.hand_over(TaskCancelled)
        return message

    async def recv_into(
        self, buffer: Buffer, source: Address | None = None, tag: Tag | None = None
    ) -> Envelope:
        """Like `recv`, into the start of `buffer`. Raises `Truncated` if the buffer is too small.

        If the task is cancelled, the message stays queued, though `buffer` may already hold part of it.
        """
        request = self._receive_into(buffer, source, tag, True)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        envelope: Envelope = request.hand_over(TaskCancelled)
        return envelope

    async def send_object(self, to: Address, obj: object, tag: Tag = 0) -> None:
        """Pickle `obj` into one message. Returns when `obj` may be changed. Cancellation is as for `send`."""
        await self._complete(self._send_object(to, obj, tag, False))
        self._core.give_way()

    async def recv_object(self, source: Address | None = None, tag: Tag | None = None) -> Any:
        """Receive the next message that matches, and unpickle it. Cancellation is as for `recv`.

        Unpickling runs whatever code the sender chose.
        """
        request = self._receive(source, tag)
        if (waiting := self._waiting(request)) is not None:
            await waiting
        return self._object_in(request.hand_over(TaskCancelled), request)

    async def probe(
        self, source: Address | None = None, tag: Tag | None = None, wait: bool = True
    ) -> Envelope | None:
        """The envelope of the next message that matches. The message stays queued.

        With `wait=False`, returns None if there is no such message yet.
        """
        contact = self._source(source)
        wanted = self._filter(tag)
        found = self._core.probe(contact, wanted) if wait else self._core.peek(contact, wanted, wait=False)
        if found is None and self._core.was_behind():  # the daemon holds records that did not fit the ring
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
        """Start a `send`. Leave `data` unchanged until the request is done."""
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
        """Every result in order, or the first error once all the requests are done.

        If the task is cancelled, the requests stay posted.
        """
        operations = self._requests(requests)
        for operation in operations:
            if not self._waiter.ready(operation):
                await self._waiter.wait([operation])
        return self._results(operations)

    async def wait_any(self, requests: Iterable[Request]) -> Request:
        """Return one of the requests that is done. If the task is cancelled, they all stay posted."""
        handles = list(requests)
        if not handles:
            raise ValueError("there is no request to wait for")
        await self._waiter.wait(self._requests(handles))
        return next(handle for handle in handles if handle._request.finished)

    def messages(self, source: Address | None = None, tag: Tag | None = None) -> AsyncIterator[Message]:
        """Repeat `recv` until the endpoint is closed. Neither `break` nor cancellation loses a message."""
        self._source(source)
        self._filter(tag)
        return Messages(self, source, tag)

    async def lost(self, address: Address) -> None:
        """Wait until the endpoint that is now open at `address` closes, dies or becomes unreachable."""
        await self._complete(self._core.begin(WATCH, self._core.resolve(address)))

    async def flush(self) -> None:
        """Wait until every earlier send is at its receiver's node. Raises any send error not yet seen.

        Cancelling the task ends only the wait, and the sends go on.
        """
        await self._complete(self._core.begin(FLUSH))

    async def close(self) -> None:
        """Cancel receives, refuse new messages, and wait for the sends that have not returned.

        If the task is cancelled, those sends are aborted and the endpoint still closes.
        """
        await self._close(False)

    async def _close(self, abort: bool) -> None:
        try:
            await self._waiter.wait([self._attachment.begin_close(abort)], patient=True)
        finally:
            self._waiter.leave()
            self._attachment.detach()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            return await self._close(False)
        # If the daemon is stuck, the exception that ends the block matters more than an orderly close.
        timer = asyncio.get_running_loop().call_later(ABORT_TIMEOUT, self._attachment.fail_pending)
        try:
            await self._close(True)
        finally:
            timer.cancel()


class Messages:
    """The iterator of `messages()`.

    Unlike an async generator, it leaves nothing to clean up after `break`.
    """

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
