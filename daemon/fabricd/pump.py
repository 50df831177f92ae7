# compile: cython
"""The pump: the one event-loop callback that moves every message.

A *pass* reads the active clients' rings and the ready links, runs the timers, writes the links and wakes the
clients. A *turn* is up to a millisecond of passes, after which the event loop runs its other callbacks. When
a pass finds no work, the pump waits in one of three ways:

- It yields the core between passes, so that a client on the same core can run.
- It *holds* the core, and does not yield, while every active client only waits for a message.
- It sleeps, once it has spun for long enough or a client needs the core.

Linux divides a core among sessions (those of `setsid`) first, so `sched_yield` never hands the core to a
client in another session. The pump tracks the cores of such clients, and sleeps while one of them is awake on
the pump's core.

The *last link* is the one that received data most recently. The pump often reads it *blind*, which means
without asking epoll first.
"""

from __future__ import annotations

import asyncio
import logging
from typing import Final

from fabric_core.limits import MILLISECOND, NEVER
from fabric_core.native.system import Spinner, clock, current_core, use_short_slices
from fabric_core.node.node import Node
from fabric_core.trunk.constants import ACK_PAUSE
from fabric_core.trunk.trunk import Progress
from fabricd.errors import die
from fabricd.syscalls import Poller

log = logging.getLogger("fabricd")

TURN: Final = 1 * MILLISECOND  # the longest that the pump keeps the event loop waiting
HOLD: Final = 150  # µs; the longest that the pump holds the core without finding work
# After a hold that found no work, the pump yields in every pass for this long. The process that it waits for
# may need this very core.
HOLD_BACKOFF: Final = 2 * MILLISECOND
QUICK_YIELD: Final = 60  # µs; if `sched_yield` returns sooner, no other process had much work
BLIND_READS: Final = 4  # the most blind reads between two calls to epoll
STREAK: Final = 8  # after this many blind reads have found data, the last link leaves the epoll set
LINGER: Final = 200  # µs that a source is still polled after its last work
CORE_EXPIRY: Final = 100 * MILLISECOND  # a client that is silent this long is assumed to have left its core


class Source:
    """Something that the pump serves: a client's rings, a link's socket or a completion queue."""

    def __init__(self) -> None:
        self.due = 0  # Only the pump writes these four fields.
        self.polled_until = 0
        self.core = 0
        self.seen_at = 0

    def ready(self, readable: bool, writable: bool) -> None:
        """Called when epoll reports the source's descriptor."""

    def poll(self) -> bool:
        """Look for work, and return whether there was any. Called in every pass after `Pump.activate`."""
        return False

    def try_read(self) -> bool:
        """Read a link's socket although epoll has not reported it. Returns whether there was data."""
        return False

    def only_waits(self) -> bool:
        """Whether this client only waits for a message, and so has no use for the core."""
        return False

    def needs_core(self, core: int) -> bool:
        """Whether this client, which is in another session, is awake on `core`."""
        return False

    def rest(self) -> bool:
        """Polling stops, so arm the descriptor to report later work. Returns False if work came first."""
        return True

    def tick(self, now: int) -> None:
        """Called when the time given to `Pump.call_at` has come."""

    def written(self) -> None:
        """Called when this client's completion ring has new records."""


class Pump:
    def __init__(self, node: Node, spin: int) -> None:
        self.clients: dict[int, Source] = {}  # by life
        self.core: int = current_core()
        self._clients_by_core: dict[int, list[Source]] = {}  # only those in other sessions
        self._in_other_sessions = 0  # the number of clients in other sessions
        self._may_block = False  # the next `epoll_wait` may sleep: the doorbells and the timer are armed
        self._node = node
        self._progress: Progress = node.progress
        self._spinner = Spinner(spin)
        self._poller = Poller()
        self._sources: dict[int, Source] = {}  # by descriptor
        self._active: list[Source] = []
        self._timed: list[Source] = []
        self._due = NEVER  # the earliest deadline in `_timed`
        self._timer_at = 0
        self._worked_at = 0
        self._rested = False  # the pump has slept since it last found work
        self._yielded_at = 0
        self._backoff_until = 0
        self._alone = False  # the last yield returned at once, so no other process had work
        self.holding = False  # the pump did not yield after the last pass
        self.last_link: Source | None = None  # the link that received data most recently
        self._last_fd = -1
        self._blind_reads = 0
        self._streak = 0
        self._unwatched = False  # the last link is out of the epoll set, and read in every pass
        self._scheduled = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._poller.fd, self._wake)
        self._progress.on_wake = self._schedule
        self._progress.idle = self._progress.defers_acks = True
        self._schedule()  # a restored node has work waiting

    def now(self) -> int:
        return self._progress.now()

    def watch(self, fd: int, source: Source, writable: bool = False, edge: bool = False) -> None:
        self.heard(-1, None)
        self._poller.watch(fd, fd in self._sources, writable, edge)
        self._sources[fd] = source

    def unwatch(self, fd: int) -> None:
        self.heard(-1, None)
        if self._sources.pop(fd, None) is not None:
            self._poller.unwatch(fd)

    def heard(self, fd: int, link: Source | None) -> None:
        """Note that a link has received data, which makes it the last link.

        A link that waits for room to write must not call this. The last link may leave the epoll set, and
        only epoll reports room.
        """
        if fd != self._last_fd:
            self._watch_last_link()
            self._streak = 0
            self._last_fd = fd
            self.last_link = link

    def activate(self, source: Source) -> None:
        """Poll `source` in every pass, until it has been idle for `LINGER`."""
        if not source.polled_until:
            self._active.append(source)
        source.polled_until = self.now() + LINGER

    def count_other_session(self, change: int) -> None:
        """Count a client in another session as it comes (1) or goes (-1).

        From Linux 6.12, a short time slice lets the daemon preempt such a client. With no such client, short
        slices slow the other clients down, because each yield of the daemon gives them only one slice.
        """
        had_any = self._in_other_sessions > 0
        self._in_other_sessions += change
        if had_any != (self._in_other_sessions > 0):
            try:
                use_short_slices(self._in_other_sessions > 0)
            except OSError as error:  # a sandbox may forbid it
                log.debug("cannot choose the length of time slices: %s", error)

    def note_core(self, client: Source, core: int) -> None:
        """Note the core on which a client in another session is working: from 1, or 0 for none."""
        client.seen_at = self._progress.time
        if core != client.core:
            if client.core:
                self._leave_core(client)
            client.core = core
            if core:
                self._clients_by_core.setdefault(core, []).append(client)

    def _leave_core(self, client: Source) -> None:
        clients: list[Source] = self._clients_by_core[client.core]
        clients.remove(client)
        if not clients:
            del self._clients_by_core[client.core]

    def call_at(self, source: Source, when: int) -> None:
        """Call `source.tick` once, at or after `when`. Of several requests, the earliest counts."""
        when = max(when, 1)
        if not source.due:
            self._timed.append(source)
        if not source.due or when < source.due:
            source.due = when
            self._due = min(self._due, when)
            self._progress.wake()

    def stop(self) -> None:
        self._loop.remove_reader(self._poller.fd)

    def _schedule(self) -> None:
        self._progress.time = clock()
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._resume)

    def _wake(self) -> None:
        if not self._scheduled:
            self._run()

    def _resume(self) -> None:
        self._scheduled = False
        self._run()

    def _run(self) -> None:
        self._progress.idle = False
        try:
            self._turn()
        except Exception as error:  # the node may be half-way through a change, so it cannot go on
            die(error)
        finally:
            self._watch_last_link()
            self._progress.idle = True

    def _turn(self) -> None:
        """Run passes. After each, sleep for a client that needs the core, or spin, or end the turn."""
        now = clock()
        end = now + TURN
        self._may_block = False
        while now < end:
            self._progress.time = now
            self.core = current_core()
            worked = self._pass()
            now = clock()
            self.holding = False
            if worked:
                if self._rested:  # The length of the gap tells whether spinning would have paid.
                    self._rested = False
                    self._spinner.learn(self._progress.time - self._worked_at)
                self._worked_at = now
            if self._core_is_needed():
                if now - self._worked_at < TURN and now < end:
                    # More work will come soon. Sleeping in the next pass's `epoll_wait` costs less than
                    # sleeping in the event loop.
                    self._streak = 0
                    self._may_block = self._rested = not self._progress.unflushed.count and self._rest(end)
                elif not worked and self._rest(NEVER):
                    return
            elif self._spinner.willing(now, now - self._worked_at):
                if self._should_yield(now):
                    self._yielded_at = self._spinner.pause(now)
                    self._alone = self._yielded_at - now < QUICK_YIELD
                    # Time in which other processes had the core does not count as spinning.
                    self._worked_at += self._spinner.lent()
                    now = self._yielded_at
                else:
                    self.holding = True
            elif not worked and self._rest(NEVER):
                self._rested = True
                return
        self._schedule()

    def _core_is_needed(self) -> bool:
        clients: list[Source] | None = self._clients_by_core.get(self.core) if self._clients_by_core else None
        if clients is None:
            return False
        client: Source
        for client in clients:
            if self._progress.time - client.seen_at > CORE_EXPIRY:
                self.note_core(client, 0)
                return True  # that changed the list, so leave the other clients to the next pass
            if client.needs_core(self.core):
                return True
        return False

    def _should_yield(self, now: int) -> bool:
        """Whether to yield the core, which a client may need. The pump holds it while all clients wait."""
        if now - max(self._yielded_at, self._worked_at) > HOLD:
            self._backoff_until = now + HOLD_BACKOFF
        if not self._alone or now < self._backoff_until:
            return True
        source: Source
        for source in self._active:
            if not source.only_waits():
                return True
        return not self._active

    def _pass(self) -> bool:
        # Serve the clients and flush first, so that their messages do not wait for the reads of the links.
        worked = self._read() if self._may_block else self._poll_active()
        self._may_block = False
        if worked and self._clients_by_core and self.core in self._clients_by_core:
            self._node.flush()  # a client that is woken takes the core, so it gets what the links have too
        elif worked:
            self.flush()
        worked = self._read() or worked
        if self._due <= self._progress.time:
            self._tick_sources()
        if self._progress.due <= self._progress.time:
            self._node.tick()
        self._progress.send_acks(self._progress.time - ACK_PAUSE)
        self.flush()
        return worked

    def _read(self) -> bool:
        # An answer usually comes by the link that received data last. Reading that link without asking epoll
        # saves a system call.
        link = self.last_link  # a reference of our own, because the link may close during the read
        if self.holding and link is not None and self._blind_reads < BLIND_READS:
            self._blind_reads += 1
            if not link.try_read():
                return False
            self._extend_streak()
            return True
        self._blind_reads = 0
        worked = False
        poller = self._poller
        count = poller.poll(self._may_block)
        if self._may_block:
            self._progress.time = clock()
            self.core = current_core()
        index: int
        for index in range(count):
            source: Source | None = self._sources.get(poller.ready(index))
            if source is not None:
                source.ready(poller.readable(index), poller.writable(index))
                worked = True
            else:  # The timer, which fires only once. It may have fired after this pass read the clock.
                self._timer_at = 0
        return (self._unwatched and link is not None and link.try_read()) or worked

    def _extend_streak(self) -> None:
        # For a socket in an epoll set, the kernel runs a callback on each packet, which costs as much as a
        # system call. So a link that keeps receiving leaves the set.
        self._streak += 1
        if self._streak >= STREAK and not self._unwatched and self._last_fd >= 0:
            self._unwatched = True
            self._poller.unwatch(self._last_fd)

    def _watch_last_link(self) -> None:
        if self._unwatched:
            self._unwatched = False
            self._poller.watch(self._last_fd, False, False, False)

    def flush(self) -> None:
        """Write the links, and wake the clients."""
        while True:
            if self._progress.unflushed.count:
                self._node.flush()
            life: int = self._node.doorbells.next()
            if not life:
                return
            client: Source = self.clients[life]
            client.written()

    def _poll_active(self) -> bool:
        worked = False
        index = len(self._active)
        while index:
            index -= 1
            source: Source = self._active[index]
            if source.poll():
                source.polled_until = self._progress.time + LINGER
                worked = True
            elif source.polled_until < self._progress.time and source.core != self.core:
                # A client on this core is polled until the pump rests, so its ring tells it when that is.
                self._deactivate(index)
        return worked

    def _deactivate(self, index: int) -> None:
        source: Source = self._active[index]
        if source.rest():
            source.polled_until = 0
            self._active[index] = self._active[-1]
            self._active.pop()

    def _tick_sources(self) -> None:
        sources = self._timed
        self._timed = []
        self._due = NEVER
        source: Source
        for source in sources:
            due = source.due
            source.due = 0
            if due <= self._progress.time:
                source.tick(self._progress.time)
            else:
                self.call_at(source, due)

    def _rest(self, latest: int) -> bool:
        """Arm the doorbells, and set the timer for `latest` or sooner. Returns False if work came first."""
        if latest == NEVER and self._progress.deferred_at != NEVER:
            self._progress.send_acks(self._progress.now())
            return False
        index: int
        for index in range(len(self._active) - 1, -1, -1):
            self._deactivate(index)
        self._watch_last_link()
        due = min(self._due, self._progress.due, latest)
        # Keep a timer that is set too early: it costs one idle pass, and moving it costs a system call.
        if due < self._timer_at or self._timer_at <= self._progress.time:
            self._timer_at = due
            self._poller.set_timer(due)
        return not self._active
