# compile: cython
"""Binds names to lives, and tells everyone who has used a life when it ends."""

from __future__ import annotations

from typing import Final

from fabric_core.addresses import is_name
from fabric_core.limits import NEVER
from fabric_core.native.memory import borrow
from fabric_core.node.credits import MAX_GRANT, grant, release
from fabric_core.node.receiving import fail_receives, unshelve_receives
from fabric_core.node.sending import any_returned, fail_sends
from fabric_core.node.state import Channel, Home, Lookup, Mailbox, Peer, Presence, Remote
from fabric_core.ring.records import ABSENT as ABSENT_RECORD
from fabric_core.ring.records import BOUND, FAILED
from fabric_core.ring.records import ENDED as ENDED_RECORD
from fabric_core.trunk.scheduler import Lane
from fabric_core.wire.frames import Frame, new_frame
from fabric_core.wire.header import ABSENT, ENDED, FORGET, INTRODUCE, LOOKUP

__all__ = ["MANY_PEERS"]  # for its test
MANY_PEERS: Final = 1024


def _with_text(kind: int, source: int, text: str) -> Frame:
    frame = new_frame(kind, source, 0)
    data = borrow(text.encode(), False)
    frame.carry(data, 0, data.size)
    return frame


def _about(kind: int, source: int, key: tuple[int, str]) -> Frame:
    frame = _with_text(kind, source, key[1])
    frame.size = key[0]
    return frame


def _key_in(frame: Frame) -> tuple[int, str]:
    return frame.size, frame.payload().decode(errors="replace")


def introduce(peer: Peer, mailbox: Mailbox) -> Presence:
    """Make a local life known to a peer, once."""
    presence: Presence | None = peer.presences.get(mailbox.life)
    if presence is None:
        key = (mailbox.uid, mailbox.name)
        # In the lane of the name's last life, so that the peer hears of that one's end first.
        presence = peer.presences[mailbox.life] = Presence(peer.farewells.pop(key, Lane()))
        frame = _about(INTRODUCE, mailbox.life, key)
        frame.credit = grant(peer.home, presence)
        peer.trunk.send(presence.lane, frame)
    return presence


def connect(mailbox: Mailbox, remote: Remote) -> Channel:
    """The channel between two lives. A new one is announced to the client."""
    channel: Channel | None = remote.channels.get(mailbox.life)
    if channel is None:
        channel = Channel(mailbox, remote, introduce(remote.peer, mailbox))
        remote.channels[mailbox.life] = mailbox.channels[remote.handle] = channel
        mailbox.writer().start(BOUND, remote.handle, 0)
        mailbox.completions.put_text(f"{remote.peer.name}/{remote.name}")
    return channel


# Looking names up.


def look_up(mailbox: Mailbox, peer: Peer, name: str, timeout: int, once: bool) -> None:
    """Answer the client with BOUND, or with ABSENT after `timeout`. A time-out of 0 asks the peer once."""
    key = (mailbox.uid, name)
    home = mailbox.home
    remote: Remote | None = peer.names.get(key)
    if remote is not None:
        connect(mailbox, remote)
        return
    if timeout or peer.incarnation:
        deadline: int = min(home.progress.now() + timeout, NEVER) if timeout else 0
        lookup = Lookup(mailbox, home.next_serial(), deadline, once)
        waiting = peer.lookups.setdefault(key, {})
        mailbox.lookups += mailbox.life not in waiting
        waiting[mailbox.life] = lookup
        if timeout:
            home.lookups_due = min(home.lookups_due, lookup.deadline)
            home.progress.wake_by(lookup.deadline)
    else:
        _say_absent(mailbox, peer, name)
    if peer.incarnation:
        ask(peer, key, 0)
    elif not _forget_stranger(peer):
        home.observer.wanted(peer.name)


def ask(peer: Peer, key: tuple[int, str], flags: int) -> None:
    frame = _about(LOOKUP, 0, key)
    frame.message = peer.home.serial
    frame.flags = flags
    peer.trunk.send(peer.lane, frame)


def asked(peer: Peer, frame: Frame) -> None:
    """Take a LOOKUP."""
    key = _key_in(frame)
    mailbox: Mailbox | None = peer.home.names.get(key)
    if frame.flags & FORGET:
        peer.curious.discard(key)
    elif mailbox is not None:
        introduce(peer, mailbox)
    elif is_name(key[1]):
        peer.curious.add(key)
        answer = _about(ABSENT, 0, key)
        answer.message = frame.message
        peer.trunk.send(peer.lane, answer)


def introduced(peer: Peer, frame: Frame) -> bool:
    """Take an INTRODUCE. False if it makes no sense."""
    key = _key_in(frame)
    if not is_name(key[1]) or key in peer.names or frame.source in peer.remotes:
        return False
    remote = Remote(peer, frame.source, key[0], key[1], peer.home.next_serial())
    remote.credit = min(frame.credit, MAX_GRANT)
    peer.remotes[remote.life] = peer.names[key] = remote
    lookup: Lookup
    for lookup in peer.lookups.pop(key, {}).values():
        lookup.mailbox.lookups -= 1
        connect(lookup.mailbox, remote)
    return True


def found_absent(peer: Peer, frame: Frame) -> None:
    """Take an ABSENT. It settles only the look-ups that were made before it was asked for."""
    key = _key_in(frame)
    if key not in peer.lookups:
        ask(peer, key, FORGET)  # the question crossed the news of a life that has ended since
        return
    lookup: Lookup
    for lookup in list(peer.lookups[key].values()):
        if lookup.once and lookup.serial <= frame.message:
            _give_up(peer, key, lookup)


def expire_lookups(peer: Peer) -> None:
    home = peer.home
    lookup: Lookup
    for key, waiting in list(peer.lookups.items()):
        for lookup in list(waiting.values()):
            if not lookup.deadline and peer.incarnation:
                continue
            if lookup.deadline <= home.progress.now():
                _give_up(peer, key, lookup)
            else:
                home.lookups_due = min(home.lookups_due, lookup.deadline)


def _give_up(peer: Peer, key: tuple[int, str], lookup: Lookup) -> None:
    waiting = peer.lookups[key]
    del waiting[lookup.mailbox.life]
    lookup.mailbox.lookups -= 1
    _say_absent(lookup.mailbox, peer, key[1])
    if not waiting:
        del peer.lookups[key]
        if peer.incarnation:
            ask(peer, key, FORGET)
        _forget_stranger(peer)


def _forget_stranger(peer: Peer) -> bool:
    """A node that was never met is kept only for its `failure`, so not once clients have named very many."""
    if peer.epoch or peer.incarnation or peer.lookups or len(peer.home.peers) <= MANY_PEERS:
        return False
    del peer.home.peers[peer.name]
    return True


def _say_absent(mailbox: Mailbox, peer: Peer, name: str) -> None:
    if peer.incarnation:
        reason = f'no endpoint of that name is open for this user on node "{peer.name}"'
    else:
        reason = f'node "{peer.name}" is not connected' + (f": {peer.failure[:1000]}" if peer.failure else "")
    mailbox.writer().start(ABSENT_RECORD, 0, 0)
    mailbox.completions.put_text(f"{peer.name}/{name} {reason}")


# Beginning and ending.


def begin(home: Home, mailbox: Mailbox) -> None:
    key = (mailbox.uid, mailbox.name)
    home.mailboxes[mailbox.life] = home.names[key] = mailbox
    peer: Peer
    for peer in home.peers.values():
        if key in peer.curious:
            peer.curious.remove(key)
            introduce(peer, mailbox)


def end(mailbox: Mailbox, reason: str) -> None:
    """A local life is over. Peers hear of it only behind everything that it sent."""
    home = mailbox.home
    key = (mailbox.uid, mailbox.name)
    mailbox.open = False
    del home.names[key]
    unshelve_receives(mailbox)
    channels: list[Channel] = list(mailbox.channels.values())
    channel: Channel
    for channel in channels:
        release(channel)
        fail_receives(channel)
    peer: Peer
    for peer in list(home.peers.values()):
        for wanted, waiting in list(peer.lookups.items()) if mailbox.lookups else []:
            if mailbox.life in waiting:
                _give_up(peer, wanted, waiting[mailbox.life])
        presence: Presence | None = peer.presences.pop(mailbox.life, None)
        if presence is not None:
            home.credit_pool += presence.granted
            peer.trunk.send(presence.lane, _with_text(ENDED, mailbox.life, reason))
            peer.farewells = {name: lane for name, lane in peer.farewells.items() if lane.in_turn}
            peer.farewells[key] = presence.lane
    for channel in channels:
        channel.tidy()


def ended(remote: Remote, reason: str, with_node: bool) -> None:
    """A remote life is over. What it left behind can still be received, unless its node is lost too."""
    news = not remote.ended
    if news:
        remote.ended = True
        del remote.peer.names[remote.uid, remote.name]
    channel: Channel
    for channel in list(remote.channels.values()):
        if news:
            record = channel.mailbox.writer().start(ENDED_RECORD, remote.handle, 0)
            record.size = channel.handed
            record.flags = FAILED if any_returned(channel) else 0
            channel.mailbox.completions.put_text(reason[:1000])
            fail_sends(channel)
        if with_node:
            fail_receives(channel)
        elif not channel.untaken_count:
            release(channel)
        channel.tidy()
    if not remote.channels:
        remote.peer.remotes.pop(remote.life, None)
