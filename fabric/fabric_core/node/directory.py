"""Binds names to lives, and tells everyone who has used a life when it ends."""

from fabric_core.addresses import is_name
from fabric_core.limits import MAX_GRANT, NEVER
from fabric_core.native.memory import borrow
from fabric_core.node.channel import Channel, Reaper
from fabric_core.node.credits import CreditPool, Grant
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.mailbox import Mailbox, Registry
from fabric_core.node.states import CLOSING, OPEN
from fabric_core.ring.records import ABSENT as ABSENT_RECORD
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Trunk
from fabric_core.wire.frames import Frame, new_frame
from fabric_core.wire.header import ABSENT, ENDED, FORGET, INTRODUCE, LOOKUP, LOST


class Lookup:
    """One endpoint's wait for a name to be opened."""

    def __init__(self, mailbox: Mailbox, serial: int, deadline: int, once: bool) -> None:
        self.mailbox = mailbox
        self.serial = serial
        self.deadline = deadline  # 0 means no time limit, but only for as long as the peer is joined
        self.once = once or not deadline  # give up on the peer's first ABSENT


class Directory:
    """What this node and one peer know of each other's endpoints.

    Everything but the look-ups is dropped when the epoch ends. A key is a uid and a name.
    """

    def __init__(self, node: str, registry: Registry, credit: CreditPool, reaper: Reaper) -> None:
        self.trunk: Trunk | None = None  # None unless the peer is joined
        self.failure = ""  # why the peer cannot be reached, for error messages
        self.lane = Lane()  # for the frames that belong to no endpoint
        self.remotes: dict[int, Remote] = {}  # by life; ended ones stay while their channels do
        self.names: dict[tuple[int, str], Remote] = {}  # the remotes that have not ended
        self.channels: dict[int, dict[int, Channel]] = {}  # by remote life, then local life
        self.egresses: dict[int, Egress] = {}  # by local life
        self.ending_lanes: dict[tuple[int, str], Lane] = {}  # lanes whose ENDED has not left yet
        self.awaited: set[tuple[int, str]] = set()  # names that the peer waits to see opened here
        self.lookups: dict[tuple[int, str], dict[int, Lookup]] = {}  # by key, then local life
        self.due = NEVER  # the earliest deadline of a look-up
        self._node = node
        self._registry = registry
        self._credit = credit
        self._reaper = reaper

    def take(self, frame: Frame) -> bool:
        """Handle a LOOKUP, INTRODUCE, ABSENT or ENDED. Returns False if the frame is invalid."""
        key = frame.size, frame.payload().decode(errors="replace")
        if frame.kind == LOOKUP:
            self._asked(key, frame)
        elif frame.kind == ABSENT:
            self._found_absent(key, frame.message)
        elif frame.kind == ENDED and frame.source in self.remotes:
            self._reaper.sweep(self._ended(self.remotes[frame.source], key[1], frame.flags & LOST != 0))
        elif frame.kind == INTRODUCE and is_name(key[1]):
            return self._introduced(key, frame)
        else:
            return False
        return True

    def _send(self, lane: Lane, frame: Frame, text: str) -> None:
        if self.trunk is not None:
            data = borrow(text.encode(), False)
            frame.carry(data, 0, data.size)
            self.trunk.send(lane, frame)

    def _query(self, kind: int, key: tuple[int, str], number: int, flags: int) -> None:
        frame = new_frame(kind, 0, 0)
        frame.size = key[0]
        frame.message = number
        frame.flags = flags
        self._send(self.lane, frame, key[1])

    # Channels.

    def connect(self, source: int, target: int) -> Channel | None:
        """Return the channel from a remote life to a local one, and make it if neither life has ended."""
        channels = self.channels.get(source)
        if channels is None or target in channels:
            return channels[target] if channels else None
        remote = self.remotes[source]
        mailbox = self._registry.by_life.get(target)
        if remote.ended or mailbox is None or mailbox.state is not OPEN or mailbox.uid != remote.uid:
            return None
        channels[target] = mailbox.connect(self._introduce(mailbox), remote)
        return channels[target]

    def forget(self, channel: Channel) -> None:
        remote = channel.remote
        if self.remotes.get(remote.life) is remote:  # otherwise the channel is from an earlier epoch
            del self.channels[remote.life][channel.egress.life]
            self._forget_if_unused(remote)

    def _forget_if_unused(self, remote: Remote) -> None:
        if remote.ended and not self.channels[remote.life]:
            del self.remotes[remote.life], self.channels[remote.life]

    # Local lives.

    def opened(self, mailbox: Mailbox) -> None:
        key = mailbox.uid, mailbox.name
        if key in self.awaited:
            self.awaited.remove(key)
            self._introduce(mailbox)

    def _asked(self, key: tuple[int, str], frame: Frame) -> None:
        if frame.flags & FORGET:
            self.awaited.discard(key)
        elif key in self._registry.by_name:
            self._introduce(self._registry.by_name[key])
        elif is_name(key[1]):
            self.awaited.add(key)
            self._query(ABSENT, key, frame.message, 0)

    def _introduce(self, mailbox: Mailbox) -> Egress:
        """Make a local life known to the peer, once."""
        egress = self.egresses.get(mailbox.life)
        if egress is None:
            assert self.trunk is not None
            # Reuse the lane of the name's previous life, so that the peer reads its ENDED first.
            lane = self.ending_lanes.pop((mailbox.uid, mailbox.name), Lane())
            egress = Egress(mailbox.life, self.trunk, lane, Lane(), Grant(self._credit, 0))
            self.egresses[mailbox.life] = egress
            frame = new_frame(INTRODUCE, mailbox.life, 0)
            frame.size = mailbox.uid
            frame.credit = egress.grant.grow()
            self._send(lane, frame, mailbox.name)
        return egress

    def closed(self, mailbox: Mailbox, reason: str) -> None:
        """Tell the peer that a local life has ended. The ENDED follows everything that the life sent."""
        for key, waiting in list(self.lookups.items()) if mailbox.lookups else []:
            if mailbox.life in waiting:
                self._give_up(key, waiting[mailbox.life])
        egress = self.egresses.pop(mailbox.life, None)
        if egress is not None:
            egress.grant.revoke()
            frame = new_frame(ENDED, mailbox.life, 0)
            frame.flags = 0 if mailbox.state is CLOSING else LOST
            self._send(egress.lane, frame, reason)
            self.ending_lanes = {key: lane for key, lane in self.ending_lanes.items() if lane.in_turn}
            self.ending_lanes[mailbox.uid, mailbox.name] = egress.lane

    # Remote lives.

    def add_remote(self, remote: Remote) -> None:
        self.remotes[remote.life] = remote
        self.channels[remote.life] = {}
        if not remote.ended:
            self.names[remote.uid, remote.name] = remote

    def _introduced(self, key: tuple[int, str], frame: Frame) -> bool:
        if key in self.names or frame.source in self.remotes:
            return False
        handle = self._registry.next_serial()
        self.add_remote(
            Remote(self._node, key[0], key[1], frame.source, handle, min(frame.credit, MAX_GRANT))
        )
        for lookup in self.lookups.pop(key, {}).values():
            lookup.mailbox.lookups -= 1
            self.connect(frame.source, lookup.mailbox.life)
        return True

    def _ended(self, remote: Remote, reason: str, died: bool) -> list[Channel]:
        """Mark a remote life as ended, and return its channels. Its messages can still be received."""
        channels = list(self.channels[remote.life].values())
        if not remote.ended:
            remote.ended = True
            del self.names[remote.uid, remote.name]
            for channel in channels:
                channel.remote_ended(reason, died)
        self._forget_if_unused(remote)
        return channels

    # Epochs.

    def joined(self, trunk: Trunk) -> None:
        self.trunk = trunk
        for key in self.lookups:
            self._query(LOOKUP, key, self._registry.serial, 0)

    def lost(self, reason: str) -> None:
        """End every life on the peer, which is lost. Payloads that were still there cannot be fetched."""
        self.trunk = None
        self.failure = reason
        channels: list[Channel] = []
        for remote in list(self.remotes.values()):
            channels += self._ended(remote, f'node "{self._node}" was lost: {reason}', True)
        for channel in channels:
            channel.receiver.fail()
        self._reaper.sweep(channels)
        for egress in self.egresses.values():
            egress.grant.revoke()
        self.lane = Lane()
        self.remotes = {}
        self.channels.clear()
        self.egresses = {}
        self.ending_lanes = {}
        self.awaited = set()

    # Looking names up.

    def look_up(self, mailbox: Mailbox, name: str, deadline: int, once: bool) -> None:
        """Answer the client with BOUND, or with ABSENT by `deadline`. A deadline of 0 asks the peer once."""
        key = mailbox.uid, name
        remote = self.names.get(key)
        if remote is not None:
            self.connect(remote.life, mailbox.life)
        elif deadline or self.trunk is not None:
            self.add_lookup(name, Lookup(mailbox, self._registry.next_serial(), deadline, once))
            self._query(LOOKUP, key, self._registry.serial, 0)
        else:
            self._say_absent(mailbox, name)

    def add_lookup(self, name: str, lookup: Lookup) -> None:
        mailbox = lookup.mailbox
        waiting = self.lookups.setdefault((mailbox.uid, name), {})
        mailbox.lookups += mailbox.life not in waiting
        waiting[mailbox.life] = lookup
        self.due = min(self.due, lookup.deadline or NEVER)

    def _found_absent(self, key: tuple[int, str], number: int) -> None:
        """Handle an ABSENT. It answers only the look-ups that began before its LOOKUP was sent."""
        if key not in self.lookups:
            # Nobody waits any more: the LOOKUP crossed the INTRODUCE of a life that has since ended.
            self._query(LOOKUP, key, 0, FORGET)
            return
        for lookup in list(self.lookups[key].values()):
            if lookup.once and lookup.serial <= number:
                self._give_up(key, lookup)

    def expire(self, now: int) -> None:
        self.due = NEVER
        for key, waiting in list(self.lookups.items()):
            for lookup in list(waiting.values()):
                if lookup.deadline > now:
                    self.due = min(self.due, lookup.deadline)
                elif lookup.deadline or self.trunk is None:
                    self._give_up(key, lookup)

    def unrouted(self) -> None:
        """Give up on the look-ups that wait only for the node, as a rank's do, if they have a time limit.

        The driver calls this when no route has led to the peer for as long as `peer_timeout`.
        """
        for key, waiting in list(self.lookups.items()):
            for lookup in list(waiting.values()):
                if lookup.once and lookup.deadline < NEVER:
                    self._give_up(key, lookup)

    def _give_up(self, key: tuple[int, str], lookup: Lookup) -> None:
        waiting = self.lookups[key]
        del waiting[lookup.mailbox.life]
        lookup.mailbox.lookups -= 1
        self._say_absent(lookup.mailbox, key[1])
        if not waiting:
            del self.lookups[key]
            self._query(LOOKUP, key, 0, FORGET)

    def _say_absent(self, mailbox: Mailbox, name: str) -> None:
        if self.trunk is not None:
            reason = f'no endpoint of that name is open for this user on node "{self._node}"'
        else:
            reason = f'node "{self._node}" is not connected' + (self.failure and f": {self.failure[:1000]}")
        mailbox.arena.writer().start(ABSENT_RECORD, 0, 0)
        mailbox.arena.completions.put_text(f"{self._node}/{name} {reason}")
