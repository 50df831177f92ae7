# compile: cython
"""Operations in progress, which are the state behind a `Request`, and the calls that start them.

Ranks finalize without waiting for each other, so a program that is correct may still name one that is
gone. Only a call that would block for it raises. If that rank died instead, the session ends the job.

A receive's operation and handle are made before it starts: a `MemoryError` afterwards would lose its message.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from fabric_core.limits import NEVER
from fabric_core.native.memory import Memory
from nodefabric._errors import PeerLost
from nodefabric._libnf.core import Contact, Envelope, Request
from nodefabric.MPI._channel import Channel
from nodefabric.MPI._constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from nodefabric.MPI._data import Data
from nodefabric.MPI._error_classes import ERR_REQUEST, SUCCESS
from nodefabric.MPI._pickle import dumped, loaded
from nodefabric.MPI._raw import Holder
from nodefabric.MPI._session import session
from nodefabric.MPI._specs import bare, receivable, sendable
from nodefabric.MPI._status import Status

STANDARD: Final = 0
SYNCHRONOUS: Final = 1


class Operation:
    """By itself, a collective or anything else that reports nothing. With no request, it is complete."""

    def __init__(self, channel: Channel, request: Request | None) -> None:
        self.channel = channel
        self.request = request
        self.withdrawn = False

    def current(self) -> Operation | None:
        """What there is to wait for."""
        return self

    def is_complete(self) -> bool:
        return self.request is None or (self.request.finished and not self.is_stranded())

    def is_stranded(self) -> bool:
        """Whether it waits for a rank that has ended."""
        return False

    def wait(self) -> None:
        if self.request is not None and not self.request.finished:
            self.channel.core.wait(self.request, None)

    def finish(self, status: Status | None, unpickle: bool) -> Any:
        """Wait, as part of a blocking call: if that is interrupted, the operation ends with it."""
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
            raise self.channel.translate(self.request.error)

    def cancel(self) -> None:
        raise self.channel.fail(ERR_REQUEST, "only a send or a receive can be cancelled")

    def abandon(self) -> None:
        if self.request is not None:
            self.channel.core.retract(self.request)
            self.wait()

    def release(self) -> None:
        """The program has freed its request, and will not ask again."""


class Transfer(Operation):
    """A send or a receive."""

    def is_stranded(self) -> bool:
        return self.request is not None and isinstance(self.request.error, PeerLost) and not self.withdrawn

    def cancel(self) -> None:
        if self.request is not None and (self.channel.core.cancel(self.request) or self.is_stranded()):
            self.withdrawn = True


class Eager(Transfer):
    """A standard send, which may complete without ever being received."""

    def finish(self, status: Status | None, unpickle: bool) -> Any:
        Transfer.finish(self, status, unpickle)
        self.channel.core.give_way()
        return None

    def is_stranded(self) -> bool:
        return False

    def check(self) -> None:
        if (
            self.request is not None
            and self.request.error is not None
            and not isinstance(self.request.error, PeerLost)
        ):
            raise self.channel.translate(self.request.error)


class Arrival(Transfer):
    """A probe, or the receive of a pickle."""

    def report(self, status: Status | None) -> None:
        request = self.request
        if status is not None:
            if request is None:
                status._fill(PROC_NULL, ANY_TAG, 0, False)
            elif self.withdrawn:
                status._fill(ANY_SOURCE, ANY_TAG, 0, True)
            else:
                status._fill(
                    self.channel.ranks.get(request.contact, ANY_SOURCE), request.tag, request.size, False
                )
        self.check()

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.report(status)
        if not unpickle or self.request is None or self.withdrawn:
            return None
        return loaded(self.request.memory)


class Delivery(Arrival):
    """A receive into the program's buffer."""

    data: Data | None  # until it is unpacked
    room: Memory

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.report(status)
        return None

    def report(self, status: Status | None) -> None:
        self.settle(self.request)
        Arrival.report(self, status)

    def settle(self, request: Request | None) -> None:
        data = self.data
        if data is not None and request is not None and request.error is None and not request.cancelled:
            data.settle(self.room.part(0, request.size))
            self.data = None

    def release(self) -> None:
        if self.data is not None and self.request is not None:
            self.channel.core.on_done(self.request, self.settle)


class Delivered(Transfer):
    """A receive that found its message waiting, and needed no request."""

    envelope: Envelope

    def report(self, status: Status | None) -> None:
        """As `Status._fill`, but it needs no memory, since this message cannot be put back."""
        if status is not None:
            channel, envelope = self.channel, self.envelope
            source: int = channel.ranks.get(channel.core.contact(envelope.source), ANY_SOURCE)
            words: Memory = status._words
            words.put4(0, source, envelope.tag, SUCCESS, envelope.size)
            words.put(32, False)


class Persistent(Operation):
    """Starts a new operation each time."""

    def __init__(self, channel: Channel, starter: Callable[[], Operation]) -> None:
        Operation.__init__(self, channel, None)
        self.starter = starter
        self.started: Operation | None = None

    def current(self) -> Operation | None:
        return self.started

    def start(self) -> None:
        if self.started is not None:
            raise self.channel.fail(
                ERR_REQUEST, "the request is still active; wait for it before starting it again"
            )
        self.started = self.starter()


def conclude_quietly(handle: Holder) -> bool:
    """Wait for a standard send or a receive, and make its request null. False if there is more to be done."""
    state = handle._state
    if type(state) is Delivery:
        receive: Delivery = state
        quiet = receive.data is None and _succeeds(receive)
    elif type(state) is Eager:
        send: Eager = state
        quiet = _succeeds(send)
    else:
        quiet = type(state) is Delivered
    if quiet:
        handle._state = None
    return quiet


def _succeeds(operation: Operation) -> bool:
    request = operation.request
    if request is not None and not request.finished:
        operation.channel.core.wait_until(request, NEVER)
    return request is None or request.succeeded


def conclude_all_quietly(handles: Any) -> bool:
    """Stops at the first that needs more."""
    for handle in handles:  # noqa: SIM110 (a generator would not be compiled to a plain loop)
        if not isinstance(handle, Holder) or not conclude_quietly(handle):
            return False
    return True


def check_destination(channel: Channel, dest: int, tag: int) -> None:
    if dest != PROC_NULL:
        channel.contact(dest)
        channel.checked_tag(tag, 0)


def transmit(channel: Channel, payload: Memory | None, dest: int, tag: int, mode: int) -> Operation:
    if dest == PROC_NULL:
        return Eager(channel, None)
    contact = channel.contact(dest)
    request = channel.core.send(
        contact, payload, channel.checked_tag(tag, 0), channel.context, mode == SYNCHRONOUS
    )
    if dest == channel.rank:
        session.talks_to_self = True
    return Transfer(channel, request) if mode == SYNCHRONOUS else Eager(channel, request)


def send(channel: Channel, spec: object, dest: int, tag: int, mode: int) -> Operation:
    return transmit(channel.check(), None if dest == PROC_NULL else sendable(spec), dest, tag, mode)


def send_object(channel: Channel, obj: object, dest: int, tag: int, mode: int) -> Operation:
    return transmit(channel.check(), None if dest == PROC_NULL else dumped(obj), dest, tag, mode)


def source_contact(channel: Channel, source: int, tag: int) -> Contact | None:
    channel.check().checked_tag(tag, ANY_TAG)
    if source == channel.rank:
        session.talks_to_self = True
    return None if source == ANY_SOURCE else channel.contact(source)


def delivery(channel: Channel, data: Data) -> Delivery:
    """A receive that is ready to be posted, with `room` as its buffer."""
    operation = Delivery(channel, None)
    operation.room = data.room()
    operation.data = None if data.contiguous else data
    return operation


def receive(channel: Channel, spec: object, source: int, tag: int) -> Operation:
    if source == PROC_NULL:
        return Arrival(channel, None)
    contact = source_contact(channel, source, tag)
    room = bare(spec, True)
    if room is not None:
        return receive_bare(channel, room, contact, tag)
    operation = delivery(channel, spec if isinstance(spec, Data) else receivable(spec))
    operation.request = channel.core.receive(contact, tag, channel.context, operation.room)
    return operation


def receive_bare(channel: Channel, room: Memory, contact: Contact | None, tag: int) -> Operation:
    operation: Delivery = Delivery.__new__(Delivery)
    operation.channel = channel
    operation.room = room
    operation.request = channel.core.receive(contact, tag, channel.context, room)
    return operation


def receive_object(channel: Channel, source: int, tag: int) -> Operation:
    if source == PROC_NULL:
        return Arrival(channel, None)
    contact = source_contact(channel, source, tag)
    operation = Arrival(channel, None)
    operation.request = channel.core.receive(contact, tag, channel.context, None)
    return operation


def probe(
    channel: Channel, source: int, tag: int, status: Status | None, claim: bool, wait: bool
) -> Arrival | None:
    """Returns None if no message fits and the caller does not wait."""
    operation = Arrival(channel, None)
    if source != PROC_NULL:
        contact = source_contact(channel, source, tag)
        if wait:
            operation.request = channel.core.probe(contact, tag, channel.context, claim)
        else:
            session.catch_up()
            operation.request = channel.core.peek(contact, tag, channel.context, claim)
            if operation.request is None or operation.is_stranded():
                return None
    operation.finish(status, False)
    return operation
