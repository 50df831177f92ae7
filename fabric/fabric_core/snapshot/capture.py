"""Turns a node into the records of a snapshot."""

from fabric_core.native.memory import Memory, allocate
from fabric_core.node.channel import Channel
from fabric_core.node.direct import End, Pool
from fabric_core.node.flush import Batch
from fabric_core.node.mailbox import Mailbox
from fabric_core.node.node import Node
from fabric_core.node.pair import Pair
from fabric_core.node.peer import Peer
from fabric_core.node.receiving import Incoming
from fabric_core.node.sending import Outgoing, Segment
from fabric_core.node.states import BUFFERING, DETACHED, FINISHED, WITHDRAWN
from fabric_core.snapshot import schema
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.sequence import Numbering, Sequencer
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import HEADER


def header_of(frame: Frame) -> bytes:
    header = allocate(HEADER)
    frame.encode(header, 0)
    return header.read(0, HEADER)


def _pool(pool: Pool) -> schema.SavedPool:
    def saved(end: End) -> tuple[int, int]:
        return end.mailbox.life if end.mailbox else 0, end.handle

    rings = [(at, r.source, *saved(r.writer), *saved(r.reader), r.reusable) for at, r in pool.rings.items()]
    return schema.SavedPool(sorted(pool.members), rings, pool.free, pool.unused)


def _pair(pair: Pair) -> schema.SavedPair:
    log = None if pair.log is None else (pair.log.offset, pair.log.replayed, pair.log.marked)
    return schema.SavedPair(
        pair.mailbox.life, pair.handle, pair.address, pair.state, pair.peer_returned, log, pair.heard
    )


class Capture:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._mailboxes = node.mailboxes.by_life
        self._mapped = {
            memory: (life, number)
            for life, mailbox in self._mailboxes.items()
            if mailbox.state is not DETACHED
            for number, memory in ({0: mailbox.arena.memory} | mailbox.arena.regions).items()
        }
        self._remotes = {
            name: dict.fromkeys(peer.directory.remotes.values()) for name, peer in node.peers.items()
        }
        for mailbox in self._mailboxes.values():
            for channel in mailbox.channels.values():
                self._remotes[channel.remote.node][channel.remote] = None  # it may be of an earlier epoch

    def node(self) -> schema.SavedNode:
        node = self._node
        mailboxes = {life: self._mailbox(mailbox) for life, mailbox in self._mailboxes.items()}
        peers = {name: self._peer(peer) for name, peer in node.peers.items()}
        pools = {uid: _pool(pool) for uid, pool in node.direct.pools.items()}
        return schema.SavedNode(
            node.name,
            node.incarnation,
            node.generation,
            node.mailboxes.serial,
            mailboxes,
            peers,
            pools,
            node.direct.past,
            [_pair(pair) for pair in node.links.pairs()],
            node.links.past,
        )

    def _payload(self, memory: Memory, start: int, length: int) -> schema.Payload:
        if memory in self._mapped:
            return schema.Mapped(*self._mapped[memory], start)
        return memory.read(start, length) if memory.size else b""

    def _mailbox(self, mailbox: Mailbox) -> schema.SavedMailbox:
        arena, outbox, budget = mailbox.arena, mailbox.outbox, mailbox.outbox.budget
        overflow = arena.completions.overflow
        return schema.SavedMailbox(
            mailbox.uid,
            mailbox.pid,
            mailbox.name,
            mailbox.state,
            schema.SavedArena(
                arena.size,
                {number: region.size for number, region in arena.regions.items()},
                arena.send_pool.start,
                (arena.send_pool.charged, arena.receive_pool.charged),
                arena.submissions.head,
                arena.completions.tail,
                [(block.key, block.memory.read(block.start, block.end - block.start)) for block in overflow],
            ),
            budget.eager_limit,
            (budget.count, budget.size),
            (budget.refunded_count, budget.refunded_size),
            outbox.last_offer,
            outbox.last_own,
            mailbox.inbox.last_ticket,
            [(batch.request, batch.last_offer) for batch in outbox.flushes.batches.values()][:-1],
            {handle: self._channel(channel) for handle, channel in mailbox.channels.items()},
            [
                (s.sender.remote.handle, s.message, s.offset, s.length, s.bounce_offset)
                for s in outbox.filling.items()
            ],
            [
                (receiver.remote.handle, bounce_offset)
                for receiver, bounce_offset in mailbox.inbox.draining.items()
            ],
        )

    def _channel(self, channel: Channel) -> schema.SavedChannel:
        sender, receiver = channel.sender, channel.receiver
        return schema.SavedChannel(
            sender.pending.dump(),
            [self._outgoing(outgoing) for outgoing in (sender.transfers | sender.lingering).values()],
            sender.handed,
            (sender.unreleased_count, sender.unreleased_size),
            receiver.even.dump(),
            receiver.odd.dump(),
            [self._incoming(incoming, receiver.failed) for incoming in receiver.transfers.values()],
            (receiver.untaken_count, receiver.untaken_size),
            (receiver.owed_count, receiver.owed_size, receiver.owed_credit),
        )

    def _outgoing(self, sent: Outgoing) -> schema.SavedOutgoing:
        source = self._payload(
            sent.source, sent.start, sent.supplied if sent.state is BUFFERING else sent.size
        )
        batch = sent.batch.number - sent.sender.outbox.flushes.oldest
        return schema.SavedOutgoing(
            sent.message,
            sent.size,
            batch,
            sent.state,
            source,
            sent.supplied,
            sent.stride,
            sent.wanted,
            sent.served,
        )

    def _incoming(self, incoming: Incoming, failed: bool) -> schema.SavedIncoming:
        target = self._payload(incoming.target, incoming.start, 0 if failed else incoming.size)
        strides = {
            offset: (s.missing, None if s.memory is None else self._payload(s.memory, s.start, s.length))
            for offset, s in incoming.strides.items()
        }
        return schema.SavedIncoming(
            incoming.ticket,
            incoming.message,
            incoming.size,
            incoming.state,
            target,
            incoming.asked,
            strides,
            incoming.short,
        )

    def _peer(self, peer: Peer) -> schema.SavedPeer:
        directory, trunk = peer.directory, peer.trunk
        lanes = {lane: index for index, lane in enumerate(trunk.scheduler.turns.items())}

        def index(lane: Lane) -> int:
            return lanes.setdefault(lane, len(lanes))

        present = [channel.egress for each in directory.channels.values() for channel in each.values()]
        egresses = {
            egress.life: (index(egress.lane), index(egress.bulk), egress.grant.size, egress.grant.starved)
            for egress in (*present, *directory.egresses.values())
        }
        own = index(directory.lane)
        ending_lanes = [(key, index(lane)) for key, lane in directory.ending_lanes.items()]
        return schema.SavedPeer(
            peer.epoch,
            peer.incarnation,
            peer.generation,
            peer.failure,
            (peer.strays, trunk.repeats, trunk.scheduler.resent),
            self._sequence(trunk.scheduler.ordered, trunk.ordered),
            self._sequence(trunk.scheduler.chunks, trunk.chunks),
            [[self._frame(frame) for frame in lane.frames.items()] for lane in lanes],
            own,
            egresses,
            ending_lanes,
            [
                schema.SavedRemote(
                    r.uid, r.name, r.life, r.handle, r.credit, r.ended, directory.remotes.get(r.life) is not r
                )
                for r in self._remotes[peer.name]
            ],
            sorted(directory.awaited),
            [
                (name, life, lookup.serial, lookup.deadline, lookup.once)
                for (_, name), waiting in directory.lookups.items()
                for life, lookup in waiting.items()
            ],
        )

    def _sequence(self, out: Numbering, into: Sequencer) -> schema.SavedSequence:
        return schema.SavedSequence(
            out.next,
            [None if frame.acknowledged else self._frame(frame) for frame in out.open.items()],
            into.expected,
            {seq: None if frame is None else self._frame(frame) for seq, frame in into.early.items()},
        )

    def _frame(self, frame: Frame) -> schema.SavedFrame:
        saved = schema.SavedFrame(header_of(frame), self._payload(frame.memory, frame.start, frame.length))
        owner = frame.owner
        if isinstance(owner, Batch) and frame.source in self._mailboxes:
            saved.batch = owner.number - self._mailboxes[frame.source].outbox.flushes.oldest
        elif isinstance(owner, Segment):
            saved.handle, saved.bounce_offset = owner.sender.remote.handle, owner.bounce_offset
        elif isinstance(owner, Outgoing) and owner.state in (FINISHED, WITHDRAWN):
            saved.payload = frame.payload()  # the client has its buffer back
        elif isinstance(owner, Outgoing):
            saved.handle = owner.sender.remote.handle
        return saved
