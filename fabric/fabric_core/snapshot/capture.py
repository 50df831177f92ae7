"""From a node's objects to records."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import msgspec

from fabric_core.native.memory import Memory
from fabric_core.node.flushing import Batch
from fabric_core.node.node import Node
from fabric_core.node.receiving import Incoming, Landing
from fabric_core.node.reserve import Reserve
from fabric_core.node.sending import Outgoing, Segment
from fabric_core.node.state import Channel, Flow, Mailbox, Peer, Presence, Remote
from fabric_core.snapshot import records as r
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.sequence import Numbering, Sequencer
from fabric_core.trunk.trunk import Trunk
from fabric_core.wire.frames import Frame

Thing = TypeVar("Thing")
State = TypeVar("State", bound=r.Record)


def _fields(thing: object, kind: type[State]) -> State:
    return msgspec.convert([getattr(thing, name) for name in kind.__struct_fields__], kind)


class Table(Generic[Thing, State]):
    """Numbers the objects of one kind as they are met, and describes them later, so cycles do no harm."""

    def __init__(self, describe: Callable[[Thing], State]) -> None:
        self.states: list[State] = []
        self._describe = describe
        self._things: list[Thing] = []
        self._indexes: dict[Thing, int] = {}

    def index(self, thing: Thing) -> int:
        index = self._indexes.setdefault(thing, len(self._things))
        if index == len(self._things):
            self._things.append(thing)
        return index

    def indexes(self, things: Iterable[Thing]) -> list[int]:
        return [self.index(thing) for thing in things]

    def catch_up(self) -> bool:
        """Returns whether anything was left to describe."""
        fresh = self._things[len(self.states) :]
        self.states += map(self._describe, fresh)
        return bool(fresh)


class Capture:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._mapped = {
            memory: (mailbox.life, number)
            for mailbox in node.home.mailboxes.values()
            if mailbox.attached
            for number, memory in ({0: mailbox.arena} | mailbox.regions).items()
        }
        self._mailboxes = Table(self._mailbox)
        self._remotes = Table(self._remote)
        self._lanes = Table(self._lane)
        self._presences = Table(self._presence)
        self._channels = Table(self._channel)
        self._batches = Table(self._batch)
        self._outgoings = Table(self._outgoing)
        self._segments = Table(self._segment)
        self._incomings = Table(self._incoming)

    def state(self) -> r.NodeState:
        node = self._node
        self._mailboxes.indexes(node.home.mailboxes.values())
        peers = [self._peer(peer) for peer in node.peers.values()]
        owing = self._channels.indexes(node.home.owing.items())
        tables: list[Table[Any, Any]] = [table for table in vars(self).values() if isinstance(table, Table)]
        while any(table.catch_up() for table in tables):
            pass
        return r.NodeState(
            _fields(node.home, r.HomeFields),
            node.incarnation,
            node.generation,
            owing,
            peers,
            self._mailboxes.states,
            self._remotes.states,
            self._lanes.states,
            self._presences.states,
            self._channels.states,
            self._batches.states,
            self._outgoings.states,
            self._segments.states,
            self._incomings.states,
        )

    def _payload(self, memory: Memory, start: int, length: int) -> r.Payload:
        mapped = self._mapped.get(memory)
        return memory.read(start, length) if mapped is None else r.Mapped(*mapped, start)

    # Peers.

    def _peer(self, peer: Peer) -> r.PeerState:
        self._remotes.indexes(peer.remotes.values())
        return r.PeerState(
            _fields(peer, r.PeerFields),
            self._trunk(peer.trunk),
            self._lanes.index(peer.lane),
            {life: self._presences.index(presence) for life, presence in peer.presences.items()},
            [(name, self._lanes.index(lane)) for name, lane in peer.farewells.items()],
            sorted(peer.curious),
            [
                r.LookupState(
                    name, self._mailboxes.index(lookup.mailbox), lookup.serial, lookup.deadline, lookup.once
                )
                for name, waiting in peer.lookups.items()
                for lookup in waiting.values()
            ],
        )

    def _trunk(self, trunk: Trunk) -> r.TrunkState:
        scheduler = trunk.scheduler
        return r.TrunkState(
            self._sequence(scheduler.ordered, trunk.ordered),
            self._sequence(scheduler.chunks, trunk.chunks),
            self._lanes.indexes(scheduler.turns.items()),
            trunk.repeats,
            scheduler.resent,
        )

    def _sequence(self, out: Numbering, into: Sequencer) -> r.SequenceState:
        return r.SequenceState(
            out.next,
            [None if frame.acknowledged else self._frame(frame) for frame in out.open.items()],
            into.expected,
            {seq: None if frame is None else self._frame(frame) for seq, frame in into.early.items()},
        )

    def _lane(self, lane: Lane) -> r.LaneState:
        return r.LaneState([self._frame(frame) for frame in lane.frames.items()], lane.in_turn)

    def _frame(self, frame: Frame) -> r.FrameState:
        owner = frame.owner
        return r.FrameState(
            _fields(frame, r.FrameFields),
            self._payload(frame.memory, frame.start, frame.length),
            self._batches.index(owner) if isinstance(owner, Batch) else None,
            self._outgoings.index(owner) if isinstance(owner, Outgoing) else None,
            self._segments.index(owner) if isinstance(owner, Segment) else None,
        )

    def _remote(self, remote: Remote) -> r.RemoteState:
        listed = remote.peer.remotes.get(remote.life) is remote
        return r.RemoteState(_fields(remote, r.RemoteFields), remote.peer.name, listed)

    def _presence(self, presence: Presence) -> r.PresenceState:
        lane, bulk = self._lanes.indexes((presence.lane, presence.bulk))
        return r.PresenceState(lane, bulk, presence.granted, presence.starved)

    # Endpoints.

    def _mailbox(self, mailbox: Mailbox) -> r.MailboxState:
        self._channels.indexes(mailbox.channels.values())
        self._outgoings.indexes(mailbox.outgoing.values())
        self._incomings.indexes(mailbox.incoming.values())
        writer = mailbox.completions
        overflow = [
            block.memory.read(block.start, block.end - block.start) for block in writer.overflow.items()
        ]
        return r.MailboxState(
            _fields(mailbox, r.MailboxFields),
            mailbox.life in mailbox.home.mailboxes,
            {number: region.size for number, region in mailbox.regions.items()},
            r.RingState(mailbox.submissions.head, writer.tail, overflow, writer.corrupt),
            self._reserve(mailbox.send_reserve),
            self._reserve(mailbox.receive_reserve),
            self._segments.indexes(mailbox.filling.items()),
            [(self._channels.index(channel), place) for channel, place in mailbox.draining.items()],
            self._batches.indexes(mailbox.batches.items()),
            None if mailbox.batch is None else self._batches.index(mailbox.batch),
        )

    def _reserve(self, reserve: Reserve) -> r.ReserveState:
        waiting = self._channels.indexes(flow.channel for flow in reserve.waiting.items())
        return r.ReserveState(_fields(reserve, r.ReserveFields), waiting)

    def _batch(self, batch: Batch) -> r.BatchState:
        return r.BatchState(self._mailboxes.index(batch.mailbox), batch.flush, batch.loans)

    def _channel(self, channel: Channel) -> r.ChannelState:
        return r.ChannelState(
            _fields(channel, r.ChannelFields),
            self._mailboxes.index(channel.mailbox),
            self._remotes.index(channel.remote),
            self._presences.index(channel.presence),
            channel.mailbox.channels.get(channel.remote.handle) is channel,
            self._flow(channel.outflow, self._outgoings),
            self._flow(channel.inflow, self._incomings),
        )

    # Transfers.

    def _flow(self, flow: Flow, transfers: Table[Any, Any]) -> r.FlowState:
        return r.FlowState(_fields(flow, r.FlowFields), transfers.indexes(flow.transfers.items()))

    def _outgoing(self, outgoing: Outgoing) -> r.OutgoingState:
        source = outgoing.source
        # Once a shared send is over or has returned, its chunks hold all that is still needed of it.
        size = 0 if outgoing.over or (outgoing.shared and outgoing.returned) else outgoing.size
        return r.OutgoingState(
            _fields(outgoing, r.OutgoingFields),
            self._channels.index(outgoing.channel),
            self._batches.index(outgoing.batch),
            None if source is None else self._payload(source, outgoing.start, size),
            None if outgoing.buffer is None else outgoing.buffer.read(0, outgoing.supplied),
        )

    def _segment(self, segment: Segment) -> r.SegmentState:
        outgoing = self._outgoings.index(segment.outgoing)
        return r.SegmentState(outgoing, segment.offset, segment.length, segment.place, segment.loans)

    def _incoming(self, incoming: Incoming) -> r.IncomingState:
        target = None if incoming.over else incoming.target
        landings = None if incoming.over else incoming.landings
        return r.IncomingState(
            _fields(incoming, r.IncomingFields),
            self._channels.index(incoming.channel),
            None if target is None else self._payload(target, incoming.start, incoming.size),
            None if landings is None else {at: self._landing(landing) for at, landing in landings.items()},
        )

    def _landing(self, landing: Landing) -> r.LandingState:
        memory = self._payload(landing.memory, landing.start, landing.length)
        return r.LandingState(_fields(landing, r.LandingFields), memory)
