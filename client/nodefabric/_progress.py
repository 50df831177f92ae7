"""Takes what the daemon writes, and lets any number of threads wait for it."""

from __future__ import annotations

import sys
from _thread import allocate_lock
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, NamedTuple

from fabric_core.client.errors import FabricError
from fabric_core.client.requests import Clock, Desk, Request
from fabric_core.client.session import Session
from fabric_core.limits import NEVER, SECOND
from fabric_core.native.system import Spinner, clock, ring_bell
from fabric_core.ring.layout import ATTENDING, COMPLETION_WORDS, TAIL
from fabric_core.ring.records import LONG_HEADER
from nodefabric._waiting import Guard, run_signal_handlers, sleep_on

if TYPE_CHECKING:
    from _thread import LockType

STEPS: Final = 64  # in one poll, so that a flood cannot keep a thread from its caller
SETTLING: Final = 8  # rounds; a transfer of a few pieces takes four, and other traffic may never cease


class Bells(NamedTuple):
    """Descriptors. `own` and `thread` are the ends of a socket pair, so a write to either rings the other."""

    own: int  # wakes whoever waits for a request
    daemon: int
    thread: int  # wakes the endpoint's thread
    poke: int  # wakes the leader, from another thread


class RealClock(Clock):
    def now(self) -> int:
        return clock()


def deadline_after(timeout: float | None) -> int:
    if timeout is None:
        return NEVER
    if not timeout >= 0:
        raise ValueError(f"a timeout is None or a number of seconds from 0, not {timeout!r}")
    span: int = int(min(timeout, 1e12) * SECOND)
    return clock() + span


class Progress:
    """Any thread may call any method. Of those that wait, one leads: it spins, and sleeps on the bell."""

    def __init__(self, session: Session, spin: int, bells: Bells) -> None:
        self.session = session
        self.desk: Desk = session.desk
        self.spinner = Spinner(spin)
        self.bell: int = bells.own
        self._thread_bell: int = bells.thread
        self._daemon_bell: int = bells.daemon
        self._poke: int = bells.poke
        self.listening = False  # an event loop waits on the bell
        self.failure: FabricError | None = None  # why nothing can be started
        self.inherited = False  # through a fork
        self._guard = Guard()
        self._leading = False
        self._followers: list[LockType] = []
        self._finishes = 0
        self._notifying = False
        self._answering = False  # a thread has waited since the last `give_way`

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    # Making progress.

    def _enter(self) -> None:
        if self.inherited:
            self.check()
        self._guard.enter()

    def _enter_to_start(self) -> None:
        self._enter()
        if self.failure is not None:
            self._guard.leave()
            self.check()

    def _leave(self) -> None:
        desk = self.desk
        if desk.writer.tail != desk.writer.heard and desk.writer.take_sleeper():
            ring_bell(self._daemon_bell)
        self._guard.leave()
        if desk.finishes != self._finishes:
            self._finishes = desk.finishes
            if self._leading:
                ring_bell(self._poke)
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
        if self.inherited:
            self.check()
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
        self._leading = self._answering = True
        arena.publish(ATTENDING, 1)
        try:
            began = clock()
            if not self.spinner.watch(arena, COMPLETION_WORDS + TAIL, ring.head):
                if ring.doze():
                    sleep_on(self.bell, self._poke, remaining)
                ring.rouse()
                self.spinner.learn(clock() - began)
                if self.listening:
                    ring_bell(self._thread_bell)  # the loop's own request for the bell may have been used up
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

    def give_way(self) -> None:
        """After a blocking send. If it answers what we waited for, a daemon on this core should run now."""
        if self._answering:
            self._answering = False
            if self.spinner.willing(now := clock()):
                self.spinner.pause(now)

    def spin(self) -> bool:
        """For an event loop: spin for a record, without sleeping. Returns whether one came."""
        arena = self.desk.arena
        self._answering = True
        arena.publish(ATTENDING, 1)
        came = self.spinner.watch(arena, COMPLETION_WORDS + TAIL, self.session.completions.head)
        arena.publish(ATTENDING, self._leading)
        return came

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

    def settle(self) -> None:
        """`synchronise`, until the daemon has only its echo to say. Transfers to itself are then done."""
        for _ in range(SETTLING):
            head = self.session.completions.head
            self.synchronise()
            if self.session.completions.head - head <= LONG_HEADER:
                return

    def wake_thread(self) -> None:
        """Safe in a finalizer."""
        if self.failure is None:
            ring_bell(self.bell)

    def unplug(self) -> list[int]:
        """Returns the bells, for closing, once every request has finished."""
        while self._leading:
            self._follow(self.desk.finishes, SECOND)
        bells = [self.bell, self._thread_bell, self._daemon_bell, self._poke]
        self.bell = self._thread_bell = self._daemon_bell = self._poke = -1
        return bells
