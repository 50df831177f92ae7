# compile: cython
"""A peer's epochs: admitting links, dispatching its frames, and giving it up."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import MILLISECOND, NEVER, SECOND
from fabric_core.node.bundles import unbundle
from fabric_core.node.credits import released
from fabric_core.node.lives import ask, asked, connect, ended, expire_lookups, found_absent, introduced
from fabric_core.node.receiving import deliver, land, landed, offered, withdrawn
from fabric_core.node.sending import done, pulled
from fabric_core.node.state import Channel, Home, Mailbox, Peer, Presence, Remote
from fabric_core.trunk.link import Link
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Sink, Trunk
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import (
    ABSENT,
    BUNDLE,
    DONE,
    ENDED,
    INTRODUCE,
    LOOKUP,
    MESSAGE,
    NOTE,
    OFFER,
    PULL,
    RELEASE,
    WITHDRAW,
)

# For a link that returns at the last moment. Linux may announce its carrier, or repeat ARP, a second later.
REDIAL_GRACE: Final = 1250 * MILLISECOND


class Dispatcher(Sink):
    """Takes each frame of one peer to the rule for its kind. What makes no sense is counted and dropped."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._recent: Channel | None = None

    def dispatch(self, frame: Frame) -> None:
        if frame.kind > RELEASE:
            sound = self._about_names(frame)
        else:
            channel: Channel | None = self._recent
            if channel is None or not _joins(channel, frame):
                channel = self._recent = self._channel(frame)
            sound = channel is None or self._on_channel(channel, frame)
        if not sound:
            self._peer.strays += 1

    def _channel(self, frame: Frame) -> Channel | None:
        """None if either life is over; frames that cross the news of that are ordinary."""
        remote: Remote | None = self._peer.remotes.get(frame.source)
        if remote is None:
            return None
        channel: Channel | None = remote.channels.get(frame.target)
        if frame.kind not in (MESSAGE, OFFER):
            return channel
        if remote.ended:
            return None
        if channel is not None:
            return channel if channel.mailbox.open else None
        mailbox: Mailbox | None = self._peer.home.mailboxes.get(frame.target)
        if mailbox is None or not mailbox.open or mailbox.uid != remote.uid:
            return None
        return connect(mailbox, remote)

    def _on_channel(self, channel: Channel, frame: Frame) -> bool:
        if frame.kind == MESSAGE:
            if frame.flags & BUNDLE:
                return unbundle(channel, frame)
            deliver(channel, frame.context, frame.tag, frame.memory, frame.start, frame.length)
        elif frame.kind == OFFER:
            return offered(channel, frame)
        elif frame.kind == PULL:
            return pulled(channel, frame)
        elif frame.kind == DONE:
            done(channel, frame)
        elif frame.kind == WITHDRAW:
            withdrawn(channel, frame)
        else:
            return released(channel, frame)
        return True

    def _about_names(self, frame: Frame) -> bool:
        peer = self._peer
        if frame.kind == LOOKUP:
            asked(peer, frame)
        elif frame.kind == INTRODUCE:
            return introduced(peer, frame)
        elif frame.kind == ABSENT:
            found_absent(peer, frame)
        elif frame.kind == ENDED and frame.source in peer.remotes:
            ended(peer.remotes[frame.source], frame.payload().decode(errors="replace"), False)
        elif frame.kind == NOTE:
            peer.home.observer.note(peer.name, frame.payload())
        else:
            return False
        return True

    def land(self, chunk: Frame) -> bool:
        channel = self._channel(chunk)
        return channel is not None and land(channel, chunk)

    def landed(self, chunk: Frame) -> None:
        channel = self._channel(chunk)
        if channel is not None:
            landed(channel, chunk)

    def link_lost(self, link: Link) -> None:
        peer = self._peer
        peer.heard_at = max(peer.heard_at, link.answered_at)
        if peer.incarnation and not peer.trunk.links:
            peer.failure = link.failure
            start_countdown(peer)
        peer.home.observer.link_lost(peer.name, link)

    def goodbye(self) -> None:
        give_up(self._peer, "its daemon was stopped", self._peer.epoch + 1)


def _joins(channel: Channel, frame: Frame) -> bool:
    """Whether a channel is between the frame's two lives, and both go on."""
    remote = channel.remote
    mailbox = channel.mailbox
    return remote.life == frame.source and mailbox.life == frame.target and mailbox.open and not remote.ended


def new_peer(home: Home, name: str) -> Peer:
    peer = home.peers[name] = Peer(home, name)
    _new_trunk(peer)
    return peer


def _new_trunk(peer: Peer) -> None:
    settings = peer.home.settings
    peer.trunk = Trunk(peer.home.progress, Dispatcher(peer), settings.peer_timeout, settings.first_seq)


def start_countdown(peer: Peer) -> None:
    """The last link is gone. The outage began at most a heartbeat after the peer last answered."""
    progress = peer.home.progress
    timeout = peer.home.settings.peer_timeout
    outage = min(progress.now(), peer.heard_at + peer.trunk.heartbeat)
    peer.give_up_at = outage + timeout + min(timeout // 3, REDIAL_GRACE)
    progress.wake_by(peer.give_up_at)


def tick_peer(peer: Peer) -> None:
    progress = peer.home.progress
    if peer.trunk.due <= progress.now():
        peer.trunk.tick()
    if peer.give_up_at <= progress.now():
        seconds: float = peer.home.settings.peer_timeout / SECOND
        give_up(peer, f"no link for {seconds:g} s ({peer.failure})", peer.epoch + 1)
    progress.wake_by(min(peer.trunk.due, peer.give_up_at))


def give_up(peer: Peer, reason: str, epoch: int) -> None:
    """End the epoch, and with it every life on that node."""
    home = peer.home
    peer.incarnation = 0
    peer.epoch = epoch
    peer.failure = reason
    peer.give_up_at = NEVER
    remote: Remote
    for remote in list(peer.remotes.values()):
        ended(remote, f'node "{peer.name}" was lost: {reason}', True)
    peer.trunk.end(reason)
    presence: Presence
    for presence in peer.presences.values():
        home.credit_pool += presence.granted
    peer.presences = {}
    peer.farewells = {}
    peer.curious = set()
    peer.lane = Lane()
    _new_trunk(peer)
    expire_lookups(peer)
    home.observer.peer_lost(peer.name, reason)


def join(peer: Peer, link: Link, incarnation: int, epoch: int) -> None:
    """Attach a link of the given life and epoch, taking the loss of any other first."""
    if peer.incarnation and (incarnation != peer.incarnation or epoch != peer.epoch):
        restarted = incarnation != peer.incarnation
        give_up(peer, "its daemon was started anew" if restarted else "it had given this node up", epoch)
    if not peer.incarnation:
        peer.incarnation = incarnation
        peer.epoch = epoch
        for key in peer.lookups:
            ask(peer, key, 0)
    peer.failure = ""
    peer.give_up_at = NEVER
    peer.trunk.attach(link)
