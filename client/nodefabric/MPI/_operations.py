# compile: cython
"""Operations in progress, which are the state behind a `Request`, and the calls that start them.

Ranks finalize without waiting for each other, so a correct program may name a rank that has already gone.
Only a call that would block for that rank raises. If the rank died instead, the session ends the job.

A receive's operation and handle are allocated before the receive is posted, since a `MemoryError` afterwards
would lose the message. So is a send's operation, or nothing could stop the send from reading its buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from fabric_core.limits import NEVER
from fabric_core.native.memory import Memory
from nodefabric._errors import PeerLost
from nodefabric._libnf.core import Contact, Envelope, Request
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from nodefabric.MPI._data import Data
from nodefabric.MPI._error_classes import ERR_REQUEST, SUCCESS
from nodefabric.MPI._pickle import dumped, loaded
from nodefabric.MPI._raw import HandleBase
from nodefabric.MPI._session import session
from nodefabric.MPI._specs import plain_bytes, receivable, sendable
from nodefabric.MPI._status import Status

STANDARD: Final = 0
SYNCHRONOUS: Final = 1


class Operation:
    """The base of all operations, which collectives use directly. With no request, it is complete."""

    def __init__(self, communicator: Communicator, request: Request | None) -> None:
        self.communicator = communicator
        self.request = request
        self.withdrawn = False

    def current(self) -> Operation | None:
        """The operation to wait for, or None for a persistent request that is inactive."""
        return self

    def is_complete(self) -> bool:
        return self.request is None or (self.request.finished and not self.is_stranded())

    def is_stranded(self) -> bool:
        """Whether the peer has ended. A test then reports the operation as pending, and a wait raises."""
        return False

    def wait(self) -> None:
        if self.request is not None and not self.request.finished:
            self.communicator.core.wait(self.request, None)

    def finish(self, status: Status | None, unpickle: bool) -> Any:
        """Wait and conclude, for a blocking call. If the call is interrupted, abandon the operation."""
        try:
            self.wait()
        except BaseException:
            self.abandon()
            raise
        try:
            return self.conclude(status, unpickle)
        except MemoryError:  # the message waits for the next receive
            self.abandon()
            raise

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        """Report on an operation that has ended, and return the object that it brought."""
        self.report(status)
        return None

    def report(self, status: Status | None) -> None:
        if status is not None:
            status._fill(ANY_SOURCE, ANY_TAG, 0, self.withdrawn)
        self.check()

    def check(self) -> None:
        if self.request is not None and self.request.error is not None and not self.withdrawn:
            raise self.communicator.translate(self.request.error)

    def cancel(self) -> None:
        raise self.communicator.fail(ERR_REQUEST, "only a send or a receive can be cancelled")

    def abandon(self) -> None:
        if self.request is not None:
            self.communicator.core.retract(self.request)
            self.wait()

    def release(self) -> None:
        """The program has freed its request, and will not ask again."""


class Transfer(Operation):
    """A send or a receive."""

    def is_stranded(self) -> bool:
        return self.request is not None and isinstance(self.request.error, PeerLost) and not self.withdrawn

    def cancel(self) -> None:
        if self.request is not None and (self.communicator.core.cancel(self.request) or self.is_stranded()):
            self.withdrawn = True


class StandardSend(Transfer):
    """A standard send, which may complete without ever being received."""

    def finish(self, status: Status | None, unpickle: bool) -> Any:
        Transfer.finish(self, status, unpickle)
        self.communicator.core.give_way()
        return None

    def is_stranded(self) -> bool:
        return False

    def check(self) -> None:
        if (
            self.request is not None
            and self.request.error is not None
            and not isinstance(self.request.error, PeerLost)
        ):
            raise self.communicator.translate(self.request.error)


class Receive(Transfer):
    """The receive of a pickle, or a probe."""

    def report(self, status: Status | None) -> None:
        request = self.request
        if status is not None:
            if request is None:
                status._fill(PROC_NULL, ANY_TAG, 0, False)
            elif self.withdrawn:
                status._fill(ANY_SOURCE, ANY_TAG, 0, True)
            else:
                status._fill(
                    self.communicator.ranks.get(request.contact, ANY_SOURCE), request.tag, request.size, False
                )
        self.check()

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.report(status)
        if not unpickle or self.request is None or self.withdrawn:
            return None
        return loaded(self.request.memory)


class BufferReceive(Receive):
    """A receive into the program's buffer."""

    data: Data | None  # None if the buffer is contiguous, and once the message is unpacked
    buffer: Memory

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.report(status)
        return None

    def report(self, status: Status | None) -> None:
        self.finish_receive(self.request)
        Receive.report(self, status)

    def finish_receive(self, request: Request | None) -> None:
        data = self.data
        if data is not None and request is not None and request.error is None and not request.cancelled:
            data.finish_receive(self.buffer.part(0, request.size))
            self.data = None

    def release(self) -> None:
        if self.data is not None and self.request is not None:
            self.communicator.core.on_done(self.request, self.finish_receive)


class CompletedReceive(Transfer):
    """A receive that found its message waiting, and needed no request."""

    envelope: Envelope

    def report(self, status: Status | None) -> None:
        """As `Status._fill`, but allocates nothing: after a `MemoryError` the message would be lost."""
        if status is not None:
            communicator, envelope = self.communicator, self.envelope
            source: int = communicator.ranks.get(communicator.core.contact(envelope.source), ANY_SOURCE)
            words: Memory = status._words
            words.put4(0, source, envelope.tag, SUCCESS, envelope.size)
            words.put(32, False)


class Persistent(Operation):
    """The state of a persistent request. Each `start` makes a new operation."""

    def __init__(self, communicator: Communicator, starter: Callable[[], Operation]) -> None:
        Operation.__init__(self, communicator, None)
        self.starter = starter
        self.started: Operation | None = None

    def current(self) -> Operation | None:
        return self.started

    def start(self) -> None:
        if self.started is not None:
            raise self.communicator.fail(
                ERR_REQUEST, "the request is still active; wait for it before starting it again"
            )
        self.started = self.starter()


def wait_fast(handle: HandleBase) -> bool:
    """The fast path of `Wait`, for a plain send or receive that succeeds. False if it does not apply."""
    state = handle._state
    if type(state) is BufferReceive:
        receive: BufferReceive = state
        done = receive.data is None and _succeeds(receive)
    elif type(state) is StandardSend:
        send: StandardSend = state
        done = _succeeds(send)
    else:
        done = type(state) is CompletedReceive
    if done:
        handle._state = None
    return done


def _succeeds(operation: Operation) -> bool:
    request = operation.request
    if request is not None and not request.finished:
        operation.communicator.core.wait_until(request, NEVER)
    return request is None or request.succeeded


def wait_all_fast(handles: Any) -> bool:
    """The fast path of `Waitall`. It returns False at the first request that needs the general path."""
    for handle in handles:  # noqa: SIM110 (a generator would not be compiled to a plain loop)
        if not isinstance(handle, HandleBase) or not wait_fast(handle):
            return False
    return True


def check_destination(communicator: Communicator, dest: int, tag: int) -> None:
    if dest != PROC_NULL:
        communicator.contact(dest)
        communicator.checked_tag(tag, 0)


def transmit(communicator: Communicator, payload: Memory | None, dest: int, tag: int, mode: int) -> Operation:
    if dest == PROC_NULL:
        return StandardSend(communicator, None)
    contact = communicator.contact(dest)
    operation: Operation = (
        Transfer(communicator, None) if mode == SYNCHRONOUS else StandardSend(communicator, None)
    )
    operation.request = communicator.core.send(
        contact, payload, communicator.checked_tag(tag, 0), communicator.context, mode == SYNCHRONOUS
    )
    if dest == communicator.rank:
        session.talks_to_self = True
    return operation


def send(communicator: Communicator, spec: object, dest: int, tag: int, mode: int) -> Operation:
    return transmit(communicator.check(), None if dest == PROC_NULL else sendable(spec), dest, tag, mode)


def send_object(communicator: Communicator, obj: object, dest: int, tag: int, mode: int) -> Operation:
    return transmit(communicator.check(), None if dest == PROC_NULL else dumped(obj), dest, tag, mode)


def source_contact(communicator: Communicator, source: int, tag: int) -> Contact | None:
    communicator.check().checked_tag(tag, ANY_TAG)
    if source == communicator.rank:
        session.talks_to_self = True
    return None if source == ANY_SOURCE else communicator.contact(source)


def buffer_receive(communicator: Communicator, data: Data) -> BufferReceive:
    """A receive that is ready to be posted, into its `buffer`."""
    operation = BufferReceive(communicator, None)
    operation.buffer = data.receive_buffer()
    operation.data = None if data.contiguous else data
    return operation


def receive(communicator: Communicator, spec: object, source: int, tag: int) -> Operation:
    if source == PROC_NULL:
        return Receive(communicator, None)
    contact = source_contact(communicator, source, tag)
    buffer = plain_bytes(spec, True)
    if buffer is not None:
        return receive_plain(communicator, buffer, contact, tag)
    operation = buffer_receive(communicator, spec if isinstance(spec, Data) else receivable(spec))
    operation.request = communicator.core.receive(contact, tag, communicator.context, operation.buffer)
    return operation


def receive_plain(communicator: Communicator, buffer: Memory, contact: Contact | None, tag: int) -> Operation:
    operation: BufferReceive = BufferReceive.__new__(BufferReceive)
    operation.communicator = communicator
    operation.buffer = buffer
    operation.request = communicator.core.receive(contact, tag, communicator.context, buffer)
    return operation


def receive_object(communicator: Communicator, source: int, tag: int) -> Operation:
    if source == PROC_NULL:
        return Receive(communicator, None)
    contact = source_contact(communicator, source, tag)
    operation = Receive(communicator, None)
    operation.request = communicator.core.receive(contact, tag, communicator.context, None)
    return operation


def probe(
    communicator: Communicator, source: int, tag: int, status: Status | None, claim: bool, wait: bool
) -> Receive | None:
    """Returns None if no message fits and the caller does not wait."""
    operation = Receive(communicator, None)
    if source != PROC_NULL:
        contact = source_contact(communicator, source, tag)
        if wait:
            operation.request = communicator.core.probe(contact, tag, communicator.context, claim)
        else:
            session.catch_up()
            operation.request = communicator.core.peek(contact, tag, communicator.context, claim)
            if operation.request is None or operation.is_stranded():
                return None
    operation.finish(status, False)
    return operation
