# compile: cython
"""Decides which frame goes next, and on which link."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import KIB, MILLISECOND, NEVER
from fabric_core.native.fifo import Fifo
from fabric_core.trunk.constants import SMALL
from fabric_core.trunk.link import Link
from fabric_core.trunk.sequence import Numbering
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import CHUNK, MESSAGE

HEADROOM: Final = 32 * KIB  # small frames may exceed a full window by this much, so bulk cannot block them
HYSTERESIS: Final = 150  # µs by which another link must be faster before small frames move to it
# Bulk waits for a full link, rather than take a link that would need twice as long plus this much.
SLACK: Final = 4 * MILLISECOND
# How long link queues stay short after a small message from an endpoint that sends no bulk.
SHORT_QUEUE_TIME: Final = 50 * MILLISECOND
MAX_BULK_SENDERS: Final = 1024
DRAINED: Final = 1 << 32  # added to the priority: a drained link is still better than none


class Lane:
    """Frames that leave in the order they were queued. Lanes take turns."""

    def __init__(self) -> None:
        self.frames: Fifo[Frame] = Fifo()
        self.in_turn = False


class Meter:
    """Is told of each frame when it is first sent, so that a rail can open links where they are needed."""

    def count(self, frame: Frame, link: Link, now: int) -> None:
        raise NotImplementedError


class Scheduler:
    """Spreads the frames of many lanes over the best live links."""

    def __init__(self, links: list[Link], first: int) -> None:
        self.ordered = Numbering(first)
        self.chunks = Numbering(first)
        self.turns: Fifo[Lane] = Fifo()  # the lanes that hold frames
        self.retransmits: Fifo[Frame] = Fifo()  # numbered frames whose link failed or is suspect
        self.resent = 0
        self.meters: list[Meter] = []
        self._links = links
        self._small_link: Link | None = None
        self._bulk_senders: dict[int, int] = {}  # when each life last sent bulk
        self._bulk_at: int = -NEVER
        self._short_until = 0

    def queue(self, lane: Lane, frame: Frame) -> None:
        if not lane.in_turn:
            lane.in_turn = True
            self.turns.push(lane)
        lane.frames.push(frame)

    def retransmit(self, link: Link) -> None:
        """Queue the unacknowledged frames of `link` to be sent on another link."""
        frame: Frame
        for frame in link.unacknowledged.items():
            if frame.kind >= CHUNK and not frame.acknowledged:
                self.retransmits.push(frame)

    def run(self, now: int) -> None:
        """Write frames to the links until there are no more frames, or no link has room."""
        frame: Frame
        while self.retransmits.count:
            frame = self.retransmits.peek()
            if not frame.acknowledged:
                link = self._choose(frame.length, now)
                if link is None:
                    return
                self.resent += 1
                self.retransmits.pop()
                link.send(frame, now)
            else:
                self.retransmits.pop()
        stalled = 0
        while stalled < self.turns.count:
            lane: Lane = self.turns.pop()
            stalled = 0 if self._serve(lane, now) else stalled + 1
            lane.in_turn = lane.frames.count > 0
            if lane.in_turn:
                self.turns.push(lane)

    def _serve(self, lane: Lane, now: int) -> bool:
        frame: Frame = lane.frames.peek()
        numbering = self.chunks if frame.kind == CHUNK else self.ordered
        self._observe(frame, now)
        link: Link | None = self._choose(frame.length, now) if numbering.has_room() else None
        if link is None:
            return False
        if frame.kind == CHUNK and frame.length > link.gauge.chunk + SMALL:
            frame = frame.split(link.gauge.chunk)
        else:
            lane.frames.pop()
        numbering.number(frame)
        meter: Meter
        for meter in self.meters:
            meter.count(frame, link, now)
        link.send(frame, now)
        return True

    def _observe(self, frame: Frame, now: int) -> None:
        """Shorten the links' queues while one endpoint sends bulk and another sends small messages.

        Deep queues keep the links full, but they would delay those small messages.
        """
        if frame.length > SMALL:
            if len(self._bulk_senders) >= MAX_BULK_SENDERS:
                self._bulk_senders.clear()
            self._bulk_senders[frame.source] = self._bulk_at = now
        elif frame.kind == MESSAGE and now - self._bulk_at < SHORT_QUEUE_TIME:
            bulk_at: int = self._bulk_senders.get(frame.source, -NEVER)
            if now - bulk_at > 20 * SHORT_QUEUE_TIME:
                self._short_until = now + SHORT_QUEUE_TIME

    def _choose(self, size: int, now: int) -> Link | None:
        """Among the healthy links of the best priority that have room, the one that would deliver first."""
        small = size <= SMALL
        if small and len(self._links) == 1:
            only: Link = self._links[0]
            return only if not only.suspect and self._has_room(only, HEADROOM, now) else None
        best: Link | None = None
        best_rank: int = NEVER
        best_time: float = 0
        # The least time that a full link needs. Only a full link is worth waiting for, because its next ack
        # runs the scheduler again.
        soonest: float = NEVER
        link: Link
        for link in self._links:
            rank: int = 2 * link.priority + link.standby + (DRAINED if link.drained else 0)
            if link.suspect or rank > best_rank:
                continue
            if rank < best_rank:
                best = None
                best_rank = rank
                soonest = NEVER
            gauge = link.gauge
            if not self._has_room(link, HEADROOM if small else 0, now):
                soonest = min(soonest, _draining(link, size))
                continue
            time: float = gauge.arrival(min(size, gauge.chunk))
            if small and link is self._small_link:
                time -= HYSTERESIS  # frames on one link share a system call and arrive in order
            if best is None or time < best_time:
                best = link
                best_time = time
        if best is None:
            return None
        if small:
            self._small_link = best
        elif _draining(best, size) > 2 * soonest + SLACK:
            return None  # waiting for a full link is faster than using this slow one
        return best

    def _has_room(self, link: Link, headroom: int, now: int) -> bool:
        gauge = link.gauge
        limit: int = gauge.window if now < self._short_until else gauge.window + gauge.depth
        return not link.blocked and gauge.in_flight - limit < headroom

    def trim(self) -> None:
        """Forget the oldest acknowledged frames."""
        self.ordered.trim()
        self.chunks.trim()

    def pending(self) -> list[Frame]:
        """Every frame that may yet be written."""
        frames: list[Frame] = self.ordered.open.items() + self.chunks.open.items()
        lane: Lane
        for lane in self.turns.items():
            frames += lane.frames.items()
        return frames

    def abandon(self) -> None:
        """Drop every frame, giving its memory back to its owner."""
        frames = self.pending()
        self.ordered.open.drain()
        self.chunks.open.drain()
        self.turns.drain()
        self.retransmits.drain()
        frame: Frame
        for frame in frames:
            frame.acknowledge()


def _draining(link: Link, size: int) -> float:
    """The microseconds that a link needs for its bytes in flight, plus one chunk of at most `size`."""
    gauge = link.gauge
    return (gauge.in_flight + min(size, gauge.chunk)) / gauge.rate
