# compile: cython
"""The receiving half of a channel: turns envelopes into records, and pulls the accepted payloads."""

from __future__ import annotations

from itertools import islice
from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import FLOW_WINDOW, FREE_PAYLOAD, KIB, MAX_INLINE, MAX_MESSAGE, MILLISECOND, NEVER
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate
from fabric_core.node.arena import Arena
from fabric_core.node.credits import cost
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.pending import PendingTable
from fabric_core.node.states import IN_PLACE, OVER, REDIRECTED, STAGED, WRITING, ReceiveState
from fabric_core.ring.layout import TAKES_PUSHES
from fabric_core.ring.records import (
    AGAIN,
    BUFFERABLE,
    DRAIN,
    FAILED,
    OFFER,
    OFFSET_MASK,
    PART,
    PUSH,
    RECEIVED,
    REFUSED,
    SEND,
    SHARED,
    TIMED,
    TOUCHED,
    WITHDRAW,
)
from fabric_core.ring.ring import Record
from fabric_core.trunk.trunk import Progress
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import AGAIN as FRAME_AGAIN
from fabric_core.wire.header import BUFFERABLE as FRAME_BUFFERABLE
from fabric_core.wire.header import BUNDLE_ENTRY, DONE, LOST, NOTHING, PULL, PUSHABLE, RELEASE
from fabric_core.wire.header import TIMED as FRAME_TIMED

RELEASE_COUNT: Final = 2048
RELEASE_DELAY: Final = 10 * MILLISECOND
STRIDE_COST: Final = 4 * KIB  # added to a stride's length, so that the window also limits short strides

# The columns of an offer that the client has not answered.
TICKET: Final = 0  # the number by which the receiving client knows the message
MESSAGE: Final = 1  # the number by which the sender knows it
SIZE: Final = 2


class Stride:
    """A range of a message that has been pulled, at most one bounce buffer long.

    It gets its memory only when its first chunk arrives, because a stopped sender may never send one.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.missing = length
        self.memory: Memory | None = None
        self.start = 0


class Incoming:
    """A rendezvous message that the client has accepted."""

    def __init__(self, ticket: int, message: int, size: int, state: ReceiveState) -> None:
        self.ticket = ticket
        self.message = message
        self.size = size
        self.state = state
        self.target: Memory = NOTHING  # the client's shared buffer, if the payload is received in place
        self.start = 0
        self.asked = -1  # bytes pulled so far; -1 before the first PULL, which an empty message needs too
        self.strides: dict[int, Stride] = {}  # by offset
        # The payload reaches the client in a ring record. So many short messages can be under way with few
        # bounce buffers.
        self.short = False

    def in_place(self) -> bool:
        return self.state is IN_PLACE or self.state is WRITING

    def skips_bounce(self) -> bool:
        return self.short or self.in_place()


class Releases:
    """The receivers of a node that owe a RELEASE. Waiting a little lets one frame answer many messages."""

    def __init__(self, progress: Progress) -> None:
        self.due: int = NEVER
        self._progress = progress
        self._owing: Fifo[Receiver] = Fifo()

    def add(self, receiver: Receiver) -> None:
        self._owing.push(receiver)
        self.due = min(self.due, self._progress.now() + RELEASE_DELAY)
        self._progress.wake_by(self.due)

    def send_all(self) -> None:
        self.due = NEVER
        while self._owing.count:
            receiver: Receiver = self._owing.pop()
            receiver.release()


class Inbox:
    """What the receivers of one mailbox share."""

    def __init__(self, arena: Arena, releases: Releases) -> None:
        self.arena = arena
        self.releases = releases
        self.last_ticket = 1
        # One entry for each unanswered DRAIN, with the offset of its bounce buffer, or -1.
        self.draining: Fifo[tuple[Receiver, int]] = Fifo()


class Receiver:
    """The receiving half of a channel."""

    def __init__(self, inbox: Inbox, egress: Egress, remote: Remote) -> None:
        # The offers that the client has not answered. The sending client numbers its offers with rising even
        # numbers, and its daemon with rising odd ones. With a table for each, both the ticket and the message
        # number rise, so either can be searched.
        self.even = PendingTable()
        self.odd = PendingTable()
        self.transfers: dict[int, Incoming] = {}  # by message
        self.tickets: dict[int, Incoming] = {}
        self.accepted: Fifo[Incoming] = Fifo()  # transfers with more to pull, oldest first
        self.staged = 0  # strides that claim a bounce buffer, from their PULL until they are drained
        self.direct = 0  # the cost, in bytes, of the pulled strides that need no bounce buffer
        self.failed = False  # nothing more will arrive
        self.untaken_count = 0  # messages delivered with their payload, for which there is no receipt yet
        self.untaken_size = 0
        self.owed_count = 0
        self.owed_size = 0
        self.owed_credit = 0
        self._inbox = inbox
        self._arena: Arena = inbox.arena
        self._egress = egress
        self.remote = remote

    def unreceived(self) -> int:
        """Messages that have reached this node, and that no receive has taken."""
        return self.untaken_count + self.even.count + self.odd.count

    # Eager messages.

    def deliver(self, context: int, tag: int, memory: Memory, start: int, length: int) -> None:
        self.untaken_count += 1
        self.untaken_size += length
        writer = self._arena.writer()
        record = writer.start(SEND, self.remote.handle, 0)
        record.context = context
        record.tag = tag
        record.carry(memory, start, length)
        writer.put()

    def take_bundle(self, frame: Frame) -> bool:
        """Deliver each message of a bundle. Returns False on reaching an invalid entry."""
        memory = frame.memory
        at = frame.start
        end = at + frame.length
        for _ in range(frame.size):
            if end - at < BUNDLE_ENTRY:
                return False
            context = memory.get(at)
            tag = memory.get(at + 8)
            length = memory.get(at + 16)
            at += BUNDLE_ENTRY
            if context | tag | length < 0 or length > end - at:
                return False
            self.deliver(context, tag, memory, at, length)
            at += length
        return at == end

    def taken(self, count: int, size: int) -> None:
        """The client has received `count` messages of `size` bytes each."""
        if self.failed:  # `fail` has already cleared the counts
            return
        if not 0 < count <= self.untaken_count or size > MAX_INLINE or count * size > self.untaken_size:
            raise ProtocolError("a receipt for a message that was never delivered")
        if not self.owed_count:
            self._inbox.releases.add(self)
        self.untaken_count -= count
        self.untaken_size -= count * size
        self.owed_count += count
        self.owed_size += count * size
        self.owed_credit += count * cost(size)
        if self.owed_count >= RELEASE_COUNT or 4 * self.owed_credit > self._egress.grant.size:
            self.release()

    def release(self) -> None:
        if not self.owed_count:
            return
        frame = self._frame_with_pushable(RELEASE, 0)
        frame.count = self.owed_count
        frame.size = self.owed_size
        frame.credit = self.owed_credit
        if self._egress.grant.starved:  # the sender was short of credit, and the client does receive
            frame.credit += self._egress.grant.grow()
        self.owed_count = self.owed_size = self.owed_credit = 0
        self._egress.send(frame)

    def _frame_with_pushable(self, kind: int, message: int) -> Frame:
        """Make a PULL or a RELEASE, flagged with whether the client understands PUSH records."""
        frame = self._egress.frame(kind, self.remote.life, message)
        header = self._arena.memory
        frame.flags = PUSHABLE if header.size and header.acquire(TAKES_PUSHES) else 0
        return frame

    def take_push(self, frame: Frame) -> bool:
        """Deliver a payload that was sent without a PULL. Returns False if the frame is invalid.

        The PUSH may have crossed our PULL, which the sender then ignores, or our DONE.
        """
        if self.failed:
            return True
        table = self.odd if frame.message & 1 else self.even
        incoming: Incoming | None = self.transfers.get(frame.message)
        ticket = 0
        if table.seek(MESSAGE, frame.message) == frame.message:
            if table.word(SIZE) != frame.length:
                return False
            ticket = table.word(TICKET)
            table.remove()
        elif incoming is not None:
            if incoming.size != frame.length:
                return False
            ticket = incoming.ticket
            self._drop_strides(incoming)
            self._forget(incoming)
            self.advance()
        self.untaken_count += 1
        self.untaken_size += frame.length
        if not ticket:
            self.taken(1, frame.length)
            return True
        record = self._arena.writer().start(PUSH, self.remote.handle, ticket)
        record.carry(frame.memory, frame.start, frame.length)
        self._arena.completions.put()
        return True

    # Offers, and the client's answers. A client may answer an offer that has just been withdrawn.

    def take_offer(self, frame: Frame) -> bool:
        """Keep a row for an offer, and pass it to the client. Returns False if the frame is invalid."""
        table = self.odd if frame.message & 1 else self.even
        rising = table.seek(MESSAGE, frame.message) < 0 and frame.message not in self.transfers
        if frame.size > MAX_MESSAGE or not rising:
            return False
        self._inbox.last_ticket += 2
        table.add(self._inbox.last_ticket, frame.message, frame.size)
        record = self._arena.writer().start(OFFER, self.remote.handle, self._inbox.last_ticket)
        record.context = frame.context
        record.tag = frame.tag
        record.size = frame.size
        record.flags = TIMED if frame.flags & FRAME_TIMED else 0
        record.flags |= AGAIN if frame.flags & FRAME_AGAIN else 0
        if frame.flags & FRAME_BUFFERABLE:
            record.flags |= BUFFERABLE
            self._egress.grant.starved |= 0 < cost(frame.size) <= MAX_INLINE
        self._arena.completions.put()
        return True

    def _table_of(self, ticket: int) -> PendingTable | None:
        """Return the table that has this ticket, with its cursor on the ticket's row."""
        if self.even.seek(TICKET, ticket) == ticket:
            return self.even
        return self.odd if self.odd.seek(TICKET, ticket) == ticket else None

    def _unanswered(self, ticket: int) -> PendingTable | None:
        if ticket in self.tickets:
            raise ProtocolError(f"a second answer to offer {ticket}")
        table = self._table_of(ticket)
        if table is not None and self.failed:
            self._drop_row(table, FAILED)
            return None
        return table

    def accept(self, record: Record) -> None:
        table = self._unanswered(record.message)
        if table is None:
            return
        incoming = Incoming(record.message, table.word(MESSAGE), table.word(SIZE), STAGED)
        if record.flags & SHARED:
            region = self._arena.region_at(record.shared_offset, incoming.size)
            if region is None:
                raise ProtocolError(f"a buffer of {incoming.size} bytes lies outside its shared memory")
            incoming.state = IN_PLACE
            incoming.target = region
            incoming.start = record.shared_offset & OFFSET_MASK
        else:
            incoming.short = incoming.size <= FREE_PAYLOAD
        table.remove()
        self.transfers[incoming.message] = self.tickets[incoming.ticket] = incoming
        self.accepted.push(incoming)
        self.advance()

    def decline(self, record: Record) -> None:
        table = self._unanswered(record.message)
        if table is not None:
            self._egress.send(self._egress.frame(DONE, self.remote.life, table.word(MESSAGE)))
            table.remove()

    def redirect(self, record: Record) -> None:
        """Stop writing to a shared buffer that the client needs back in mid-transfer.

        The rest of the payload goes through bounce buffers.
        """
        incoming: Incoming | None = self.tickets.get(record.message)
        if incoming is None or not incoming.in_place():
            return
        self._egress.trunk.stop_landings()
        incoming.state = REDIRECTED if incoming.state is WRITING else STAGED
        incoming.target = NOTHING
        stride: Stride
        for stride in incoming.strides.values():
            self.direct -= stride.length + STRIDE_COST
            self.claim(False, stride.length)
            if stride.memory is not None:
                stride.memory = stride.memory.clone(stride.start, stride.length)
                stride.start = 0

    # Moving payloads.

    def advance(self) -> None:
        """Pull as much as there is room for."""
        stride_size = self._arena.receive_pool.buffer_size
        while self.accepted.count and not self.failed:
            incoming: Incoming = self.accepted.peek()
            if incoming.state is not OVER:
                before = incoming.asked
                while incoming.asked < incoming.size and self._has_room(incoming):
                    offset = max(incoming.asked, 0)
                    incoming.asked = min(incoming.size, offset + stride_size)
                    incoming.strides[offset] = Stride(incoming.asked - offset)
                    self.claim(incoming.skips_bounce(), incoming.asked - offset)
                if incoming.asked != before:
                    frame = self._frame_with_pushable(PULL, incoming.message)
                    frame.offset = incoming.asked
                    frame.size = stride_size
                    self._egress.send(frame)
                if incoming.asked < incoming.size:
                    return
            self.accepted.pop()

    def _has_room(self, incoming: Incoming) -> bool:
        """Whether another stride may be pulled.

        A channel may always have one, so that stopped senders cannot block it by claiming every buffer.
        """
        if incoming.skips_bounce():
            return self.direct < 2 * FLOW_WINDOW
        return self._arena.receive_pool.has_room(self.staged) or not self.staged

    def claim(self, skips_bounce: bool, length: int) -> None:
        if skips_bounce:
            self.direct += length + STRIDE_COST
        else:
            self.staged += 1
            self._arena.receive_pool.claims += 1

    def unclaim(self, bounce_offset: int) -> None:
        """End a stride's claim, and free its bounce buffer unless `bounce_offset` is -1."""
        self.staged -= 1
        self._arena.receive_pool.claims -= 1
        if bounce_offset >= 0:
            self._arena.receive_pool.free.append(bounce_offset)

    def may_spill(self) -> bool:
        """Whether a chunk could find no free bounce buffer, and so need the daemon's own memory."""
        return self.staged > 0 and not self._arena.receive_pool.free

    def land(self, chunk: Frame) -> bool:
        """Point a chunk at its destination. False if it has none."""
        incoming: Incoming | None = self.transfers.get(chunk.message)
        if incoming is None or self.failed:
            return False
        within = chunk.offset % self._arena.receive_pool.buffer_size
        stride: Stride | None = incoming.strides.get(chunk.offset - within)
        if stride is None or chunk.length > min(stride.missing, stride.length - within):
            return False
        memory = stride.memory
        if memory is None:
            memory = stride.memory = self._bind(incoming, stride, chunk.offset - within)
        chunk.carry(memory, stride.start + within, chunk.length)
        return True

    def _bind(self, incoming: Incoming, stride: Stride, offset: int) -> Memory:
        if incoming.in_place():
            incoming.state = WRITING
            stride.start = incoming.start + offset
            return incoming.target
        if self._arena.receive_pool.free and not incoming.short:
            stride.start = self._arena.receive_pool.free.pop()
            return self._arena.memory
        return allocate(stride.length)

    def landed(self, chunk: Frame) -> None:
        """Count a chunk that has arrived whole, and pass its stride to the client once that is complete.

        The trunk drops repeats, so counting bytes is enough.
        """
        incoming: Incoming = self.transfers[chunk.message]
        offset = chunk.offset - chunk.offset % self._arena.receive_pool.buffer_size
        stride: Stride = incoming.strides[offset]
        stride.missing -= chunk.length
        if stride.missing:
            return
        del incoming.strides[offset]
        if incoming.short:
            self._write_parts(incoming.ticket, offset, stride, chunk.memory)
        if incoming.skips_bounce():
            self.direct -= stride.length + STRIDE_COST
        else:
            self._hand_over(incoming.ticket, offset, stride, chunk.memory)
        if incoming.asked == incoming.size and not incoming.strides:
            self._finish(incoming, RECEIVED, 0)
            self._egress.send(self._egress.frame(DONE, self.remote.life, incoming.message))
        self.advance()

    def _hand_over(self, ticket: int, offset: int, stride: Stride, memory: Memory) -> None:
        """Ask the client to copy a stride out of its bounce buffer.

        A stride that found no buffer goes in PART records. An empty DRAIN follows those, so that the answer
        tells the daemon when the client has read them.
        """
        writer = self._arena.writer()
        bounced = memory is self._arena.memory
        if not bounced:
            self._write_parts(ticket, offset, stride, memory)
        self._inbox.draining.push((self, stride.start if bounced else -1))
        record = writer.start(DRAIN, 0, ticket)
        record.offset = offset
        record.size = stride.length if bounced else 0
        record.shared_offset = stride.start if bounced else self._arena.receive_pool.start
        writer.put()

    def _write_parts(self, ticket: int, offset: int, stride: Stride, memory: Memory) -> None:
        writer = self._arena.writer()
        start: int
        for start in range(0, stride.length, MAX_INLINE):
            record = writer.start(PART, 0, ticket)
            record.offset = offset + start
            record.carry(memory, start, min(stride.length - start, MAX_INLINE))
            writer.put()

    def drained(self, bounce_offset: int) -> None:
        self.unclaim(bounce_offset)
        self.advance()

    # Ending messages.

    def take_withdraw(self, frame: Frame) -> bool:
        flags = REFUSED | FAILED if frame.flags & LOST else REFUSED
        table = self.odd if frame.message & 1 else self.even
        if table.seek(MESSAGE, frame.message) == frame.message:
            self._drop_row(table, flags)
        elif frame.message in self.transfers:
            self._drop(self.transfers[frame.message], flags)
        return True

    def _drop_row(self, table: PendingTable, flags: int) -> None:
        """Remove the offer at the table's cursor, and tell the client.

        If the send was taken back and its OFFER still waits for room in the ring, that record is removed and
        the client hears nothing.
        """
        ticket = table.word(TICKET)
        table.remove()
        if not (flags & REFUSED and self._arena.completions.retract(ticket)):
            self._arena.writer().tell(WITHDRAW, ticket, flags)

    def _drop_strides(self, incoming: Incoming) -> None:
        stride: Stride
        for stride in incoming.strides.values():
            if stride.memory is not None:
                self._egress.trunk.stop_landings()
            if incoming.skips_bounce():
                self.direct -= stride.length + STRIDE_COST
            else:
                self.unclaim(stride.start if stride.memory is self._arena.memory else -1)

    def _drop(self, incoming: Incoming, flags: int) -> None:
        self._drop_strides(incoming)
        touched = incoming.state is WRITING or incoming.state is REDIRECTED
        self._finish(incoming, WITHDRAW, flags | (TOUCHED if touched else 0))
        self.advance()

    def _finish(self, incoming: Incoming, kind: int, flags: int) -> None:
        self._forget(incoming)
        self._arena.writer().tell(kind, incoming.ticket, flags)

    def _forget(self, incoming: Incoming) -> None:
        del self.transfers[incoming.message]
        del self.tickets[incoming.ticket]
        incoming.state = OVER
        incoming.target = NOTHING
        incoming.strides.clear()

    def fail(self) -> None:
        """Stop receiving, because the sender's node is lost or the local life is over."""
        self.failed = True
        self.untaken_count = self.untaken_size = 0
        self.owed_count = self.owed_size = self.owed_credit = 0
        if self.transfers:
            self._egress.trunk.stop_landings()

    def sweep(self, quota: int) -> int:
        """Drop up to `quota` messages that cannot come any more, oldest first. Returns how many."""
        if not self.failed:
            return 0
        dropped: list[Incoming] = list(islice(self.transfers.values(), quota))
        incoming: Incoming
        for incoming in dropped:
            self._drop(incoming, FAILED)
            if self.accepted.count:
                self.accepted.pop()
        rows = min(quota - len(dropped), self.even.count + self.odd.count)
        for _ in range(rows):
            even = self.even.seek(TICKET, 0)
            odd = self.odd.seek(TICKET, 0)
            self._drop_row(self.even if odd < 0 or 0 <= even < odd else self.odd, FAILED)
        return len(dropped) + rows

    def settled(self) -> bool:
        return not (self.unreceived() or self.transfers)
