# compile: cython
"""Drives one endpoint's session for every thread and face that uses it."""

from __future__ import annotations

import sys
from _thread import allocate_lock
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from fabric_core.client.contacts import Contact
from fabric_core.client.errors import FabricError
from fabric_core.client.requests import (
    CLAIMING,
    CUSTOM,
    PROBING,
    RECEIVING,
    SENDING,
    Arrival,
    Clock,
    Desk,
    Request,
)
from fabric_core.client.session import Session
from fabric_core.limits import MAX_MESSAGE, NEVER, SECOND
from fabric_core.matching import ANY
from fabric_core.native.memory import Memory, borrow
from fabric_core.native.system import Spinner, clock, ring_bell
from fabric_core.ring.layout import ATTENDING, COMPLETION_WORDS, RING_SIZE, TAIL
from fabric_core.ring.records import FREE, OFFSET_BITS
from nodefabric._waiting import Guard, run_signal_handlers, sleep_on

if TYPE_CHECKING:
    from _thread import LockType

STEPS: Final = 64  # in one poll, so that a flood cannot keep a thread from its caller


class RealClock(Clock):
    def now(self) -> int:
        return clock()


class Region:
    def __init__(self, number: int, memory: Memory) -> None:
        self.number = number
        self.start: int = memory.address()
        self.end: int = memory.address() + memory.size


def deadline_after(timeout: float | None) -> int:
    if timeout is None:
        return NEVER
    if not timeout >= 0:
        raise ValueError(f"a timeout is None or a number of seconds from 0, not {timeout!r}")
    span: int = int(min(timeout, 1e12) * SECOND)
    return clock() + span


@final
class Engine:
    """Any thread may call any method. Of those that wait, one leads: it spins, and sleeps on the bell."""

    def __init__(self, session: Session, socket: str, spin: int, bells: tuple[int, int, int]) -> None:
        self.session = session
        self.socket = socket
        self.desk: Desk = session.desk
        self.spinner = Spinner(spin)
        self.bell: int = bells[0]  # the daemon rings it
        self.daemon_bell: int = bells[1]
        self.poke: int = bells[2]  # another thread rings it
        self.listening = False  # an event loop waits on the bell
        self.failure: FabricError | None = None  # why nothing can be started
        self.inherited = False  # through a fork
        self._guard = Guard()
        self._regions: list[Region] = []
        self._leading = False
        self._followers: list[LockType] = []
        self._finishes = 0
        self._notifying = False

    # Starting.

    def contact(self, address: str) -> Contact:
        known: Contact | None = self.session.directory.contacts.get(address)
        if known is not None:
            return known
        self._enter()
        try:
            return self.session.directory.contact(address)
        finally:
            self._guard.leave()

    def send(
        self, contact: Contact, data: object, tag: int, context: int = 0, synchronous: bool = False
    ) -> Request:
        request = self._new(SENDING, contact, tag, context)
        memory = self._attach(request, data, False)
        if memory.size > MAX_MESSAGE or tag < 0:
            raise ValueError(f"cannot send {memory.size} bytes with tag {tag}")
        request.size = memory.size
        request.synchronous = synchronous
        return self._start(request)

    def receive(self, contact: Contact | None, tag: int, context: int = 0, buffer: object = None) -> Request:
        request = self._new(RECEIVING, contact, tag, context)
        if buffer is not None:
            self._attach(request, buffer, True)
        return self._start(request)

    def probe(self, contact: Contact | None, tag: int, context: int = 0, claim: bool = False) -> Request:
        return self._start(self._new(CLAIMING if claim else PROBING, contact, tag, context))

    def receive_claimed(self, probe: Request, buffer: object = None) -> Request:
        if probe.kind != CLAIMING or probe.arrival is None:
            raise ValueError("this probe holds no message")
        request = self._new(RECEIVING, probe.contact, probe.tag, probe.context)
        if buffer is not None:
            self._attach(request, buffer, True)
        request.arrival = probe.arrival
        probe.arrival = None
        return self._start(request)

    def peek(
        self, contact: Contact | None, tag: int, context: int = 0, claim: bool = False
    ) -> Request | None:
        """A finished probe, or None if no message that has reached this node fits."""
        request = self._new(CLAIMING if claim else PROBING, contact, tag, context)
        self.poll()
        if self.session.behind and not self._try_match(request):
            self.synchronise()
            self.session.behind = False
        return request if request.finished or self._try_match(request) else None

    def _try_match(self, probe: Request) -> bool:
        self.check()
        self._enter()
        try:
            return self.session.peek(probe)
        finally:
            self._leave()

    def begin(self, kind: int, contact: Contact | None) -> Request:
        """Start a request that has no buffer and no tag."""
        return self._start(self._new(kind, contact, 0, 0))

    def custom(self, label: str) -> Request:
        """A request that its maker completes with `finish`."""
        request = self._new(CUSTOM, None, 0, 0)
        request.label = label
        return self._start(request)

    def finish(self, request: Request, error: BaseException | None = None) -> None:
        self._enter()
        try:
            self.session.conclude(request, error, False)
        finally:
            self._leave()

    def _new(self, kind: int, contact: Contact | None, tag: int, context: int) -> Request:
        if tag < ANY or context < 0:
            raise ValueError(f"bad tag {tag} or context {context}")
        request = Request()
        request.kind = kind
        request.contact = contact
        request.source = ANY if contact is None else contact.number
        request.tag = tag
        request.context = context
        return request

    def _attach(self, request: Request, buffer: object, writable: bool) -> Memory:
        memory = borrow(buffer, writable)
        request.buffer = buffer
        request.memory = memory
        address = memory.address()
        region: Region
        for region in self._regions:
            if region.start <= address and address + memory.size <= region.end:
                request.place = region.number << OFFSET_BITS | address - region.start
        return memory

    def _start(self, request: Request) -> Request:
        self._enter()
        try:
            self.check()
            self.session.start(request)
            # The daemon stops watching over a record that it wrote while nothing was pending.
            ring = self.session.completions
            end: int = ring.head + RING_SIZE
            while not request.finished and ring.head < end and ring.ready():
                self.session.step()
        finally:
            self._leave()
        return request

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def check_owner(self) -> None:
        if self.inherited:
            self.check()

    # Making progress.

    def _enter(self) -> None:
        self.check_owner()
        self._guard.enter()

    def _leave(self) -> None:
        desk = self.desk
        if desk.writer.tail != desk.writer.heard and desk.writer.take_sleeper():
            ring_bell(self.daemon_bell)
        self._guard.leave()
        if desk.finishes != self._finishes:
            self._finishes = desk.finishes
            if self._leading:
                ring_bell(self.poke)
            if desk.to_notify and not self._notifying:
                self._notify()

    def _notify(self) -> None:
        """Run callbacks, outside the guard and never one inside another."""
        self._notifying = True
        try:
            while self.desk.to_notify:
                request: Request = self.desk.to_notify.pop(0)
                callbacks = request.callbacks or []
                request.callbacks = None
                for callback in callbacks:
                    try:
                        callback(request)
                    except Exception as error:
                        sys.excepthook(type(error), error, error.__traceback__)
        finally:
            self._notifying = False

    def poll(self) -> bool:
        """Take what the daemon has written. Returns whether there was any."""
        self.check_owner()
        steps = 0
        while steps < STEPS and self.session.completions.ready():
            steps += 1
            self._enter()
            try:
                self.session.step()
            finally:
                self._leave()
        return steps > 0

    def on_done(self, request: Request, callback: Callable[[Request], object]) -> None:
        """Call back once it has finished: now, or on whichever thread finishes it."""
        callbacks = [callback]  # made first: between the check and the change, no other thread may run
        if request.finished:
            callback(request)
        elif request.callbacks is None:
            request.callbacks = callbacks
        else:
            request.callbacks.append(callback)

    # Waiting.

    def wait(self, request: Request, timeout: float | None = None) -> bool:
        """Returns whether it has finished."""
        return request.finished or self.wait_until(request, deadline_after(timeout))

    def wait_until(self, request: Request, deadline: int) -> bool:
        request.waiters += 1
        try:
            while not request.finished:
                finishes = self.desk.finishes
                if not self._advance(finishes, deadline):
                    break
        finally:
            request.waiters -= 1
        return request.finished

    def wait_any(self, requests: list[Request], timeout: float | None = None) -> Request | None:
        """The first of them that has finished, or None after `timeout`."""
        deadline = deadline_after(timeout)
        request: Request
        for request in requests:
            request.waiters += 1
        try:
            in_time = True
            while True:
                finishes = self.desk.finishes
                for request in requests:
                    if request.finished:
                        return request
                if not in_time:
                    return None
                in_time = self._advance(finishes, deadline)
        finally:
            for request in requests:
                request.waiters -= 1

    def _advance(self, finishes: int, deadline: int) -> bool:
        """Work and wait until another request has finished. Returns False once the deadline has passed."""
        while True:
            run_signal_handlers()  # here, where a handler is free to wait on this endpoint or close it
            worked = self.poll()
            remaining: int = NEVER if deadline == NEVER else deadline - clock()
            if remaining <= 0 or self.desk.finishes != finishes:
                return remaining > 0
            if self._leading:
                self._follow(finishes, remaining)
            elif not worked:
                self._lead(remaining)

    def _lead(self, remaining: int) -> None:
        arena = self.desk.arena
        ring = self.session.completions
        self._leading = True
        arena.publish(ATTENDING, 1)
        try:
            began = clock()
            if not self.spinner.watch(arena, COMPLETION_WORDS + TAIL, ring.head):
                if ring.doze():
                    sleep_on(self.bell, self.poke, remaining)
                ring.rouse()
                self.spinner.learn(clock() - began)
                if self.listening:
                    ring_bell(self.bell)  # the loop's own request for the bell may have been used up
        finally:
            arena.publish(ATTENDING, 0)
            self._leading = False
            while self._followers:
                self._followers.pop().release()

    def _follow(self, finishes: int, remaining: int) -> None:
        lock = allocate_lock()
        lock.acquire()
        if self._leading and self.desk.finishes == finishes:
            self._followers.append(lock)
            lock.acquire(True, min(remaining, SECOND) / SECOND)

    def listen(self, on: bool) -> bool:
        """For an event loop: ask for the bell, or stop asking. Returns False if records came first."""
        self.listening = on
        return self.session.completions.doze() if on or self._leading else True

    def synchronise(self) -> None:
        """Wait until the daemon has obeyed everything so far, and its answers are taken."""
        self._enter()
        try:
            echo = self.session.echo()
        finally:
            self._leave()
        self.wait_until(echo, NEVER)

    # Giving up.

    def cancel(self, request: Request) -> bool:
        """Cancel it unless it has been matched."""
        self.poll()
        if self._give_up(request, False):
            self.synchronise()
        return request.cancelled

    def abandon(self, request: Request) -> bool:
        """Stop it even if it has been matched, and free its buffer. False if it has finished after all."""
        while self._give_up(request, True):
            self.synchronise()
            if request.kind == SENDING:
                self.wait_until(request, NEVER)  # the peer has it all, and its last ack is on the way
        return request.cancelled

    def _give_up(self, request: Request, even_if_matched: bool) -> bool:
        self._enter()
        try:
            return not request.finished and self.session.give_up(request, even_if_matched)
        finally:
            self._leave()

    def retract(self, request: Request) -> None:
        """Abandon a call whose caller will never see its result. A message that it took is queued again."""
        if not self.abandon(request) and request.kind == RECEIVING:
            self._enter()
            try:
                self.session.receiver.put_back(request)
            finally:
                self._leave()

    # Beginning and ending.

    def pending(self) -> list[Request]:
        self._enter()
        try:
            return self.session.pending()
        finally:
            self._leave()

    def unexpected(self) -> list[Arrival]:
        self._enter()
        try:
            return self.session.receiver.unexpected.entries()  # type: ignore[return-value]
        finally:
            self._leave()

    def add_region(self, number: int, memory: Memory) -> None:
        self._regions = [*self._regions, Region(number, memory)]

    def drop_region(self, number: int) -> None:
        self._regions = [region for region in self._regions if region.number != number]
        self._enter()
        try:
            self.desk.writer.start(FREE, 0, 0).place = number << OFFSET_BITS
            self.desk.writer.put()
        finally:
            self._leave()

    def end_life(self) -> Request:
        """See `Session.close`."""
        self._enter()
        try:
            return self.session.close()
        finally:
            self._leave()

    def fail(self, error: FabricError) -> None:
        """The daemon is gone, or has been left."""
        self.poll()
        self._enter()
        try:
            self.failure = self.failure or error
            self.session.fail(error)
        finally:
            self._leave()

    def unplug(self) -> list[int]:
        """Returns the bells, for closing, once every request has finished."""
        while self._leading:
            self._follow(self.desk.finishes, SECOND)
        bells = [self.bell, self.daemon_bell, self.poke]
        self.bell = self.daemon_bell = self.poke = -1
        return bells
