# compile: cython
"""The one callback that moves every message: it serves rings and links, spins a little, and then sleeps."""

from __future__ import annotations

import asyncio
import logging
from typing import Final

from fabric_core.limits import MILLISECOND, NEVER
from fabric_core.native.system import Spinner, clock, current_core, use_short_slices
from fabric_core.node.node import Node
from fabric_core.trunk.trunk import Progress
from fabricd.errors import die
from fabricd.syscalls import Poller

log = logging.getLogger("fabricd")

TURN: Final = 1 * MILLISECOND  # the longest that the event loop is kept waiting
HOLD: Final = 150  # microseconds that the pump keeps the core from clients that only wait
HOLD_BACKOFF: Final = 2 * MILLISECOND  # without holding, after a hold in vain: the answer may need this core
ROUND: Final = 60  # a yield that comes back this soon ran little but the clients' own turn
BLIND_READS: Final = 4  # of the last link, between looks at all descriptors
STREAK: Final = 8  # blind reads that the last link has answered, before it leaves the epoll set
LINGER: Final = 200  # microseconds that a source stays polled after its last work, while others are busy
TENANCY: Final = 100 * MILLISECOND  # for which a client that has fallen silent is taken to use its core


class Source:
    """Something that the pump serves."""

    def __init__(self) -> None:
        self.due = 0  # these belong to the pump
        self.polled_until = 0
        self.core = 0
        self.seen_at = 0

    def ready(self, readable: bool, writable: bool) -> None:
        """Its descriptor is ready."""

    def poll(self) -> bool:
        """Look for work without a descriptor, while it is `activate`d. Returns whether there was any."""
        return False

    def try_read(self) -> bool:
        """For the link that was `heard` last: read without having been told that there is something."""
        return False

    def only_waits(self) -> bool:
        """For a client's source: whether it only waits for a message, so that it has no use for the core."""
        return False

    def needs_core(self, core: int) -> bool:
        """For a client's source: whether it is awake on that core, where no yield of ours would reach it."""
        return False

    def rest(self) -> bool:
        """Polling stops: arrange for the descriptor to signal. Returns False if work came first."""
        return True

    def tick(self, now: int) -> None:
        """The time asked for with `call_at` has come."""

    def written(self) -> None:
        """For a client's source: its completion ring has new records."""


class Pump:
    def __init__(self, node: Node, spin: int) -> None:
        self.clients: dict[int, Source] = {}  # by life
        self.core: int = current_core()
        self._tenants: dict[int, list[Source]] = {}  # clients that no yield reaches, by their core
        self._apart = 0  # how many such clients there are
        self._may_block = False  # in this pass, since the doorbells and the alarm are set
        self._node = node
        self._progress: Progress = node.progress
        self._spinner = Spinner(spin)
        self._poller = Poller()
        self._sources: dict[int, Source] = {}  # by descriptor
        self._active: list[Source] = []
        self._timed: list[Source] = []
        self._due = NEVER  # of the timed sources
        self._alarm = 0
        self._worked_at = 0
        self._rested = False
        self._yielded_at = 0
        self._backoff_until = 0
        self._alone = False  # the last yield found nobody with work to do
        self.holding = False  # it has kept the core, and only waits for the network
        self.last_link: Source | None = None  # the link that spoke last
        self._last_fd = -1
        self._blind_reads = 0
        self._streak = 0
        self._unwatched = False  # the last link is out of the epoll set, and read in every pass
        self._scheduled = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._poller.fd, self._wake)
        self._progress.on_wake = self._schedule
        self._progress.idle = True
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
        """A link, which is not waiting for room to write, has had something to read."""
        if fd != self._last_fd:
            self._watch_last_link()
            self._streak = 0
            self._last_fd = fd
            self.last_link = link

    def activate(self, source: Source) -> None:
        """Poll it in every pass, until it has been idle for a while."""
        if not source.polled_until:
            self._active.append(source)
        source.polled_until = self.now() + LINGER

    def count_apart(self, change: int) -> None:
        """A client that no yield reaches has come or gone.

        From Linux 6.12, a short time slice lets us preempt such a client. Among processes that yield to each
        other it does harm, since a yield gives away only one slice.
        """
        had_any = self._apart > 0
        self._apart += change
        if had_any != (self._apart > 0):
            try:
                use_short_slices(self._apart > 0)
            except OSError as error:  # a sandbox may forbid it
                log.debug("cannot choose the length of time slices: %s", error)

    def locate(self, client: Source, core: int) -> None:
        """A client that no yield reaches is at work on that core."""
        client.seen_at = self._progress.time
        if core != client.core:
            if client.core:
                self._vacate(client)
            client.core = core
            if core:
                self._tenants.setdefault(core, []).append(client)

    def _vacate(self, client: Source) -> None:
        tenants: list[Source] = self._tenants[client.core]
        tenants.remove(client)
        if not tenants:
            del self._tenants[client.core]

    def call_at(self, source: Source, when: int) -> None:
        """One `source.tick` at or after `when`. The earliest request stands."""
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
        except Exception as error:  # the node may be half-way through a change
            die(error)
        finally:
            self._watch_last_link()
            self._progress.idle = True

    def _turn(self) -> None:
        now = clock()
        end = now + TURN
        self._may_block = False
        while now < end:
            self._progress.time = now
            self.core = current_core()
            worked = self._pass()
            self._may_block = False
            now = clock()
            self.holding = False
            if worked:
                if self._rested:
                    self._rested = False
                    self._spinner.learn(self._progress.time - self._worked_at)
                self._worked_at = now
            if self._core_is_needed():
                if now - self._worked_at < TURN and now < end:
                    # More will come soon, and sleeping in the next pass costs less than in the event loop.
                    self._streak = 0
                    self._may_block = self._rested = not self._progress.unflushed.count and self._rest(end)
                elif not worked and self._rest(NEVER):
                    return
            elif self._spinner.willing(now, now - self._worked_at):
                if self._should_yield(now):
                    self._yielded_at = self._spinner.pause(now)
                    self._alone = self._yielded_at - now < ROUND
                    self._worked_at += self._spinner.lent()
                    now = self._yielded_at
                else:
                    self.holding = True
            elif not worked and self._rest(NEVER):
                self._rested = True
                return
        self._schedule()

    def _core_is_needed(self) -> bool:
        tenants: list[Source] | None = self._tenants.get(self.core) if self._tenants else None
        if tenants is None:
            return False
        client: Source
        for client in tenants:
            if self._progress.time - client.seen_at > TENANCY:
                self.locate(client, 0)
                return True  # the list has changed, and the next pass will know better
            if client.needs_core(self.core):
                return True
        return False

    def _should_yield(self, now: int) -> bool:
        """A client on this core needs it to make more work. While they all only wait, it is ours."""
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
        # Clients first, and flushed at once: their messages need not wait for a system call on the links.
        worked = self._poll_active()
        if worked:
            self.flush()
        worked = self._read() or worked
        if self._due <= self._progress.time:
            self._tick_sources()
        if self._progress.due <= self._progress.time:
            self._node.tick()
        self.flush()
        return worked

    def _read(self) -> bool:
        # An answer mostly comes by the link that spoke last. Reading that blindly saves it a system call.
        link = self.last_link  # it may end, and be let go of, during the call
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
            else:  # the alarm, perhaps since this pass read the clock: it rings only once
                self._alarm = 0
        return (self._unwatched and link is not None and link.try_read()) or worked

    def _extend_streak(self) -> None:
        # The kernel tells an epoll set of every packet, which takes as long as a system call.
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
            elif source.polled_until < self._progress.time:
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
        """Prepare to sleep, until `latest` at most. False if work came first."""
        index: int
        for index in range(len(self._active) - 1, -1, -1):
            self._deactivate(index)
        self._watch_last_link()
        due = min(self._due, self._progress.due, latest)
        # An alarm that is too early costs one idle pass, and setting one costs a system call each time.
        if due < self._alarm or self._alarm <= self._progress.time:
            self._alarm = due
            self._poller.set_timer(due)
        return not self._active
