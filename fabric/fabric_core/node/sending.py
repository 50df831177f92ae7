# compile: cython
"""The way out: from a client's records to envelopes, and to chunks once the receiver pulls them."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_MESSAGE, MAX_REQUESTS
from fabric_core.native.memory import Memory, allocate
from fabric_core.node.bundles import bundle
from fabric_core.node.credits import charge, cost, refund
from fabric_core.node.flushing import Batch, current_batch
from fabric_core.node.places import region_of, return_piece, take_piece
from fabric_core.node.state import Channel, Flow, Mailbox
from fabric_core.ring.records import (
    BUFFERABLE,
    FAILED,
    FILL,
    OFFSET_MASK,
    REFUSED,
    SENT,
    SHARED,
    UNMATCHED,
    Record,
)
from fabric_core.wire.frames import Frame, Owner
from fabric_core.wire.header import BUFFERABLE as FRAME_BUFFERABLE
from fabric_core.wire.header import CHUNK, LOST, MESSAGE, OFFER, WITHDRAW


class Outgoing(Owner):
    """A message whose envelope has gone ahead of its payload.

    The payload is in the client's shared memory, in the daemon's own (once buffered), or in the
    client's private memory, from where it comes piece by piece.
    """

    def __init__(self, channel: Channel, message: int, size: int, batch: Batch) -> None:
        super().__init__()
        self.channel = channel
        self.message = message
        self.size = size
        self.batch = batch
        self.source: Memory | None = None
        self.start = 0
        self.shared = False
        self.buffer: Memory | None = None  # while the client's parts arrive
        self.buffered = False  # counts against the sender's budget
        self.returned = False  # the client has finished with it
        self.stride = 0  # 0 until it is matched
        self.wanted = 0  # bytes pulled
        self.served = -1  # bytes queued as chunks or asked of the client; an empty message has one chunk too
        self.supplied = 0  # bytes that the client has copied in
        self.in_flow = False
        self.over = False
        self.outcome = 0

    def freed(self) -> None:
        if not self.over:
            return
        mailbox = self.channel.mailbox
        if self.buffered:
            refund(mailbox, 1, self.size)
        self.let_return(self.outcome)
        self.source = None
        self.batch.take_back()

    def let_return(self, flags: int) -> None:
        if not self.returned:
            self.returned = True
            self.channel.mailbox.writer().tell(SENT, self.message, flags)

    def finish(self, outcome: int) -> None:
        """Nothing more will be sent. The buffer is free once the chunks under way have let go."""
        self.over = True
        self.outcome = outcome
        del self.channel.outgoing[self.message]
        del self.channel.mailbox.outgoing[self.message]
        if not self.loans:
            self.freed()


class Segment(Owner):
    """A piece of the arena, holding part of an outgoing message."""

    def __init__(self, outgoing: Outgoing, offset: int, length: int, place: int) -> None:
        super().__init__()
        self.outgoing = outgoing
        self.offset = offset
        self.length = length
        self.place = place

    def freed(self) -> None:
        channel = self.outgoing.channel
        flow: Flow
        for flow in return_piece(channel.mailbox.send_reserve, channel.outflow, self.place):
            _advance(flow)


def _channel_to(mailbox: Mailbox, handle: int) -> Channel | None:
    """None if that life has ended, which the client may not know yet."""
    if not mailbox.open:
        raise ProtocolError("a send after its close")
    channel: Channel | None = mailbox.recent
    if channel is None or channel.remote.handle != handle:
        channel = mailbox.recent = mailbox.channels.get(handle)
    return None if channel is None or channel.remote.ended else channel


def _announce(channel: Channel, record: Record, message: int, size: int, flags: int) -> None:
    frame = channel.frame(OFFER, message)
    frame.flags = flags
    frame.context = record.context
    frame.tag = record.tag
    frame.size = size
    channel.send(frame)


def _begin(channel: Channel, message: int, size: int) -> Outgoing:
    batch = current_batch(channel.mailbox)
    batch.loans += 1
    outgoing = Outgoing(channel, message, size, batch)
    channel.outgoing[message] = channel.mailbox.outgoing[message] = outgoing
    return outgoing


def _unshelve(mailbox: Mailbox, message: int) -> Outgoing | None:
    """The message in full, whether or not it lay on the shelf. None if it is over."""
    shelf = mailbox.unpulled
    if not shelf.take(message):
        return mailbox.outgoing.get(message)
    channel: Channel = mailbox.channels[shelf.handle]
    channel.unpulled -= 1
    outgoing = _begin(channel, message, shelf.size)
    if shelf.detail >= 0:
        outgoing.shared = True
        outgoing.source = region_of(mailbox, shelf.detail, shelf.size)
        outgoing.start = shelf.detail & OFFSET_MASK
    return outgoing


def unshelve_sends(mailbox: Mailbox) -> None:
    """Before what a row could not outlive: the end of its batch, of its region, or of its client."""
    for message in mailbox.unpulled.latest(mailbox.unpulled.count, 0):
        _unshelve(mailbox, message)


def send(mailbox: Mailbox, record: Record) -> None:
    """A send that has already returned, with its payload."""
    size = record.length
    charge(mailbox, size)
    channel = _channel_to(mailbox, record.handle)
    if channel is None:
        refund(mailbox, 1, size)
        return
    channel.handed += 1
    if cost(size) > channel.remote.credit:
        outgoing = _begin(channel, mailbox.next_serial(), size)
        outgoing.source = record.memory.clone(record.start, size)
        outgoing.buffered = outgoing.returned = True
        _announce(channel, record, outgoing.message, size, FRAME_BUFFERABLE)
        return
    channel.remote.credit -= cost(size)
    channel.unreleased_count += 1
    channel.unreleased_bytes += size
    batch = current_batch(mailbox)
    if bundle(channel, batch, record):
        return
    frame = channel.frame(MESSAGE, 0)
    frame.context = record.context
    frame.tag = record.tag
    frame.carry(record.memory.clone(record.start, size), 0, size)
    batch.lend(frame)
    channel.send(frame)


def offer(mailbox: Mailbox, record: Record) -> None:
    """A send whose payload stays with the client for now."""
    if record.message <= mailbox.last_offer or record.message & 1 or record.size > MAX_MESSAGE:
        raise ProtocolError(f"a corrupt offer: message {record.message}, of {record.size} bytes")
    if len(mailbox.outgoing) + mailbox.unpulled.count >= 3 * MAX_REQUESTS:
        raise ProtocolError(f"more than {MAX_REQUESTS} pending sends")
    mailbox.last_offer = record.message
    place = record.place if record.flags & SHARED else -1
    if place >= 0:
        region_of(mailbox, place, record.size)  # a wrong one must fail its client, now, and not a link later
    channel = _channel_to(mailbox, record.handle)
    if channel is None:
        mailbox.writer().tell(SENT, record.message, FAILED)
        return
    flags = FRAME_BUFFERABLE if record.flags & BUFFERABLE else 0
    mailbox.unpulled.put(record.message, record.handle, record.size, place)
    channel.unpulled += 1
    _announce(channel, record, record.message, record.size, flags)


def part(mailbox: Mailbox, record: Record) -> None:
    """The client has found room in its budget for a message that it offered, and hands it over."""
    if not record.offset:
        charge(mailbox, record.size)
    last = record.offset + record.length == record.size
    channel: Channel | None = mailbox.channels.get(record.handle)
    if channel is not None and last:
        channel.handed += 1
    outgoing = _unshelve(mailbox, record.message)
    if outgoing is None:
        if not record.offset:
            refund(mailbox, 1, record.size)
        return
    if (
        not record.offset
        and outgoing.source is None
        and not outgoing.buffered
        and record.size == outgoing.size
    ):
        outgoing.buffered = True
        outgoing.buffer = allocate(record.size)
    buffer = outgoing.buffer
    if buffer is None or record.offset != outgoing.supplied or record.length > buffer.size - record.offset:
        raise ProtocolError(f"a corrupt part of message {record.message}")
    buffer.copy(record.offset, record.memory, record.start, record.length)
    outgoing.supplied += record.length
    if outgoing.supplied == outgoing.size:
        outgoing.source = buffer
        outgoing.start = 0
        outgoing.buffer = None
        outgoing.returned = True


def pulled(channel: Channel, frame: Frame) -> bool:
    """Take a PULL. False if it makes no sense."""
    outgoing = _unshelve(channel.mailbox, frame.message)
    if outgoing is None or outgoing.channel is not channel:
        return True  # withdrawn in the meantime
    if not frame.size or not outgoing.wanted <= frame.offset <= outgoing.size:
        return False
    outgoing.stride = min(frame.size, MAX_MESSAGE)
    outgoing.wanted = frame.offset
    if not outgoing.in_flow:
        outgoing.in_flow = True
        channel.outflow.transfers.push(outgoing)
    _advance(channel.outflow)
    return True


def _advance(flow: Flow) -> None:
    """Serve what has been pulled, as far as the pieces go."""
    mailbox = flow.channel.mailbox
    while flow.transfers.count:
        outgoing: Outgoing = flow.transfers.peek()  # type: ignore[assignment]
        if outgoing.over or outgoing.served == outgoing.wanted:
            outgoing.in_flow = False
            flow.transfers.pop()
            continue
        offset = max(outgoing.served, 0)
        length = min(outgoing.wanted - offset, outgoing.stride - offset % outgoing.stride)
        if outgoing.source is not None:
            _queue_chunk(outgoing, outgoing, outgoing.source, outgoing.start + offset, offset, length)
        else:
            place = take_piece(mailbox.send_reserve, flow)
            if place < 0:
                return
            length = min(length, mailbox.send_reserve.piece)
            mailbox.filling.push(Segment(outgoing, offset, length, place))
            record = mailbox.writer().start(FILL, 0, outgoing.message)
            record.offset = offset
            record.size = length
            record.place = place
            mailbox.completions.put()
        outgoing.served = offset + length


def _queue_chunk(
    outgoing: Outgoing, owner: Owner, memory: Memory, start: int, offset: int, length: int
) -> None:
    channel = outgoing.channel
    chunk = channel.frame(CHUNK, outgoing.message)
    chunk.offset = offset
    chunk.carry(memory, start, length)
    owner.lend(chunk)
    channel.remote.peer.trunk.send(channel.presence.bulk, chunk)


def filled(mailbox: Mailbox, record: Record) -> None:
    if not mailbox.filling.count:
        raise ProtocolError("an answer to a request for payload that was never made")
    segment: Segment = mailbox.filling.pop()
    outgoing = segment.outgoing
    if outgoing.over or outgoing.buffered or record.flags & REFUSED:
        _leave_unfilled(segment)
        return
    outgoing.supplied += segment.length
    if outgoing.supplied == outgoing.size:
        outgoing.returned = True
        outgoing.channel.handed += 1
    _queue_chunk(outgoing, segment, mailbox.arena, segment.place, segment.offset, segment.length)


def _leave_unfilled(segment: Segment) -> None:
    """The message is over, or else the pull crossed the client's parts and the daemon has the payload."""
    outgoing = segment.outgoing
    if not outgoing.over:
        if outgoing.source is None:
            raise ProtocolError(f"the payload of message {outgoing.message} was refused")
        _queue_chunk(outgoing, outgoing, outgoing.source, segment.offset, segment.offset, segment.length)
    segment.freed()


def done(channel: Channel, frame: Frame) -> None:
    outgoing = _unshelve(channel.mailbox, frame.message)
    if outgoing is not None and outgoing.channel is channel:
        outgoing.finish(0)
        channel.tidy()


def withdraw(mailbox: Mailbox, record: Record) -> None:
    """The client gives a send up. For shared memory only the daemon knows whether that is too late."""
    outgoing = _unshelve(mailbox, record.message)
    if outgoing is None or outgoing.returned or (record.flags & UNMATCHED and outgoing.stride):
        return
    if outgoing.shared and outgoing.served == outgoing.size:
        outgoing.channel.remote.peer.trunk.copy_payloads(outgoing)
        outgoing.let_return(0)
    else:
        outgoing.let_return(REFUSED)
        _abort(outgoing, 0)


def _abort(outgoing: Outgoing, flags: int) -> None:
    frame = outgoing.channel.frame(WITHDRAW, outgoing.message)
    frame.flags = flags
    outgoing.channel.send(frame)
    outgoing.finish(REFUSED)
    outgoing.channel.tidy()


def orphan_sends(mailbox: Mailbox) -> None:
    """The client is gone. What it had handed over whole still arrives; the rest is taken back."""
    unshelve_sends(mailbox)
    outgoing: Outgoing
    for outgoing in list(mailbox.outgoing.values()):
        if not outgoing.returned:
            _abort(outgoing, LOST)
    while mailbox.filling.count:
        _leave_unfilled(mailbox.filling.pop())


def any_returned(channel: Channel) -> bool:
    """Whether a send has returned whose message is not known to be received."""
    outgoing: Outgoing
    for outgoing in channel.outgoing.values():
        if outgoing.returned:
            return True
    return channel.unreleased_count > 0


def fail_sends(channel: Channel) -> None:
    """The receiver is gone."""
    refund(channel.mailbox, channel.unreleased_count, channel.unreleased_bytes)
    channel.unreleased_count = channel.unreleased_bytes = 0
    for message in channel.mailbox.unpulled.latest(channel.unpulled, channel.remote.handle):
        _unshelve(channel.mailbox, message)
    outgoing: Outgoing
    for outgoing in list(channel.outgoing.values()):
        outgoing.finish(FAILED)
