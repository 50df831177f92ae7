# compile: cython
"""The interface between a trunk and one of its links, and the acks that every kind of link shares."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MILLISECOND
from fabric_core.native.fifo import Fifo
from fabric_core.trunk.constants import URGENT_BYTES
from fabric_core.trunk.gauge import Gauge
from fabric_core.wire.frames import Frame, new_frame
from fabric_core.wire.header import ACK, CHUNK, HEADER, PING


class Port:
    """A trunk, as its links see it."""

    def time(self) -> int:
        """Return the time, in microseconds."""
        raise NotImplementedError

    def land(self, chunk: Frame) -> bool:
        """Point `chunk.memory` and `chunk.start` at the chunk's destination. False means to discard it.

        The destination is valid only until control returns to the trunk, so a link asks before each write.
        """
        raise NotImplementedError

    def accept(self, frame: Frame) -> None:
        raise NotImplementedError

    def request_flush(self) -> None:
        """Ask to be flushed in this pass."""
        raise NotImplementedError

    def defer_ack(self) -> bool:
        """Whether an ack that is due may wait for a frame to carry it. If so, another flush follows soon."""
        return False

    def detach(self, link: Link) -> None:
        raise NotImplementedError


class Link:
    """Carries frames to one peer, reliably and in order, until it fails.

    A subclass implements `write`, `flush` and `close`. It passes each frame that arrives to `deliver`, and
    calls `fail` when it breaks or when `deliver` raises `ProtocolError`.

    Each frame says how many frames its sender has received on this link. That count is the trunk's only
    acknowledgement: it tells exactly which frames of a dead link must be sent again.
    """

    def __init__(self, rail: str, kind: str, index: int, priority: int) -> None:
        self.rail = rail  # with `index`, names the link among those to the same peer
        self.kind = kind
        self.index = index
        self.priority = priority
        self.port: Port | None = None
        self.dialled = False
        self.encrypted = False
        self.lends = False  # both ends can run direct links beside it
        self.failure = ""  # why the link is down; empty while it is up
        self.timed_out = False  # the link is down because the peer never answered
        self.blocked = False  # the link can take no more frames; call `request_flush` after clearing it
        self.drained = False  # an administrator has drained its rail, so it is used only as a last resort
        self.standby = False  # used only if no other link of its priority is
        self.suspect = False
        self.landings = 0  # chunks that a NIC may be writing to their destinations; see `recall`
        self.gauge = Gauge()
        self.tx_bytes = 0
        self.rx_bytes = 0
        self.unacknowledged: Fifo[Frame] = Fifo()
        self.waiting_since = 0  # when the oldest unacknowledged frame left, or the latest ack came
        self.answered_at = 0
        self.owed = 0  # bytes received since our last ack
        self.owed_since = 0
        self.written = False  # a frame was queued since the last flush
        self._sizes: Fifo[int] = Fifo()
        self._confirmed = 0
        self._received = 0
        self._timed_at = -1

    # What a subclass implements.

    def write(self, frame: Frame) -> None:
        """Queue a frame, and encode its header now. To read the payload later, call `frame.hold` first."""
        raise NotImplementedError

    def flush(self) -> None:
        """Hand what was queued to the network. Called once per pass."""
        raise NotImplementedError

    def close(self) -> None:
        """Free the link's resources, stop the NIC's writes, and let go of frames once nothing reads them."""
        raise NotImplementedError

    def recall(self) -> None:
        """Stop the NIC from touching frames' memory, at once, even if the link must fail for it.

        Only a link that holds frames beyond `flush`, or counts `landings`, needs this.
        """

    def is_landing(self, seq: int) -> bool:
        """Whether the chunk with this number is among the `landings`."""
        return False

    # What a subclass calls.

    def deliver(self, frame: Frame) -> None:
        """Take a whole frame from the peer. A chunk's payload may already lie at its destination."""
        port = self.port
        if port is None:
            return
        self.rx_bytes += HEADER + frame.length
        if frame.ack != self._confirmed:
            self._confirm(frame.ack, port)
        if frame.kind == ACK:
            return
        if frame.kind != PING or frame.flags:
            port.accept(frame)
        self._received += 1
        if not self.owed:
            self.owed_since = port.time()
        self.owed += URGENT_BYTES if frame.kind in (PING, CHUNK) else HEADER + frame.length
        port.request_flush()

    def land(self, chunk: Frame) -> bool:
        """See `Port.land`."""
        return self.port is not None and self.port.land(chunk)

    def request_flush(self) -> None:
        if self.port is not None:
            self.port.request_flush()

    def fail(self, reason: str) -> None:
        """Take the link down. Its unacknowledged frames are sent again on another link."""
        if self.failure:
            return
        self.failure = reason
        port = self.port
        self.port = None
        self.close()
        if port is not None:
            port.detach(self)

    # What the trunk calls.

    def send(self, frame: Frame, now: int) -> None:
        size = HEADER + frame.length
        if frame.kind != ACK:
            if not self.unacknowledged.count:
                self.waiting_since = now
                self._timed_at = now if frame.kind == PING else -1  # only a PING is acknowledged at once
            self.unacknowledged.push(frame)
            self._sizes.push(size)
            self.gauge.sent(size, now)
        frame.ack = self._received
        self.owed = 0
        self.tx_bytes += size
        self.written = True
        self.write(frame)

    def signal(self, kind: int, now: int) -> None:
        """Send a frame that has only a kind."""
        self.send(new_frame(kind, 0, 0), now)

    def _confirm(self, count: int, port: Port) -> None:
        fresh = count - self._confirmed
        if not 0 < fresh <= self.unacknowledged.count:
            raise ProtocolError(f"an ack of {count} frames, when {self._confirmed} were confirmed before")
        now = port.time()
        if self._timed_at >= 0:
            rtt: int = now - self._timed_at
            # Do not count an outage as a round trip, or the next outage would be slow to be noticed.
            if self.suspect and self.gauge.rtt:
                rtt = min(rtt, 2 * self.gauge.rtt + 10 * MILLISECOND)
            self.gauge.timed(rtt, now)
            self._timed_at = -1
        self._confirmed = count
        self.waiting_since = self.answered_at = now
        self.suspect = False
        total: int = 0
        for _ in range(fresh):
            size: int = self._sizes.pop()
            total += size
            frame: Frame = self.unacknowledged.pop()
            frame.acknowledge()
        self.gauge.delivered(total, now)
        port.request_flush()
