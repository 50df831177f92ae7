"""From records to a node: first every object, then the queues that tie them into cycles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from fabric_core.limits import MAX_EAGER_LIMIT
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate, borrow
from fabric_core.node.flushing import Batch
from fabric_core.node.node import Node
from fabric_core.node.peers import start_countdown
from fabric_core.node.receiving import Incoming, Landing
from fabric_core.node.sending import Outgoing, Segment
from fabric_core.node.state import Channel, Lookup, Mailbox, Peer, Presence, Remote, Settings
from fabric_core.ring.ring import Block
from fabric_core.snapshot import records as r
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.sequence import Numbering, Sequencer
from fabric_core.trunk.trunk import Trunk
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import NOTHING

Thing = TypeVar("Thing")


def _filled(thing: Thing, fields: r.Record) -> Thing:
    for name in fields.__struct_fields__:
        setattr(thing, name, getattr(fields, name))
    return thing


def _enqueue(queue: Fifo[Thing], table: Sequence[Thing], indexes: Iterable[int]) -> None:
    for index in indexes:
        queue.push(table[index])


def _private(data: bytes) -> Memory:
    return borrow(data, False).clone(0, len(data))


class Rebuild:
    def __init__(
        self, state: r.NodeState, settings: Settings, memories: Mapping[int, Mapping[int, Memory]], now: int
    ) -> None:
        self._state = state
        self._memories = memories
        self._node = Node(state.fields.name, state.incarnation, settings)
        self._node.generation = state.generation
        self._node.progress.time = now
        self._home = _filled(self._node.home, state.fields)
        self._peers = [_filled(self._node.peer(peer.fields.name), peer.fields) for peer in state.peers]
        self._mailboxes = [self._mailbox(each) for each in state.mailboxes]
        self._remotes = [self._remote(each) for each in state.remotes]
        self._lanes = [Lane() for _ in state.lanes]
        self._presences = [self._presence(each) for each in state.presences]
        self._channels = [self._channel(each) for each in state.channels]
        self._batches = [self._batch(each) for each in state.batches]
        self._outgoings = [self._outgoing(each) for each in state.outgoings]
        self._segments = [self._segment(each) for each in state.segments]
        self._incomings = [self._incoming(each) for each in state.incomings]

    def node(self) -> Node:
        state = self._state
        for lane, lane_state in zip(self._lanes, state.lanes, strict=True):
            lane.in_turn = lane_state.in_turn
            for frame in lane_state.frames:
                lane.frames.push(self._frame(frame))
        for channel, channel_state in zip(self._channels, state.channels, strict=True):
            _enqueue(channel.outflow.transfers, self._outgoings, channel_state.outflow.transfers)
            _enqueue(channel.inflow.transfers, self._incomings, channel_state.inflow.transfers)
        for mailbox, mailbox_state in zip(self._mailboxes, state.mailboxes, strict=True):
            self._tie_mailbox(mailbox, mailbox_state)
        for peer, peer_state in zip(self._peers, state.peers, strict=True):
            self._tie_peer(peer, peer_state)
        _enqueue(self._home.owing, self._channels, state.owing)
        self._node.progress.wake_by(self._node.progress.now())
        return self._node

    def _payload(self, payload: r.Payload) -> tuple[Memory, int]:
        if isinstance(payload, bytes):
            return _private(payload), 0
        return self._memories[payload.life][payload.region], payload.start

    # Endpoints.

    def _shared(self, fields: r.MailboxFields, region: int, size: int) -> Memory:
        memory = self._memories.get(fields.life, {}).get(region)
        if memory is None or memory.size != size:
            raise r.SnapshotError(f'region {region} of the endpoint "{fields.name}" is not its {size} bytes')
        return memory

    def _mailbox(self, state: r.MailboxState) -> Mailbox:
        fields = state.fields
        arena = self._shared(fields, 0, fields.arena_size) if fields.attached else NOTHING
        mailbox = Mailbox(self._home, fields.life, fields.uid, fields.pid, fields.name, arena)
        if not fields.attached:
            mailbox.shed()
        _filled(mailbox, fields)
        _filled(mailbox.send_reserve, state.send_reserve.fields)
        _filled(mailbox.receive_reserve, state.receive_reserve.fields)
        mailbox.regions = {
            number: self._shared(fields, number, size) for number, size in state.regions.items()
        }
        mailbox.submissions.head = state.rings.head
        mailbox.completions.tail = state.rings.tail
        mailbox.completions.corrupt = state.rings.corrupt
        for records in state.rings.overflow:
            block = Block(_private(records))
            block.end = len(records)
            mailbox.completions.overflow.push(block)
        if state.listed:
            self._home.mailboxes[mailbox.life] = mailbox
        if mailbox.open:
            self._home.names[mailbox.uid, mailbox.name] = mailbox
        return mailbox

    def _tie_mailbox(self, mailbox: Mailbox, state: r.MailboxState) -> None:
        for index in state.send_reserve.waiting:
            mailbox.send_reserve.waiting.push(self._channels[index].outflow)
        for index in state.receive_reserve.waiting:
            mailbox.receive_reserve.waiting.push(self._channels[index].inflow)
        for index, place in state.draining:
            mailbox.draining.push((self._channels[index], place))
        _enqueue(mailbox.filling, self._segments, state.filling)
        _enqueue(mailbox.batches, self._batches, state.batches)
        mailbox.batch = None if state.batch is None else self._batches[state.batch]

    def _batch(self, state: r.BatchState) -> Batch:
        batch = Batch(self._mailboxes[state.mailbox])
        batch.flush = state.flush
        batch.loans = state.loans
        return batch

    def _channel(self, state: r.ChannelState) -> Channel:
        mailbox = self._mailboxes[state.mailbox]
        remote = self._remotes[state.remote]
        channel = _filled(Channel(mailbox, remote, self._presences[state.presence]), state.fields)
        _filled(channel.outflow, state.outflow.fields)
        _filled(channel.inflow, state.inflow.fields)
        if state.listed:
            mailbox.channels[remote.handle] = remote.channels[mailbox.life] = channel
        return channel

    # Transfers.

    def _outgoing(self, state: r.OutgoingState) -> Outgoing:
        channel = self._channels[state.channel]
        outgoing = _filled(Outgoing(channel, 0, 0, self._batches[state.batch]), state.fields)
        if state.source is not None:
            outgoing.source, outgoing.start = self._payload(state.source)
        if state.parts is not None:
            outgoing.buffer = allocate(min(outgoing.size, MAX_EAGER_LIMIT))
            outgoing.buffer.copy(0, borrow(state.parts, False), 0, len(state.parts))
        if not outgoing.over:
            channel.outgoing[outgoing.message] = channel.mailbox.outgoing[outgoing.message] = outgoing
        return outgoing

    def _segment(self, state: r.SegmentState) -> Segment:
        segment = Segment(self._outgoings[state.outgoing], state.offset, state.length, state.place)
        segment.loans = state.loans
        return segment

    def _incoming(self, state: r.IncomingState) -> Incoming:
        channel = self._channels[state.channel]
        incoming = _filled(Incoming(channel, 0, 0, 0), state.fields)
        if state.target is not None:
            incoming.target, incoming.start = self._payload(state.target)
        if state.landings is not None:
            incoming.landings = {
                offset: _filled(Landing(*self._payload(landing.memory), 0, False), landing.fields)
                for offset, landing in state.landings.items()
            }
        if not incoming.over:
            channel.incoming[incoming.message] = channel.mailbox.incoming[incoming.ticket] = incoming
        return incoming

    # Peers.

    def _remote(self, state: r.RemoteState) -> Remote:
        peer = self._node.peers[state.peer]
        remote = _filled(Remote(peer, 0, 0, "", 0), state.fields)
        if state.listed:
            peer.remotes[remote.life] = remote
        if not remote.ended:
            peer.names[remote.uid, remote.name] = remote
        return remote

    def _presence(self, state: r.PresenceState) -> Presence:
        presence = Presence(self._lanes[state.lane])
        presence.bulk = self._lanes[state.bulk]
        presence.granted = state.granted
        presence.starved = state.starved
        return presence

    def _tie_peer(self, peer: Peer, state: r.PeerState) -> None:
        peer.lane = self._lanes[state.lane]
        peer.presences = {life: self._presences[index] for life, index in state.presences.items()}
        peer.farewells = {name: self._lanes[index] for name, index in state.farewells}
        peer.curious = set(state.curious)
        for saved in state.lookups:
            lookup = Lookup(self._mailboxes[saved.mailbox], saved.serial, saved.deadline, saved.once)
            peer.lookups.setdefault(saved.name, {})[lookup.mailbox.life] = lookup
        self._tie_trunk(peer.trunk, state.trunk)
        if peer.joined and not peer.trunk.links:
            peer.failure = peer.failure or "this daemon was restarted"
            peer.heard_at = self._node.progress.now()
            start_countdown(peer)

    def _tie_trunk(self, trunk: Trunk, state: r.TrunkState) -> None:
        scheduler = trunk.scheduler
        self._sequence(scheduler.ordered, trunk.ordered, state.ordered, scheduler.retransmits)
        self._sequence(scheduler.chunks, trunk.chunks, state.chunks, scheduler.retransmits)
        _enqueue(scheduler.turns, self._lanes, state.turns)
        scheduler.resent = state.resent
        trunk.repeats = state.repeats
        trunk.request_flush()

    def _sequence(self, out: Numbering, into: Sequencer, state: r.SequenceState, again: Fifo[Frame]) -> None:
        out.next = state.next - len(state.open)
        for saved in state.open:
            frame = Frame() if saved is None else self._frame(saved)
            frame.acknowledged = saved is None  # it keeps its place, since the window counts it
            out.number(frame)
            again.push(frame)
        into.expected = state.expected
        into.early = {
            seq: None if saved is None else self._frame(saved) for seq, saved in state.early.items()
        }

    def _frame(self, state: r.FrameState) -> Frame:
        frame = _filled(Frame(), state.fields)
        frame.memory, frame.start = self._payload(state.payload)
        if state.batch is not None:
            frame.owner = self._batches[state.batch]
        elif state.outgoing is not None:
            frame.owner = self._outgoings[state.outgoing]
        elif state.segment is not None:
            frame.owner = self._segments[state.segment]
        return frame
