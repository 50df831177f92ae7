# compile: cython
"""The trunk: delivers each frame once, over whatever links are alive."""

from __future__ import annotations

from collections.abc import Callable

from fabric_core.limits import NEVER, SECOND
from fabric_core.native.fifo import Fifo
from fabric_core.trunk.constants import ACK_BYTES, ACK_DELAY, SUSPECT_AFTER, URGENT_BYTES
from fabric_core.trunk.deferral import Deferral
from fabric_core.trunk.link import Link, Port
from fabric_core.trunk.scheduler import Lane, Scheduler
from fabric_core.trunk.sequence import Sequencer
from fabric_core.wire.frames import Frame, Owner, new_frame
from fabric_core.wire.header import ACK, CHUNK, GOODBYE, PING


class Progress:
    """What a node and its driver share: the time, the next deadline, and the trunks to flush.

    The driver sets `time` for each pass, and sets `idle` between passes. Using the node while it is idle
    calls `on_wake`, in which the driver updates `time` and schedules a pass. So other code need not do
    either.

    A driver that sets `defers_acks` must call `send_acks` as soon as it can once `ACK_PAUSE` has passed since
    `deferred_at`. `deferral.py` says which acks are deferred.
    """

    def __init__(self) -> None:
        self.time = 0
        self.due = NEVER  # when the node next needs a tick
        self.unflushed: Fifo[Trunk] = Fifo()
        self.idle = False
        self.on_wake: Callable[[], None] | None = None
        self.defers_acks = False
        self.deferred_at = NEVER  # no ack has been deferred for longer
        self._deferring: Fifo[Trunk] = Fifo()

    def wake(self) -> None:
        """Tell an idle driver that there is work for a pass."""
        if self.idle and self.on_wake is not None:
            self.on_wake()

    def now(self) -> int:
        if self.idle:
            self.wake()
        return self.time

    def wake_by(self, deadline: int) -> None:
        if deadline < self.due:
            self.due = deadline
            self.wake()

    def defer(self, trunk: Trunk, since: int) -> None:
        self._deferring.push(trunk)
        self.deferred_at = min(self.deferred_at, since)

    def send_acks(self, latest: int) -> None:
        """Have the next flush send the acks that have been deferred since `latest`, or for longer."""
        if self.deferred_at > latest:
            return
        self.deferred_at = NEVER
        for _ in range(self._deferring.count):
            trunk: Trunk = self._deferring.pop()
            trunk.review_deferral(latest)


class Sink:
    """What a trunk delivers its frames to."""

    def admit(self, frame: Frame) -> bool:
        """Whether there is memory for a frame. A sink that refuses fails the links, to have it sent again."""
        return True

    def dispatch(self, frame: Frame) -> None:
        """Take the next ordered frame."""
        raise NotImplementedError

    def land(self, chunk: Frame) -> bool:
        """See `Port.land`."""
        raise NotImplementedError

    def landed(self, chunk: Frame) -> None:
        """Called when all of a chunk is at its destination."""
        raise NotImplementedError

    def link_lost(self, link: Link) -> None:
        raise NotImplementedError

    def goodbye(self) -> None:
        raise NotImplementedError


class Trunk(Port):
    """One epoch of the stream to one peer."""

    def __init__(self, progress: Progress, sink: Sink, peer_timeout: int, first: int) -> None:
        self.links: list[Link] = []
        self.scheduler = Scheduler(self.links, first)
        self.ordered = Sequencer(first)
        self.chunks = Sequencer(first)
        self.repeats = 0
        self.due = NEVER  # when `tick` is next needed
        self.heartbeat: int = min(peer_timeout // 8, SECOND)
        self._link_timeout: int = min(peer_timeout // 2, 3 * SECOND)
        self._progress = progress
        self._sink = sink
        self._unflushed = False
        self._ack_requested = False
        self._deferral = Deferral()
        self._listed = False  # `Progress` will call `review_deferral`
        self._ended = False

    # Links.

    def attach(self, link: Link) -> None:
        link.port = self
        link.answered_at = self._progress.now()
        self.links.append(link)
        link.signal(PING, self._progress.now())
        self.request_flush()

    def detach(self, link: Link) -> None:
        self.links.remove(link)
        if not link.suspect:
            self.scheduler.retransmit(link)
        link.unacknowledged.drain()
        self.request_flush()
        self._sink.link_lost(link)

    def end(self, reason: str) -> None:
        """Close every link and drop every frame, for good."""
        self._ended = True
        link: Link
        for link in self.links[:]:
            link.fail(reason)
        self.scheduler.abandon()

    def signal_all(self, kind: int) -> None:
        """Send a PING or a GOODBYE on every link."""
        link: Link
        for link in self.links[:]:
            link.signal(kind, self._progress.now())
        self.request_flush()

    def probe(self, flags: int, silence: int) -> None:
        """Send a PING on each idle link, which is treated as already silent for `silence` microseconds.

        With DOUBT in `flags`, the PING goes on every link, and makes the peer probe its links too.
        """
        link: Link
        for link in self.links[:]:
            idle: bool = not link.unacknowledged.count
            if idle or flags:
                ping: Frame = new_frame(PING, 0, 0)
                ping.flags = flags
                link.send(ping, self._progress.now())
                link.waiting_since -= silence if idle else 0
        self.request_flush()

    def stop_landings(self) -> None:
        """Make sure that no NIC is writing to a chunk's destination."""
        link: Link
        for link in self.links[:]:
            if link.landings:
                link.recall()

    def copy_payloads(self, owner: Owner) -> None:
        """Give the frames of `owner` copies of their payloads, so that its memory is free at once."""
        read = False
        frame: Frame
        for frame in self.scheduler.pending():
            if frame.owner is owner:
                frame.carry(frame.memory.clone(frame.start, frame.length), 0, frame.length)
                read = read or frame.readers > 0
        link: Link
        for link in self.links[:] if read else []:
            link.recall()

    # Sending.

    def time(self) -> int:
        return self._progress.now()

    def send(self, lane: Lane, frame: Frame) -> None:
        if self._ended:
            frame.acknowledge()
            return
        self._deferral.note_answer(self._progress.now())
        self.scheduler.queue(lane, frame)
        self.request_flush()

    def request_flush(self) -> None:
        if not self._unflushed:
            self._unflushed = True
            self._progress.unflushed.push(self)
            self._progress.wake()

    def request_ack(self) -> None:
        """Ask the peer to acknowledge at once all that has been sent by the end of this pass."""
        self._ack_requested = True
        self.request_flush()

    def defer_ack(self) -> bool:
        if not self._progress.defers_acks or not self._deferral.grant(self._progress.now()):
            return False
        if not self._listed:
            self._listed = True
            self._progress.defer(self, self._deferral.since)
        return True

    def review_deferral(self, latest: int) -> None:
        since: int = self._deferral.since
        self._listed = latest < since < NEVER
        if self._listed:
            self._progress.defer(self, since)
        elif since != NEVER:
            self._deferral.expire()
            self.request_flush()

    def flush(self) -> None:
        """Fill the links, add the acks that cannot wait, and write each link once."""
        self._unflushed = False
        now = self._progress.now()
        self._deferral.begin_flush()
        self.scheduler.run(now)
        index = len(self.links)
        while index:  # backwards, because a link that fails leaves the list
            index -= 1
            link: Link = self.links[index]
            if self._ack_requested and link.unacknowledged.count:
                link.signal(PING, now)
            elif link.owed and self._must_ack(link, now):
                link.signal(ACK, now)
            elif link.owed:
                self._wake_by(link.owed_since + ACK_DELAY)
            if link.written and link.port is not None:
                link.written = False
                self._wake_by(now + SUSPECT_AFTER // 2)
                link.flush()
                self.scheduler.trim()  # after the write, so that it does not delay the frames
            index = min(index, len(self.links))
        self._ack_requested = False
        self._deferral.end_flush()

    def _must_ack(self, link: Link, now: int) -> bool:
        if link.owed >= URGENT_BYTES or now - link.owed_since >= ACK_DELAY:
            return True
        return link.owed >= ACK_BYTES and not self.defer_ack()

    # Receiving.

    def land(self, chunk: Frame) -> bool:
        return self.chunks.is_new(chunk.seq) and self._sink.land(chunk)

    def accept(self, frame: Frame) -> None:
        if frame.kind == GOODBYE:
            self._sink.goodbye()
        elif frame.kind == PING:
            self.probe(0, 0)
        elif not self._sink.admit(frame):
            return
        elif frame.kind == CHUNK:
            self._accept_chunk(frame)
        elif not self.ordered.is_new(frame.seq):
            self.repeats += 1
        elif frame.seq != self.ordered.expected:
            self.ordered.park(frame)
        else:
            turn: Frame | None = frame
            while turn is not None and not self._ended:
                self._sink.dispatch(turn)
                turn = self.ordered.advance()

    def _accept_chunk(self, chunk: Frame) -> None:
        if not self.chunks.is_new(chunk.seq):
            self.repeats += 1
            return
        memory = chunk.memory
        start = chunk.start
        wanted = self._sink.land(chunk)
        self.chunks.mark_received(chunk.seq)
        if wanted:
            if chunk.memory is not memory or chunk.start != start:
                chunk.memory.copy(chunk.start, memory, start, chunk.length)
            link: Link
            for link in self.links[:]:
                if link.landings and link.is_landing(chunk.seq):
                    link.recall()  # its duplicate could be written after the client has the memory back
            self._sink.landed(chunk)

    # Watching the links.

    def tick(self) -> None:
        """Probe idle links, work around silent ones, and close those that stay silent."""
        now = self._progress.now()
        self.due = NEVER
        any_late = False
        link: Link
        for link in self.links[:]:
            if link.unacknowledged.count and self._watch(link, now):
                any_late = True
        for link in self.links[:]:
            if link.owed:
                self.request_flush()
            if link.unacknowledged.count:
                continue
            # When one link is late, probe the others early, because they may be dead too. Otherwise the
            # heartbeats of all peers fall at the same moments, so that an idle daemon wakes once for them
            # all.
            beat: int = (link.answered_at // self.heartbeat + 1) * self.heartbeat
            probe_at = link.answered_at + SUSPECT_AFTER // 2 if any_late else beat
            if now >= probe_at:
                link.signal(PING, now)
                self.request_flush()
            else:
                self._wake_by(probe_at)
        self.scheduler.trim()

    def _wake_by(self, deadline: int) -> None:
        self.due = min(self.due, deadline)
        self._progress.wake_by(deadline)

    def _watch(self, link: Link, now: int) -> bool:
        """Suspect or fail a link that stays silent. Returns whether it is late but not yet suspect."""
        silence = now - link.waiting_since
        threshold = SUSPECT_AFTER + 4 * link.gauge.rtt
        if silence >= max(self._link_timeout, 2 * threshold):
            link.timed_out = True
            link.fail(f"no answer for {silence / SECOND:.1f} s")
            return False
        self._wake_by(now + SUSPECT_AFTER // 4)
        if silence >= threshold and not link.suspect and len(self.links) > 1:
            link.suspect = True
            self.scheduler.retransmit(link)
            self.request_flush()
            link.recall()
        return silence >= SUSPECT_AFTER // 2 and not link.suspect
