# compile: cython
"""The blocking endpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from fabric_core.limits import NEVER
from nodefabric._endpoint.attachment import ABORT_TIMEOUT
from nodefabric._endpoint.base import Address, BaseEndpoint, BaseRequest, Tag
from nodefabric._endpoint.wording import describe
from nodefabric._errors import Cancelled
from nodefabric._libnf.core import FLUSH, REACH, WATCH, deadline_after
from nodefabric._libnf.core import Request as Operation

if TYPE_CHECKING:
    from nodefabric._libnf.core import Envelope, Message
    from nodefabric._types import Buffer


class Request(BaseRequest):
    """A started operation. It holds its buffer, and completes even if it is dropped."""

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for the request, and return its result. After `TimeoutError` or Ctrl-C it is still posted."""
        if not self._endpoint._core.wait(self._request, timeout):
            raise TimeoutError(f"the request is still pending after {timeout} s")
        return self._request.result(Cancelled)


class Endpoint(BaseEndpoint):
    """A named mailbox, safe to share between threads. `nodefabric.sync.open` makes one.

    A receive that times out or is interrupted, as by Ctrl-C, loses no message. A send that times out is not
    delivered, and an interrupted one arrives whole or not at all. Once a call has raised, its buffer is never
    touched again.
    """

    def _complete(self, request: Operation, deadline: int) -> Any:
        """Wait for the request's result. A time-out or an interruption takes the request back first."""
        core = self._core
        try:
            if request.finished or core.wait_until(request, deadline) or not core.abandon(request):
                return request.hand_over(Cancelled)
        except BaseException as error:
            if error is not request.error:
                core.retract(request)
                core.wait(request, None)
            raise
        raise TimeoutError(f"{describe(request)} timed out")

    def send(self, to: Address, data: Buffer, tag: Tag = 0, timeout: float | None = None) -> None:
        """Send `data` to an endpoint. Returns when `data` may be reused.

        After `TimeoutError` the message is not delivered. After Ctrl-C it arrives whole or not at all.
        """
        deadline: int = NEVER if timeout is None else deadline_after(timeout)
        if not self._core.send_at_once(to, data, tag, 0):
            self._complete(self._send(to, data, tag, timeout is not None), deadline)

    def recv(
        self, source: Address | None = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Message:
        """Receive the next message that matches. `None` matches any source or tag.

        After `TimeoutError` or Ctrl-C the message stays queued, in its original order.
        """
        deadline: int = NEVER if timeout is None else deadline_after(timeout)
        message = self._core.receive_at_once(source, tag, 0, None, deadline)
        if message is None:
            message = self._complete(self._receive(source, tag), deadline)
        return message  # type: ignore[no-any-return]

    def recv_into(
        self,
        buffer: Buffer,
        source: Address | None = None,
        tag: Tag | None = None,
        timeout: float | None = None,
    ) -> Envelope:
        """Like `recv`, into the start of `buffer`. Raises `Truncated` if the buffer is too small.

        After `TimeoutError` or Ctrl-C the message stays queued, though `buffer` may already hold part of it.
        """
        deadline: int = NEVER if timeout is None else deadline_after(timeout)
        envelope = None if buffer is None else self._core.receive_at_once(source, tag, 0, buffer, deadline)
        if envelope is None:
            envelope = self._complete(self._receive_into(buffer, source, tag, True), deadline)
        return envelope  # type: ignore[no-any-return]

    def send_object(self, to: Address, obj: object, tag: Tag = 0, timeout: float | None = None) -> None:
        """Pickle `obj` into one message. Returns when `obj` may be changed. Times out as `send` does."""
        deadline = deadline_after(timeout)
        self._complete(self._send_object(to, obj, tag, timeout is not None), deadline)
        self._core.give_way()

    def recv_object(
        self, source: Address | None = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Any:
        """Receive the next message that matches, and unpickle it. Times out as `recv` does.

        Unpickling runs whatever code the sender chose.
        """
        deadline = deadline_after(timeout)
        request = self._receive(source, tag)
        return self._object_in(self._complete(request, deadline), request)

    def probe(
        self,
        source: Address | None = None,
        tag: Tag | None = None,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Envelope | None:
        """The envelope of the next message that matches. The message stays queued.

        With `wait=False`, returns None if there is no such message yet.
        """
        deadline = deadline_after(timeout)
        contact = self._source(source)
        found = (self._core.probe if wait else self._core.peek)(contact, self._filter(tag))
        if found is None and self._has_died(contact):
            self._complete(self._core.begin(REACH, contact), deadline)
        return None if found is None else self._complete(found, deadline)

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

    def wait_all(self, requests: Iterable[Request], timeout: float | None = None) -> list[Any]:
        """Every result in order, or the first error once all the requests are done.

        After `TimeoutError` or Ctrl-C the requests stay posted.
        """
        deadline = deadline_after(timeout)
        operations = self._requests(requests)
        operation: Operation
        for operation in operations:
            if not operation.finished and not self._core.wait_until(operation, deadline):
                raise TimeoutError(f"{describe(operation)} is still pending after {timeout} s")
        return [operation.result(Cancelled) for operation in operations]

    def wait_any(self, requests: Iterable[Request], timeout: float | None = None) -> Request:
        """Return one of the requests that is done. After `TimeoutError` or Ctrl-C they all stay posted."""
        handles = list(requests)
        if not handles:
            raise ValueError("there is no request to wait for")
        operations = self._requests(handles)
        finished = self._core.wait_any(operations, timeout)
        if finished is None:
            raise TimeoutError(f"no request finished in {timeout} s")
        return handles[operations.index(finished)]

    def messages(
        self, source: Address | None = None, tag: Tag | None = None, timeout: float | None = None
    ) -> Iterator[Message]:
        """Repeat `recv` until the endpoint is closed. `timeout` applies to each message."""
        contact = self._source(source)
        wanted = self._filter(tag)
        while not self._attachment.closed:
            deadline = deadline_after(timeout)
            try:
                message = self._complete(self._core.receive(contact, wanted, 0, None), deadline)
            except Cancelled:
                return
            yield message

    def lost(self, address: Address, timeout: float | None = None) -> None:
        """Wait until the endpoint that is now open at `address` closes, dies or becomes unreachable."""
        deadline = deadline_after(timeout)
        self._complete(self._core.begin(WATCH, self._core.resolve(address)), deadline)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every earlier send is at its receiver's node. Raises any send error not yet seen.

        A time-out ends only the wait, and the sends go on.
        """
        deadline = deadline_after(timeout)
        self._complete(self._core.begin(FLUSH), deadline)

    def close(self, timeout: float | None = None) -> None:
        """Cancel receives, refuse new messages, and wait for the sends that have not returned.

        After `timeout` those sends are aborted, and `TimeoutError` is raised.
        """
        self._close(False, timeout)

    def _close(self, abort: bool, timeout: float | None) -> None:
        deadline = deadline_after(timeout)
        try:
            if not self._core.wait_until(self._attachment.begin_close(abort), deadline) and not abort:
                for request in self._core.pending()[:1]:
                    raise TimeoutError(f"{describe(request)} was aborted after {timeout} s")
        finally:
            self._attachment.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(kind is not None, None if kind is None else ABORT_TIMEOUT)
