# compile: cython
"""A peer's epochs: joining it, dispatching its frames, and giving it up."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import MILLISECOND, NEVER, SECOND
from fabric_core.node.channel import Channel, Reaper
from fabric_core.node.credits import cost
from fabric_core.node.direct_links import DirectLinks
from fabric_core.node.directory import Directory
from fabric_core.node.driver import Observer, Settings
from fabric_core.node.egress import Egress
from fabric_core.node.headroom import Headroom
from fabric_core.ring.records import MARK
from fabric_core.trunk.link import Link
from fabric_core.trunk.trunk import Progress, Sink, Trunk
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import (
    BUNDLE,
    CHUNK,
    DONE,
    MARKS,
    MESSAGE,
    NOTE,
    OFFER,
    PAIR,
    PULL,
    PUSH,
    RELEASE,
    WITHDRAW,
)

# Added to the time-out, for a link that returns at the last moment. Linux may take another second to report
# the carrier or to repeat ARP.
REDIAL_GRACE: Final = 1250 * MILLISECOND


class Peer(Sink):
    """Another node, or this node as its own peer. An invalid frame is dropped, and counted in `strays`."""

    def __init__(
        self,
        name: str,
        directory: Directory,
        settings: Settings,
        progress: Progress,
        headroom: Headroom,
        reaper: Reaper,
        links: DirectLinks,
    ) -> None:
        self.name = name
        self.local = False
        self.epoch = 0
        self.incarnation = 0  # the peer's; 0 until a link is admitted in this epoch
        self.generation = 0  # `Node.generation` when that incarnation was first seen
        self.heard_at = 0
        self.give_up_at: int = NEVER
        self.strays = 0
        self.directory = directory
        self.observer: Observer = headroom.observer
        self.trunk = Trunk(progress, self, settings.peer_timeout, settings.first_seq)
        self._channels: dict[int, dict[int, Channel]] = directory.channels
        self._settings = settings
        self._progress = progress
        self._headroom = headroom
        self._reaper = reaper
        self._links = links
        self._recent: Channel | None = None

    @property
    def joined(self) -> bool:
        return self.incarnation != 0

    @property
    def wanted(self) -> bool:
        return bool(self.directory.lookups)

    @property
    def failure(self) -> str:
        """Why the peer cannot be reached."""
        return self.directory.failure

    @failure.setter
    def failure(self, failure: str) -> None:
        self.directory.failure = failure

    # Frames.

    def admit(self, frame: Frame) -> bool:
        """Whether there is memory for a frame. If not, the links fail, so that the frame is sent again.

        A local frame was already admitted as a record. A chunk needs memory only if no bounce buffer is free.
        """
        if self.local:
            return True
        if frame.kind == CHUNK:
            channel = self._channel(frame)
            if channel is None or not channel.receiver.may_spill():
                return True
        elif frame.kind not in (MESSAGE, OFFER, PAIR, PUSH):
            return True
        if self._headroom.admit(frame.length):
            return True
        link: Link
        for link in self.trunk.links[:]:
            link.fail("this daemon is short of memory")
        return False

    def dispatch(self, frame: Frame) -> None:
        kind = frame.kind
        if kind == NOTE:
            self.observer.note(self.name, frame.payload())
        elif kind == PAIR:
            channel = self._channel(frame)
            if channel is not None and channel.open:
                self.strays += not self._links.take(channel, frame)
        elif RELEASE < kind < NOTE:
            self.strays += not self.directory.take(frame)
        else:
            channel = self._recent
            if channel is None or not _joins(channel, frame):
                channel = self._recent = self._channel(frame)
            # A frame for an ended life is no error: its sender may not have known yet.
            if channel is not None and channel.open:
                self.strays += not _on_channel(channel, frame)
            elif channel is not None and kind > OFFER:
                self.strays += not _on_channel(channel, frame)
                self._reaper.review(channel)
            elif kind == PUSH:
                self._release_unwanted(frame)

    def _release_unwanted(self, push: Frame) -> None:
        """Give back the budget and credit of a PUSH whose channel is gone.

        That happens if the last message of an ended life was declined while its PUSH was on the way.
        """
        egress: Egress | None = self.directory.egresses.get(push.target)
        if egress is not None:
            frame = egress.frame(RELEASE, push.source, 0)
            frame.count = 1
            frame.size = push.length
            frame.credit = cost(push.length)
            egress.send(frame)

    def _channel(self, frame: Frame) -> Channel | None:
        """Find a frame's channel. The first MESSAGE or OFFER between two lives makes it."""
        channels: dict[int, Channel] | None = self._channels.get(frame.source)
        channel: Channel | None = None if channels is None else channels.get(frame.target)
        if channel is None and frame.kind in (MESSAGE, OFFER):
            return self.directory.connect(frame.source, frame.target)
        return channel

    def land(self, chunk: Frame) -> bool:
        channel = self._channel(chunk)
        return channel is not None and channel.receiver.land(chunk)

    def landed(self, chunk: Frame) -> None:
        channel = self._channel(chunk)
        if channel is not None:
            channel.receiver.landed(chunk)
            if not channel.open:
                self._reaper.review(channel)

    # Epochs.

    def join(self, link: Link, incarnation: int, epoch: int) -> None:
        """Attach a link. If its incarnation or epoch is new, give up the present epoch first."""
        if self.incarnation and (incarnation != self.incarnation or epoch != self.epoch):
            anew = incarnation != self.incarnation
            self.give_up("its daemon was started anew" if anew else "it had given this node up", epoch)
        if not self.incarnation:
            self.incarnation = incarnation
            self.epoch = epoch
            self.directory.joined(self.trunk)
        self.directory.failure = ""
        self.give_up_at = NEVER
        self.trunk.attach(link)

    def link_lost(self, link: Link) -> None:
        self.heard_at = max(self.heard_at, link.answered_at)
        if self.incarnation and not self.trunk.links:
            self.start_countdown(link.failure)
        self.observer.link_lost(self.name, link)

    def start_countdown(self, failure: str) -> None:
        """Start the peer's time-out, because its last link is gone.

        The time-out runs from the start of the outage, at most a heartbeat after the peer last answered.
        """
        timeout: int = self._settings.peer_timeout
        outage = min(self._progress.now(), self.heard_at + self.trunk.heartbeat)
        self.directory.failure = failure
        self.give_up_at = outage + timeout + min(timeout // 3, REDIAL_GRACE)
        self._progress.wake_by(self.give_up_at)

    def tick(self, now: int) -> None:
        if self.directory.due <= now:
            self.directory.expire(now)
        self._progress.wake_by(self.directory.due)
        if self.local:
            return
        if self.trunk.due <= now:
            self.trunk.tick()
        if self.give_up_at <= now:
            seconds: float = self._settings.peer_timeout / SECOND
            self.give_up(f"no link for {seconds:g} s ({self.directory.failure})", self.epoch + 1)
        self._progress.wake_by(min(self.trunk.due, self.give_up_at))

    def goodbye(self) -> None:
        self.give_up("its daemon was stopped", self.epoch + 1)

    def give_up(self, reason: str, epoch: int) -> None:
        """End the epoch, and with it every life on that node."""
        self.incarnation = 0
        self.epoch = epoch
        self.give_up_at = NEVER
        self.directory.lost(reason)
        self.trunk.end(reason)
        self.trunk = Trunk(self._progress, self, self._settings.peer_timeout, self._settings.first_seq)
        self.directory.expire(self._progress.now())
        self.observer.peer_lost(self.name, reason)


def _joins(channel: Channel, frame: Frame) -> bool:
    return channel.open and channel.remote.life == frame.source and channel.egress.life == frame.target


def _on_channel(channel: Channel, frame: Frame) -> bool:
    """Pass a frame to its channel's sender or receiver. Returns False if the frame is invalid."""
    kind = frame.kind
    if kind == MESSAGE:
        if frame.flags & BUNDLE:
            return channel.receiver.take_bundle(frame)
        channel.receiver.deliver(frame.context, frame.tag, frame.memory, frame.start, frame.length)
        return True
    if kind == OFFER:
        return channel.receiver.take_offer(frame)
    if kind == PULL:
        return channel.sender.take_pull(frame)
    if kind == PUSH:
        return channel.receiver.take_push(frame)
    if kind == DONE:
        return channel.sender.take_done(frame)
    if kind == WITHDRAW:
        return channel.receiver.take_withdraw(frame)
    if frame.flags & MARKS:
        writer = channel.sender.outbox.arena.writer()
        writer.start(MARK, channel.remote.handle, frame.message)
        writer.put()
        return True
    return channel.sender.take_release(frame)
