"""Turns the records of a snapshot into a node, and derives all that they leave out."""

from bisect import bisect_right
from collections.abc import Mapping

from fabric_core.limits import MAX_EAGER_LIMIT
from fabric_core.native.memory import Memory, allocate, borrow
from fabric_core.node.bounce_buffers import BounceBuffers
from fabric_core.node.channel import Channel
from fabric_core.node.credits import Grant
from fabric_core.node.direct import DirectRing, End, Pool
from fabric_core.node.directory import Lookup
from fabric_core.node.driver import Settings
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.mailbox import Mailbox
from fabric_core.node.node import Node
from fabric_core.node.pair import Pair
from fabric_core.node.peer import Peer
from fabric_core.node.receiving import Incoming, Stride
from fabric_core.node.sending import Outgoing, Segment, Sender
from fabric_core.node.states import BUFFERING, DELIVERED, DETACHED, OPEN, UNDELIVERED
from fabric_core.ring.blocks import Block
from fabric_core.ring.layout import BOUNCE_BUFFERS, LOGS_REGION, POOL_REGION, REFUNDED_COUNT
from fabric_core.ring.log import Log
from fabric_core.snapshot import schema
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.sequence import Numbering, Sequencer
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import NOTHING

Memories = Mapping[int, Mapping[int, Memory]]


def _private(data: bytes) -> Memory:
    return borrow(data, False).clone(0, len(data))


def _take_bounce_buffer(pool: BounceBuffers, bounce_offset: int) -> None:
    pool.extend_to(min((bounce_offset - pool.start) // pool.buffer_size + 1, pool.count))
    pool.free.remove(bounce_offset)


class Rebuild:
    """Builds the mailboxes, the peers, the channels between them, and last the frames that channels own."""

    def __init__(self, saved: schema.SavedNode, settings: Settings, memories: Memories, now: int) -> None:
        self.node = node = Node(saved.name, saved.incarnation, settings)
        node.generation, node.mailboxes.serial, node.progress.time = saved.generation, saved.serial, now
        self._memories = memories
        self._mailboxes = node.mailboxes.by_life
        self._remotes: dict[int, tuple[Remote, bool]] = {}  # by handle, each with `SavedRemote.lost`
        self._egresses: dict[tuple[str, int], Egress] = {}
        self._segments: dict[tuple[int, int], Segment] = {}  # by life and bounce buffer offset
        for life, mailbox in saved.mailboxes.items():
            self._mailbox(life, mailbox)
        lanes = {name: self._peer(node.peer(name), peer) for name, peer in saved.peers.items()}
        for life, mailbox in saved.mailboxes.items():
            self._channels(self._mailboxes[life], mailbox)
        for name, peer in saved.peers.items():
            self._trunk(node.peers[name], peer, lanes[name])
        for life in saved.mailboxes:
            self._resume(self._mailboxes[life])
        node.direct.past = saved.direct_past
        node.direct.pools = {uid: self._pool(uid, pool) for uid, pool in saved.pools.items()}
        node.links.past = saved.links_past
        for pair in saved.pairs:
            self._pair(pair)
        node.progress.wake_by(now)

    def _pair(self, saved: schema.SavedPair) -> None:
        pair = Pair(self._mailboxes[saved.life], saved.handle, saved.address)
        pair.state, pair.peer_returned, pair.heard = saved.state, saved.peer_returned, saved.heard
        if saved.log is not None:
            pair.log = Log(self._memories[saved.life][LOGS_REGION], *saved.log)
        self.node.links.add(pair).logs = self._memories[saved.life].get(LOGS_REGION)

    def _pool(self, uid: int, saved: schema.SavedPool) -> Pool:
        memory = self._memories[saved.members[0]][POOL_REGION]
        pool = Pool(memory, self.node.accounts[uid], set(saved.members), {}, saved.free, saved.unused)
        pool.account.used += pool.unused
        for offset, source, writer, to, reader, back, reusable in saved.rings:
            ends = End(self._mailboxes.get(writer), to), End(self._mailboxes.get(reader), back)
            pool.add(DirectRing(offset, source, *ends, reusable))
        return pool

    def _payload(self, payload: schema.Payload) -> tuple[Memory, int]:
        if isinstance(payload, bytes):
            return _private(payload), 0
        return self._memories[payload.life][payload.region], payload.start

    def _mailbox(self, life: int, saved: schema.SavedMailbox) -> None:
        def shared(number: int, size: int) -> Memory:
            memory = self._memories.get(life, {}).get(number)
            if memory is None or memory.size != size:
                raise schema.SnapshotError(
                    f'region {number} of the endpoint "{saved.name}" is not its {size} bytes'
                )
            return memory

        node, size = self.node, saved.arena.size
        arena = node.new_arena(saved.uid, life, NOTHING if saved.state is DETACHED else shared(0, size), size)
        for number, size in saved.arena.regions.items():
            arena.add_region(number, shared(number, size))
        for pool, charged in zip((arena.send_pool, arena.receive_pool), saved.arena.charged, strict=True):
            pool.start += saved.arena.bounce_offset - BOUNCE_BUFFERS
            pool.free = [
                bounce_offset + saved.arena.bounce_offset - BOUNCE_BUFFERS for bounce_offset in pool.free
            ]
            pool.extend_to(min(charged, pool.count))
        arena.submissions.head, arena.completions.tail = saved.arena.head, saved.arena.tail
        for key, records in saved.arena.overflow:
            arena.completions.overflow.append(block := Block(_private(records), key))
            block.end = len(records)
        mailbox = Mailbox(
            saved.uid, saved.pid, saved.name, arena, saved.eager_limit, node.releases, node.reaper
        )
        mailbox.state = saved.state
        outbox, budget = mailbox.outbox, mailbox.outbox.budget
        outbox.last_offer, outbox.last_own = saved.last_offer, saved.last_own
        mailbox.inbox.last_ticket = saved.last_ticket
        budget.count, budget.size = saved.buffered
        budget.refunded_count, budget.refunded_size = saved.refunded
        for flush in saved.flushes:
            outbox.flushes.close(*flush)
        node.mailboxes.add(mailbox)

    def _peer(self, peer: Peer, saved: schema.SavedPeer) -> list[Lane]:
        directory = peer.directory
        peer.epoch, peer.incarnation, peer.generation = saved.epoch, saved.incarnation, saved.generation
        peer.strays, peer.trunk.repeats, peer.trunk.scheduler.resent = saved.counters
        peer.failure = saved.failure
        if peer.joined and not peer.local:
            directory.trunk = peer.trunk
            peer.heard_at = self.node.progress.time
            peer.start_countdown(saved.failure or "this daemon was restarted")
        lanes = [Lane() for _ in saved.lanes]
        directory.lane = lanes[saved.lane]
        directory.ending_lanes = {key: lanes[index] for key, index in saved.ending_lanes}
        directory.awaited = set(saved.awaited)
        for life, (lane, bulk, granted, starved) in saved.egresses.items():
            egress = Egress(life, peer.trunk, lanes[lane], lanes[bulk], Grant(self.node.credit, granted))
            egress.grant.starved = starved
            self._egresses[peer.name, life] = egress
            if self._mailboxes[life].state is OPEN:
                directory.egresses[life] = egress
        for r in saved.remotes:
            remote = Remote(peer.name, r.uid, r.name, r.life, r.handle, r.credit)
            remote.ended = r.ended
            self._remotes[r.handle] = remote, r.lost
            if not r.lost:
                directory.add_remote(remote)
        for name, life, serial, deadline, once in saved.lookups:
            directory.add_lookup(name, Lookup(self._mailboxes[life], serial, deadline, once))
        return lanes

    def _channels(self, mailbox: Mailbox, saved: schema.SavedMailbox) -> None:
        for handle, each in saved.channels.items():
            remote, lost = self._remotes[handle]
            peer = self.node.peers[remote.node]
            if lost:  # the channel will never send again, so its lanes belong to no directory
                egress = Egress(mailbox.life, peer.trunk, Lane(), Lane(), Grant(self.node.credit, 0))
            else:
                egress = self._egresses[peer.name, mailbox.life]
            channel = mailbox.channels[handle] = Channel(mailbox.outbox, mailbox.inbox, egress, remote)
            channel.open = mailbox.state is OPEN and not remote.ended
            channel.receiver.failed = lost or mailbox.state is not OPEN
            if not lost:
                peer.directory.channels[remote.life][mailbox.life] = channel
            self._sender(channel.sender, each)
            self._receiver(mailbox, channel, each)
        for handle, message, offset, length, bounce_offset in saved.filling:
            _take_bounce_buffer(mailbox.arena.send_pool, bounce_offset)
            mailbox.outbox.filling.push(
                Segment(mailbox.channels[handle].sender, message, offset, length, bounce_offset)
            )
        for handle, bounce_offset in saved.draining:
            mailbox.channels[handle].receiver.claim(False, 0)
            mailbox.inbox.draining.push((mailbox.channels[handle].receiver, bounce_offset))
            if bounce_offset >= 0:
                _take_bounce_buffer(mailbox.arena.receive_pool, bounce_offset)

    def _sender(self, sender: Sender, saved: schema.SavedChannel) -> None:
        flushes = sender.outbox.flushes
        sender.handed = saved.handed
        sender.unreleased_count, sender.unreleased_size = saved.unreleased
        sender.pending.load(borrow(saved.pending, False))
        sender.outbox.unfinished += sender.pending.count + len(saved.outgoing)
        messages, start = saved.pending.cast("q")[::3], 0
        while start < len(messages):
            batch = flushes.batch_of(messages[start])
            end = bisect_right(messages, batch.last_offer, start + 1)
            batch.loans += end - start
            start = end
        for each in saved.outgoing:
            outgoing = Outgoing(sender, each.message, each.size, flushes.batches[each.batch], each.state)
            outgoing.batch.loans += 1
            outgoing.supplied, outgoing.stride = each.supplied, each.stride
            outgoing.wanted, outgoing.served = each.wanted, each.served
            outgoing.source, outgoing.start = self._payload(each.source)
            if each.state is BUFFERING:
                parts, outgoing.source = outgoing.source, allocate(min(each.size, MAX_EAGER_LIMIT))
                outgoing.source.copy(0, parts, 0, parts.size)
            table = sender.lingering if each.state in (DELIVERED, UNDELIVERED) else sender.transfers
            table[each.message] = outgoing
            if each.served < each.wanted:
                sender.pulled.push(outgoing)

    def _receiver(self, mailbox: Mailbox, channel: Channel, saved: schema.SavedChannel) -> None:
        receiver, pool = channel.receiver, mailbox.arena.receive_pool
        receiver.even.load(borrow(saved.even, False))
        receiver.odd.load(borrow(saved.odd, False))
        receiver.untaken_count, receiver.untaken_size = saved.untaken
        receiver.owed_count, receiver.owed_size, receiver.owed_credit = saved.owed
        if receiver.owed_count:
            self.node.releases.add(receiver)
        for each in saved.incoming:
            incoming = Incoming(each.ticket, each.message, each.size, each.state)
            incoming.target, incoming.start = self._payload(each.target)
            incoming.asked, incoming.short = each.asked, each.short
            for offset, (missing, payload) in each.strides.items():
                stride = incoming.strides[offset] = Stride(min(each.size - offset, pool.buffer_size))
                stride.missing = missing
                receiver.claim(incoming.skips_bounce(), stride.length)
                if payload is not None:
                    stride.memory, stride.start = self._payload(payload)
                if stride.memory is mailbox.arena.memory:
                    _take_bounce_buffer(pool, stride.start)
            receiver.transfers[each.message] = receiver.tickets[each.ticket] = incoming
            if each.asked < each.size:
                receiver.accepted.push(incoming)

    def _trunk(self, peer: Peer, saved: schema.SavedPeer, lanes: list[Lane]) -> None:
        trunk = peer.trunk
        self._sequence(peer, trunk.scheduler.ordered, trunk.ordered, saved.ordered)
        self._sequence(peer, trunk.scheduler.chunks, trunk.chunks, saved.chunks)
        for lane, frames in zip(lanes, saved.lanes, strict=True):
            for frame in frames:
                trunk.send(lane, self._frame(frame))
        trunk.request_flush()

    def _sequence(self, peer: Peer, out: Numbering, into: Sequencer, saved: schema.SavedSequence) -> None:
        out.next = saved.next - len(saved.open)
        for each in saved.open:
            frame = Frame() if each is None else self._frame(each)
            frame.acknowledged = each is None  # a placeholder, because the window counts its number
            out.number(frame)
            peer.trunk.scheduler.retransmits.push(frame)
        into.expected = saved.expected
        into.early = {seq: None if each is None else self._frame(each) for seq, each in saved.early.items()}

    def _frame(self, saved: schema.SavedFrame) -> Frame:
        frame = Frame()
        frame.decode(borrow(saved.header, False), 0)
        frame.memory, frame.start = self._payload(saved.payload)
        if saved.batch is not None:
            self._mailboxes[frame.source].outbox.flushes.batches[saved.batch].lend(frame)
        elif saved.handle is not None:
            sender = self._mailboxes[frame.source].channels[saved.handle].sender
            if saved.bounce_offset is None:
                (sender.transfers.get(frame.message) or sender.lingering[frame.message]).lend(frame)
                return frame
            key = frame.source, saved.bounce_offset
            if key not in self._segments:
                _take_bounce_buffer(sender.outbox.arena.send_pool, saved.bounce_offset)
                self._segments[key] = Segment(sender, frame.message, 0, 0, saved.bounce_offset)
            self._segments[key].lend(frame)
        return frame

    def _resume(self, mailbox: Mailbox) -> None:
        """Resume the transfers and flushes that were waiting, and bring the client's refunds up to date."""
        if mailbox.state is DETACHED:
            mailbox.arena.unmap()
        elif mailbox.arena.memory.acquire(REFUNDED_COUNT) != mailbox.outbox.budget.refunded_count:
            mailbox.outbox.budget.refund(0, 0)
        mailbox.outbox.flushes.answer()
        for channel in mailbox.channels.values():
            if not channel.sender.bounce_buffers:
                channel.sender.advance()
            if not channel.receiver.staged and not channel.receiver.direct:
                channel.receiver.advance()
            if not channel.open:
                self.node.reaper.review(channel)
