# compile: cython
"""The sending half of a channel: turns records into envelopes, and pulled payloads into chunks."""

from __future__ import annotations

from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import FREE_PAYLOAD, MAX_GRANT, MAX_INLINE, MAX_MESSAGE
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate
from fabric_core.node.arena import Arena
from fabric_core.node.credits import Budget, cost
from fabric_core.node.eager import send_eagerly
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.flush import Batch, Flushes
from fabric_core.node.pending import PendingTable
from fabric_core.node.states import (
    BUFFERED,
    BUFFERING,
    DELIVERED,
    FINISHED,
    PRIVATE,
    SHARED,
    SUPPLIED,
    UNDELIVERED,
    WITHDRAWN,
    SendState,
)
from fabric_core.ring.records import (
    AGAIN,
    BUFFERABLE,
    FAILED,
    FILL,
    OFFSET_MASK,
    REFUSED,
    SENT,
    TIMED,
    UNMATCHED,
)
from fabric_core.ring.ring import Record
from fabric_core.wire.frames import Frame, Owner
from fabric_core.wire.header import AGAIN as FRAME_AGAIN
from fabric_core.wire.header import BUFFERABLE as FRAME_BUFFERABLE
from fabric_core.wire.header import CHUNK, LOST, NOTHING, OFFER, PUSH, PUSHABLE
from fabric_core.wire.header import TIMED as FRAME_TIMED

# The columns of a pending send.
MESSAGE: Final = 0
SIZE: Final = 1
SHARED_OFFSET: Final = 2  # of the send's buffer, or -1 if that is not in shared memory


class Outgoing(Owner):
    """A rendezvous send that is matched or buffered. It lends its payload to chunks."""

    def __init__(self, sender: Sender, message: int, size: int, batch: Batch, state: SendState) -> None:
        Owner.__init__(self)
        self.sender = sender
        self.message = message
        self.size = size
        self.batch = batch
        self.state = state
        self.source: Memory = NOTHING
        self.start = 0
        self.supplied = 0  # bytes that the client has copied in
        self.stride = 0  # the receiver's stride size; 0 until the send is matched
        self.wanted = -1  # bytes pulled; -1 before the first PULL, since an empty message also has a chunk
        self.served = -1  # bytes that are queued as chunks, or asked of the client with FILL

    def returned(self) -> bool:
        return self.state is BUFFERED or self.state is SUPPLIED

    def freed(self) -> None:
        if self.state is DELIVERED or self.state is UNDELIVERED:
            self.sender.give_buffer_back(self)


class Segment(Owner):
    """A bounce buffer that holds part of an outgoing message."""

    def __init__(self, sender: Sender, message: int, offset: int, length: int, bounce_offset: int) -> None:
        Owner.__init__(self)
        self.sender = sender
        self.message = message
        self.offset = offset
        self.length = length
        self.bounce_offset = bounce_offset
        sender.bounce_buffers += 1
        sender.outbox.arena.send_pool.claims += 1

    def freed(self) -> None:
        self.sender.return_bounce_buffer(self.bounce_offset)


class Outbox:
    """What the senders of one mailbox share."""

    def __init__(self, arena: Arena, eager_limit: int) -> None:
        self.arena = arena
        self.budget = Budget(arena, eager_limit)
        self.flushes = Flushes(arena)
        self.unfinished = 0  # the number of rendezvous sends that are not over
        self.last_offer = 0  # the client numbers its offers with rising even numbers
        self.last_own = 1  # the daemon numbers the offers that it makes itself with rising odd numbers
        self.filling: Fifo[Segment] = Fifo()  # bounce buffers that the client was asked to fill
        self.starved: dict[Sender, None] = {}  # senders that hold no bounce buffer and wait for one


class Sender:
    """The sending half of a channel."""

    def __init__(self, outbox: Outbox, egress: Egress, remote: Remote) -> None:
        self.outbox = outbox
        self.pending = PendingTable()
        self.transfers: dict[int, Outgoing] = {}  # by message
        self.lingering: dict[int, Outgoing] = {}  # sends that are over, but whose buffers a link may read
        self.pulled: Fifo[Outgoing] = Fifo()  # transfers with pulled bytes to serve, oldest first
        self.bounce_buffers = 0
        self.handed = 0  # sends that the client has counted as returned
        self.unreleased_count = 0  # sent with their payload, and not known to be received
        self.unreleased_size = 0
        self.pushable = False  # the receiver understands PUSH, as each PULL and RELEASE says
        self._egress = egress
        self.remote = remote

    # From the client.

    def send(self, record: Record) -> None:
        """Send a message whose send has already returned.

        Without credit, only an OFFER goes, and the daemon keeps a copy of the payload.
        """
        size = record.length
        self.handed += 1
        batch = self.outbox.flushes.current
        if cost(size) <= self.remote.credit:
            self._spend_credit(size)
            send_eagerly(self._egress, self.remote.life, batch, record)
            return
        self.outbox.last_own += 2
        outgoing = Outgoing(self, self.outbox.last_own, size, batch, BUFFERED)
        outgoing.source = record.memory.clone(record.start, size)
        self.transfers[outgoing.message] = outgoing
        self._announce(record, outgoing.message, size, FRAME_BUFFERABLE)

    def _spend_credit(self, size: int) -> None:
        self.remote.credit -= cost(size)
        self.unreleased_count += 1
        self.unreleased_size += size

    def offer(self, record: Record, shared_offset: int) -> None:
        """Announce a send whose payload stays with the client for now."""
        self.pending.add(record.message, record.size, shared_offset)
        flags = FRAME_BUFFERABLE if record.flags & BUFFERABLE else 0
        flags |= FRAME_TIMED if record.flags & TIMED else 0
        flags |= FRAME_AGAIN if record.flags & AGAIN else 0
        self._announce(record, record.message, record.size, flags)

    def _announce(self, record: Record, message: int, size: int, flags: int) -> None:
        self.outbox.unfinished += 1
        self.outbox.flushes.current.loans += 1
        frame = self._egress.frame(OFFER, self.remote.life, message)
        frame.flags = flags
        frame.context = record.context
        frame.tag = record.tag
        frame.size = size
        self._egress.send(frame)

    def take_part(self, record: Record) -> bool:
        """Buffer part of an offered message, for which the client has since found room in its budget.

        Returns False if the send is already over.
        """
        if record.offset + record.length == record.size:
            self.handed += 1
        outgoing = self._find(record.message)
        if outgoing is None:
            return False
        first = not record.offset and not outgoing.supplied and record.size == outgoing.size
        if first and outgoing.state is PRIVATE:
            self.outbox.budget.charge(outgoing.size)
            outgoing.source = allocate(outgoing.size)
            outgoing.state = BUFFERING
        in_order = record.offset == outgoing.supplied and record.length <= outgoing.size - record.offset
        if outgoing.state is not BUFFERING or not in_order:
            raise ProtocolError(f"a corrupt part of message {record.message}")
        outgoing.source.copy(record.offset, record.memory, record.start, record.length)
        outgoing.supplied += record.length
        if outgoing.supplied == outgoing.size:
            outgoing.state = BUFFERED
            if self._awaits_push(outgoing) and cost(outgoing.size) <= self.remote.credit:
                self._push(outgoing)
        return True

    def filled(self, segment: Segment, refused: bool) -> None:
        outgoing: Outgoing | None = self.transfers.get(segment.message)
        if outgoing is not None and outgoing.state is PRIVATE and not refused:
            outgoing.supplied += segment.length
            if outgoing.supplied == outgoing.size:
                outgoing.state = SUPPLIED
                self.handed += 1
            self._send_segment(outgoing, segment)
            return
        if outgoing is not None and outgoing.state is BUFFERED:  # the FILL crossed the client's PARTs
            self._serve(outgoing, segment.offset, segment.length)
        elif outgoing is not None:
            raise ProtocolError(f"the payload of message {outgoing.message} was refused")
        segment.freed()

    def _send_segment(self, outgoing: Outgoing, segment: Segment) -> None:
        """Queue a filled bounce buffer as a chunk.

        A short message is copied out, so that the buffer is free without waiting for an ack.
        """
        memory = self.outbox.arena.memory
        if outgoing.size > FREE_PAYLOAD:
            self._chunk(segment.message, segment.offset, segment).carry(
                memory, segment.bounce_offset, segment.length
            )
            return
        copy = memory.clone(segment.bounce_offset, segment.length)
        self._chunk(segment.message, segment.offset, outgoing).carry(copy, 0, segment.length)
        segment.freed()

    def withdraw(self, record: Record) -> None:
        """Take a send back at the client's request, unless it is too late.

        If all of a shared buffer is already in chunks, the chunks get copies and the send succeeds.
        """
        outgoing = self._find(record.message)
        if outgoing is None or outgoing.returned() or (record.flags & UNMATCHED and outgoing.stride):
            return
        if outgoing.state is SHARED and outgoing.served == outgoing.size:
            self._egress.trunk.copy_payloads(outgoing)
            outgoing.state = SUPPLIED
            outgoing.source = NOTHING
            self.outbox.arena.writer().tell(SENT, outgoing.message, 0)
        else:
            self._finish(outgoing, REFUSED)

    # Frames from the receiver. Each method returns False if the frame is invalid.

    def take_pull(self, frame: Frame) -> bool:
        outgoing = self._find(frame.message)
        if outgoing is None:
            return True  # withdrawn in the meantime
        if not frame.size or not outgoing.wanted < frame.offset <= outgoing.size:
            return False
        if outgoing.served == outgoing.wanted:
            self.pulled.push(outgoing)
        outgoing.stride = min(frame.size, MAX_MESSAGE)
        outgoing.wanted = frame.offset
        self.advance()
        if frame.flags & PUSHABLE and not self.pushable:
            self._push_buffered()
        return True

    def take_done(self, frame: Frame) -> bool:
        outgoing = self._find(frame.message)
        if outgoing is not None:
            self._finish(outgoing, 0)
        return True

    def take_release(self, frame: Frame) -> bool:
        if frame.count > self.unreleased_count or frame.size > self.unreleased_size:
            return False
        self.remote.credit = min(self.remote.credit + min(frame.credit, MAX_GRANT), MAX_GRANT)
        self._release(frame.count, frame.size)
        if frame.flags & PUSHABLE:
            self._push_buffered()
        return True

    def _release(self, count: int, size: int) -> None:
        self.unreleased_count -= count
        self.unreleased_size -= size
        self.outbox.budget.refund(count, size)

    # Pushing. A payload that could not travel with its envelope, for lack of budget or credit, is sent as
    # soon as it has both. Otherwise each receive of a long backlog would wait a round trip for its payload.

    def _awaits_push(self, outgoing: Outgoing) -> bool:
        whole = outgoing.state is BUFFERED and outgoing.size <= MAX_INLINE
        return self.pushable and whole and not outgoing.stride

    def _push_buffered(self) -> None:
        """Push the buffered payloads, oldest first, as far as the credit goes."""
        self.pushable = True
        credit = self.remote.credit
        due: list[Outgoing] = []
        outgoing: Outgoing
        for outgoing in self.transfers.values():
            if self._awaits_push(outgoing):
                credit -= cost(outgoing.size)
                if credit < 0:
                    break
                due.append(outgoing)
        for outgoing in due:
            self._push(outgoing)

    def _push(self, outgoing: Outgoing) -> None:
        """Send a payload and end its transfer.

        Like an eager message, it stays in the budget until RELEASE.
        """
        self._spend_credit(outgoing.size)
        frame = self._egress.frame(PUSH, self.remote.life, outgoing.message)
        frame.carry(outgoing.source, outgoing.start, outgoing.size)
        outgoing.batch.lend(frame)
        self._egress.send(frame)
        del self.transfers[outgoing.message]
        self._report(outgoing, 0)

    # Moving payloads.

    def advance(self) -> None:
        """Send what has been pulled, for as long as there are bounce buffers for it."""
        while self.pulled.count:
            outgoing: Outgoing = self.pulled.peek()
            if outgoing.served == outgoing.wanted:
                self.pulled.pop()
                continue
            offset = max(outgoing.served, 0)
            length = min(outgoing.wanted - offset, outgoing.stride - offset % outgoing.stride)
            if outgoing.state is SHARED or outgoing.state is BUFFERED:
                self._serve(outgoing, offset, length)
            elif self.outbox.arena.send_pool.has_room(self.bounce_buffers):
                length = min(length, self.outbox.arena.send_pool.buffer_size)
                self._ask_to_fill(outgoing, offset, length)
            else:
                if not self.bounce_buffers:
                    self.outbox.starved[self] = None
                return
            outgoing.served = offset + length

    def _ask_to_fill(self, outgoing: Outgoing, offset: int, length: int) -> None:
        arena = self.outbox.arena
        segment = Segment(self, outgoing.message, offset, length, arena.send_pool.free.pop())
        self.outbox.filling.push(segment)
        record = arena.writer().start(FILL, 0, outgoing.message)
        record.offset = offset
        record.size = length
        record.shared_offset = segment.bounce_offset
        arena.completions.put()

    def _serve(self, outgoing: Outgoing, offset: int, length: int) -> None:
        chunk = self._chunk(outgoing.message, offset, outgoing)
        chunk.carry(outgoing.source, outgoing.start + offset, length)

    def _chunk(self, message: int, offset: int, owner: Owner) -> Frame:
        chunk = self._egress.frame(CHUNK, self.remote.life, message)
        chunk.offset = offset
        owner.lend(chunk)
        self._egress.trunk.send(self._egress.bulk, chunk)
        return chunk

    def return_bounce_buffer(self, bounce_offset: int) -> None:
        """Free a bounce buffer. Senders that hold none get the first chance to take it."""
        outbox = self.outbox
        self.bounce_buffers -= 1
        outbox.arena.send_pool.claims -= 1
        outbox.arena.send_pool.free.append(bounce_offset)
        if outbox.starved:
            starved = outbox.starved
            outbox.starved = {}
            sender: Sender
            for sender in starved:
                sender.advance()
        self.advance()

    # Ending sends.

    def _find(self, message: int) -> Outgoing | None:
        """Return a send's transfer, and make one from its pending row if needed.

        Returns None if the send is over, or has to end now because its buffer or one of its ends is gone.
        """
        outgoing: Outgoing | None = self.transfers.get(message)
        if outgoing is not None or self.pending.seek(MESSAGE, message) != message:
            return outgoing
        batch = self.outbox.flushes.batch_of(message)
        outgoing = Outgoing(self, message, self.pending.word(SIZE), batch, PRIVATE)
        shared_offset = self.pending.word(SHARED_OFFSET)
        self.pending.remove()
        self.transfers[message] = outgoing
        region = self.outbox.arena.region_at(shared_offset, outgoing.size) if shared_offset >= 0 else NOTHING
        if region is None or self._cannot_go_on():
            self._finish(outgoing, FAILED if self.remote.ended else REFUSED)
            return None
        if shared_offset >= 0:
            outgoing.state = SHARED
            outgoing.source = region
            outgoing.start = shared_offset & OFFSET_MASK
        return outgoing

    def _finish(self, outgoing: Outgoing, outcome: int) -> None:
        """End a transfer. `outcome` is 0 if it was received, REFUSED if it is taken back, or FAILED."""
        del self.transfers[outgoing.message]
        if outcome == REFUSED:
            self._egress.withdraw(self.remote.life, outgoing.message, 0 if self._attached() else LOST)
        if outgoing.state is BUFFERING or outgoing.state is BUFFERED:
            self.outbox.budget.refund(1, outgoing.size)
        outgoing.source = NOTHING
        outgoing.wanted = outgoing.served
        if outgoing.state is SHARED and outgoing.loans and outcome != REFUSED:
            outgoing.state = UNDELIVERED if outcome else DELIVERED
            self.lingering[outgoing.message] = outgoing
        else:
            self._report(outgoing, outcome)

    def give_buffer_back(self, outgoing: Outgoing) -> None:
        del self.lingering[outgoing.message]
        self._report(outgoing, FAILED if outgoing.state is UNDELIVERED else 0)

    def _report(self, outgoing: Outgoing, outcome: int) -> None:
        if not outgoing.returned():
            self.outbox.arena.writer().tell(SENT, outgoing.message, outcome)
        outgoing.state = WITHDRAWN if outcome == REFUSED else FINISHED
        self.outbox.unfinished -= 1
        outgoing.batch.take_back()

    def any_returned(self) -> bool:
        """Whether a send has returned whose message is not known to be received."""
        outgoing: Outgoing
        for outgoing in self.transfers.values():
            if outgoing.returned():
                return True
        return self.unreleased_count > 0

    def abandon(self) -> None:
        """End the transfers, because one end is gone.

        If that end is the local client, the sends that had returned are still delivered.
        """
        ended = self.remote.ended
        if ended:
            self._release(self.unreleased_count, self.unreleased_size)
        outgoing: Outgoing
        for outgoing in list(self.transfers.values()):
            if ended or not outgoing.returned():
                self._finish(outgoing, FAILED if ended else REFUSED)

    def sweep(self, quota: int) -> int:
        """End up to `quota` pending sends that cannot go on, and return how many.

        While the remote life goes on, each send queues a WITHDRAW, so frames in the lane count against the
        quota.
        """
        if not self._cannot_go_on():
            return 0
        count = min(
            self.pending.count, quota if self.remote.ended else quota - self._egress.lane.frames.count
        )
        for _ in range(count):
            self._find(self.pending.seek(MESSAGE, 0))
        return max(count, 0)

    def unswept(self) -> bool:
        return self.pending.count > 0 and self._cannot_go_on()

    def settled(self) -> bool:
        return not (self.unreleased_count or self.pending.count or self.transfers)

    def _attached(self) -> bool:
        return self.outbox.arena.memory.size != 0

    def _cannot_go_on(self) -> bool:
        return self.remote.ended or not self._attached()
