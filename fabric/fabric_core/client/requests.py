"""Requests, and the desk at which they are started and finished."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from fabric_core.client.contacts import Contact, Life
from fabric_core.client.errors import LimitExceeded
from fabric_core.limits import MAX_REQUESTS
from fabric_core.matching import ANY, Entry
from fabric_core.native.memory import Memory
from fabric_core.ring.layout import MESSAGE_COST, PENDING, RECEIPTS, SUBMIT_RING, SUBMIT_WORDS
from fabric_core.ring.records import RUN_COUNT_MASK, RUN_HANDLE_SHIFT, RUN_SIZE_MASK, RUN_SIZE_SHIFT, TAKEN
from fabric_core.ring.ring import QUIET, RingWriter

# Kinds of request.
SENDING: Final = 0
RECEIVING: Final = 1
PROBING: Final = 2
CLAIMING: Final = 3  # a probe that takes its message out of the queue
REACHING: Final = 4  # finishes when the contact has a life
WATCHING: Final = 5  # finishes when that life ends
FLUSHING: Final = 6
ECHOING: Final = 7
CUSTOM: Final = 8


@final
class Arrival(Entry):
    """A message that no receive has finished with."""

    def __init__(self) -> None:
        self.life: Life | None = None
        self.size = 0
        self.memory: Memory | None = None  # the payload, or where it is being put
        self.ticket = 0  # the daemon's name for it, until its payload is whole
        self.untaken = False  # its sender's budget still pays for it
        self.bufferable = False
        self.in_place = False  # the daemon writes to `memory` itself
        self.withdrawn = False
        self.claimed = False  # its receive wants this message and no other
        self.receive: Request | None = None


@final
class Request(Entry):
    """One operation. When a receive or probe finishes, `contact`, `tag` and `size` describe its message."""

    def __init__(self) -> None:
        self.kind = SENDING
        self.finished = False
        self.cancelled = False
        self.error: BaseException | None = None
        self.seen = False  # the program has been shown the error
        self.contact: Contact | None = None
        self.size = 0
        self.label = ""
        self.since = 0
        self.waiters = 0  # threads and tasks that are blocked on it
        self.callbacks: list[Callable[[Request], object]] | None = None
        self.buffer: object = None  # the caller's
        self.memory: Memory | None = None  # its bytes while in use; after a receive without one, the payload
        self.place = -1  # of the buffer, if it is in shared memory
        self.deadline = 0  # for the contact to have a life
        self.life: Life | None = None  # a send's receiver, or the sender of what a receive took
        self.arrived = 0  # that message's order, if it never needed an `Arrival`
        self.synchronous = False
        self.message = 0  # of a send, once offered
        self.matched = False
        self.supplied = 0
        self.arrival: Arrival | None = None

    def describe(self) -> str:
        """What it is, for an error message."""
        whom = "any source" if self.contact is None else f'"{self.contact.address}"'
        tag = "any tag" if self.tag == ANY else f"tag {self.tag}"
        if self.kind == SENDING:
            return f"the send of {self.size} bytes to {whom} with {tag}"
        if self.kind <= CLAIMING:
            return f"the {'receive' if self.kind == RECEIVING else 'probe'} from {whom} with {tag}"
        if self.kind <= WATCHING:
            return f"the wait for {whom}"
        return self.label or ("the flush" if self.kind == FLUSHING else "the wait for the daemon")

    @property
    def data(self) -> memoryview:
        """The payload of a finished receive that was given no buffer."""
        return memoryview(self.memory)  # type: ignore[arg-type]


class Clock:
    """Microseconds. The driver supplies a real one."""

    def now(self) -> int:
        return 0


@final
class Desk:
    """What the parts of a session share: the way to the daemon, and the count of what is pending."""

    def __init__(self, arena: Memory, clock: Clock) -> None:
        self.arena = arena
        self.clock = clock
        self.writer = RingWriter(arena, SUBMIT_WORDS, SUBMIT_RING)
        self.serial = 0
        self.pending = 0
        self.finishes = 0
        self.to_notify: list[Request] = []  # finished, with callbacks that the driver must run
        self.failed_sends: list[Request] = []

    def receipt(self, handle: int, size: int) -> None:
        """Tell the daemon that a message was received. It collects a short run of them by itself."""
        alike: int = handle << RUN_HANDLE_SHIFT | size << RUN_SIZE_SHIFT
        run: int = self.arena.exchange(RECEIPTS, 0)
        if run & ~RUN_COUNT_MASK != alike:
            self._post(run)
            run = alike
        if _weight(run + 1) < QUIET:
            self.arena.publish(RECEIPTS, run + 1)
        else:
            self._post(run + 1)

    def _post(self, run: int) -> None:
        if run:
            self.writer.start(TAKEN, 0, run)
            self.writer.put_quietly(_weight(run))

    def admit(self, request: Request) -> None:
        if self.pending >= MAX_REQUESTS:
            raise LimitExceeded(
                f"the endpoint has {MAX_REQUESTS} pending requests; wait for some of them first"
            )
        self.enter(request)

    def enter(self, request: Request) -> None:
        self.serial += 1
        request.order = self.serial
        self.pending += 1
        self.arena.publish(PENDING, self.pending)

    def finish(self, request: Request, error: BaseException | None) -> None:
        if request.finished:
            return
        request.finished = True
        request.error = error
        if request.buffer is not None:
            request.memory = None  # unlocks the caller's buffer
        if request.kind == SENDING:
            request.buffer = None
            if error is not None:
                self.note_failure(request)
        self.pending -= 1
        self.finishes += 1
        self.arena.publish(PENDING, self.pending)
        if request.callbacks is not None:
            self.to_notify.append(request)

    def cancel(self, request: Request) -> None:
        request.cancelled = not request.finished
        self.finish(request, None)

    def note_failure(self, send: Request) -> None:
        failures = self.failed_sends
        while failures and failures[-1].seen:
            failures.pop()
        if len(failures) < MAX_REQUESTS:
            failures.append(send)

    def unseen_failure(self) -> BaseException | None:
        """The oldest send error that the program has not seen. It stands for all to the same address."""
        unseen: list[Request] = [send for send in self.failed_sends if not send.seen]
        send: Request
        for send in unseen:
            send.seen = send.contact is unseen[0].contact
        self.failed_sends = unseen
        return unseen[0].error if unseen else None


def _weight(run: int) -> int:
    """What its messages cost their sender's budget."""
    return (run & RUN_COUNT_MASK) * ((run >> RUN_SIZE_SHIFT & RUN_SIZE_MASK) + MESSAGE_COST)
