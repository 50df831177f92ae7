# compile: cython
"""The way in: from envelopes to a client's records, and pulling the payloads that it accepts."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_INLINE, MAX_MESSAGE
from fabric_core.native.memory import Memory
from fabric_core.node.credits import cost
from fabric_core.node.places import region_of, return_piece, take_piece
from fabric_core.node.reserve import FLOW_WINDOW
from fabric_core.node.state import Channel, Flow, Mailbox
from fabric_core.ring.records import (
    BUFFERABLE,
    DRAIN,
    FAILED,
    OFFER,
    OFFSET_MASK,
    PART,
    RECEIVED,
    REFUSED,
    SEND,
    SHARED,
    WITHDRAW,
    Record,
)
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import BUFFERABLE as FRAME_BUFFERABLE
from fabric_core.wire.header import DONE, LOST, PULL


class Landing:
    """Where one stride of a message goes: a piece, the client's shared buffer, or else private memory."""

    def __init__(self, memory: Memory, start: int, length: int, piece: bool) -> None:
        self.memory = memory
        self.start = start
        self.length = length
        self.missing = length
        self.piece = piece
        self.diverted = False


class Incoming:
    """A message whose payload waits at its sender, or is on its way."""

    def __init__(self, channel: Channel, message: int, ticket: int, size: int) -> None:
        self.channel = channel
        self.message = message
        self.ticket = ticket  # how the client knows it
        self.size = size
        self.target: Memory | None = None  # the client's shared memory, if it is received in place
        self.start = 0
        self.asked = -1  # bytes pulled; an empty message is pulled too
        self.landings: dict[int, Landing] | None = None  # by offset, once accepted
        self.over = False

    def finish(self) -> None:
        self.over = True
        del self.channel.incoming[self.message]
        del self.channel.mailbox.incoming[self.ticket]


def deliver(channel: Channel, context: int, tag: int, memory: Memory, start: int, length: int) -> None:
    """Take a message that has come with its payload."""
    channel.untaken_count += 1
    channel.untaken_bytes += length
    writer = channel.mailbox.writer()
    record = writer.start(SEND, channel.remote.handle, 0)
    record.context = context
    record.tag = tag
    record.carry(memory, start, length)
    writer.put()


def offered(channel: Channel, frame: Frame) -> bool:
    """Take an OFFER. False if it makes no sense."""
    if frame.size > MAX_MESSAGE:
        return False
    mailbox = channel.mailbox
    ticket = mailbox.next_serial()
    mailbox.unaccepted.put(ticket, channel.remote.handle, frame.size, frame.message)
    channel.unaccepted += 1
    record = mailbox.writer().start(OFFER, channel.remote.handle, ticket)
    record.context = frame.context
    record.tag = frame.tag
    record.size = frame.size
    if frame.flags & FRAME_BUFFERABLE:
        record.flags = BUFFERABLE
        channel.presence.starved |= 0 < cost(frame.size) <= MAX_INLINE
    mailbox.completions.put()
    return True


def _unshelve(mailbox: Mailbox, ticket: int) -> None:
    shelf = mailbox.unaccepted
    if not shelf.take(ticket):
        return
    channel: Channel = mailbox.channels[shelf.handle]
    channel.unaccepted -= 1
    if shelf.detail in channel.incoming:  # its sender has used one number twice
        channel.remote.peer.strays += 1
        mailbox.writer().tell(WITHDRAW, ticket, REFUSED | FAILED)
    else:
        incoming = Incoming(channel, shelf.detail, ticket, shelf.size)
        channel.incoming[incoming.message] = mailbox.incoming[ticket] = incoming


def unshelve_receives(mailbox: Mailbox) -> None:
    """Every channel's, in one pass."""
    for ticket in mailbox.unaccepted.latest(mailbox.unaccepted.count, 0):
        _unshelve(mailbox, ticket)


def _unshelve_channel(channel: Channel) -> None:
    """For what goes by the sender's numbers, which the shelf cannot look up."""
    for ticket in channel.mailbox.unaccepted.latest(channel.unaccepted, channel.remote.handle):
        _unshelve(channel.mailbox, ticket)


def _unanswered(mailbox: Mailbox, ticket: int) -> Incoming | None:
    """None if it was withdrawn, which the client may not know yet."""
    _unshelve(mailbox, ticket)
    incoming: Incoming | None = mailbox.incoming.get(ticket)
    if incoming is not None and incoming.landings is not None:
        raise ProtocolError(f"a second answer to offer {ticket}")
    return incoming


def accept(mailbox: Mailbox, record: Record) -> None:
    incoming = _unanswered(mailbox, record.message)
    if incoming is None:
        return
    if record.flags & SHARED:
        incoming.target = region_of(mailbox, record.place, incoming.size)
        incoming.start = record.place & OFFSET_MASK
    incoming.landings = {}
    incoming.channel.inflow.transfers.push(incoming)
    _advance(incoming.channel.inflow)


def decline(mailbox: Mailbox, record: Record) -> None:
    incoming = _unanswered(mailbox, record.message)
    if incoming is not None:
        _conclude(incoming)


def _conclude(incoming: Incoming) -> None:
    channel = incoming.channel
    incoming.finish()
    channel.send(channel.frame(DONE, incoming.message))
    channel.tidy()


def _advance(flow: Flow) -> None:
    """Pull as much as there is room for."""
    channel = flow.channel
    while flow.transfers.count:
        incoming: Incoming = flow.transfers.peek()  # type: ignore[assignment]
        before = incoming.asked
        while not incoming.over and incoming.asked < incoming.size and _make_room(incoming):
            pass
        if incoming.asked != before:
            frame = channel.frame(PULL, incoming.message)
            frame.offset = incoming.asked
            frame.size = channel.mailbox.receive_reserve.piece
            channel.send(frame)
        if not incoming.over and incoming.asked < incoming.size:
            return
        flow.transfers.pop()


def _make_room(incoming: Incoming) -> bool:
    flow = incoming.channel.inflow
    mailbox = incoming.channel.mailbox
    offset = max(incoming.asked, 0)
    length = min(incoming.size - offset, mailbox.receive_reserve.piece)
    if incoming.target is not None:
        if flow.direct >= 2 * FLOW_WINDOW:
            return False
        flow.direct += length
        landing = Landing(incoming.target, incoming.start + offset, length, False)
    else:
        place = take_piece(mailbox.receive_reserve, flow)
        if place < 0:
            return False
        landing = Landing(mailbox.arena, place, length, True)
    assert incoming.landings is not None
    incoming.landings[offset] = landing
    incoming.asked = offset + length
    return True


def land(channel: Channel, chunk: Frame) -> bool:
    """Point a chunk at its destination. False if it has none."""
    incoming: Incoming | None = channel.incoming.get(chunk.message)
    if incoming is None or incoming.landings is None:
        return False
    within = chunk.offset % channel.mailbox.receive_reserve.piece
    landing: Landing | None = incoming.landings.get(chunk.offset - within)
    if landing is None or chunk.length > min(landing.missing, landing.length - within):
        return False
    chunk.carry(landing.memory, landing.start + within, chunk.length)
    return True


def landed(channel: Channel, chunk: Frame) -> None:
    """The trunk passes each chunk once, so counting bytes counts distinct ranges."""
    incoming: Incoming = channel.incoming[chunk.message]
    assert incoming.landings is not None
    offset = chunk.offset - chunk.offset % channel.mailbox.receive_reserve.piece
    landing: Landing = incoming.landings[offset]
    landing.missing -= chunk.length
    if landing.missing:
        return
    del incoming.landings[offset]
    _hand_over(incoming, landing, offset)
    if incoming.asked == incoming.size and not incoming.landings:
        channel.mailbox.writer().tell(RECEIVED, incoming.ticket, 0)
        _conclude(incoming)
    if not landing.piece:
        channel.inflow.direct -= landing.length
        _advance(channel.inflow)


def _hand_over(incoming: Incoming, landing: Landing, offset: int) -> None:
    mailbox = incoming.channel.mailbox
    if landing.piece:
        mailbox.draining.push((incoming.channel, landing.start))
        record = mailbox.writer().start(DRAIN, 0, incoming.ticket)
        record.offset = offset
        record.size = landing.length
        record.place = landing.start
        mailbox.completions.put()
    elif landing.diverted:
        start: int
        for start in range(0, landing.length, MAX_INLINE):
            record = mailbox.writer().start(PART, 0, incoming.ticket)
            record.offset = offset + start
            record.carry(landing.memory, start, min(landing.length - start, MAX_INLINE))
            mailbox.completions.put()


def drained(mailbox: Mailbox) -> None:
    if not mailbox.draining.count:
        raise ProtocolError("a receipt for payload that was never delivered")
    channel, place = mailbox.draining.pop()
    _give_back(channel, place)


def _give_back(channel: Channel, place: int) -> None:
    flow: Flow
    for flow in return_piece(channel.mailbox.receive_reserve, channel.inflow, place):
        _advance(flow)


def redirect(mailbox: Mailbox, record: Record) -> None:
    """The client needs its shared buffer back in mid-transfer. The rest comes like any other payload."""
    incoming: Incoming | None = mailbox.incoming.get(record.message)
    if incoming is not None and incoming.target is not None and incoming.landings is not None:
        incoming.channel.remote.peer.trunk.stop_landings()
        incoming.target = None
        landing: Landing
        for landing in incoming.landings.values():
            landing.memory = landing.memory.clone(landing.start, landing.length)
            landing.start = 0
            landing.diverted = True


def _drop(incoming: Incoming, flags: int) -> None:
    channel = incoming.channel
    incoming.finish()
    channel.mailbox.writer().tell(WITHDRAW, incoming.ticket, flags)
    if incoming.landings:
        channel.remote.peer.trunk.stop_landings()
        landing: Landing
        for landing in incoming.landings.values():
            if landing.piece:
                _give_back(channel, landing.start)
            else:
                channel.inflow.direct -= landing.length
    _advance(channel.inflow)


def withdrawn(channel: Channel, frame: Frame) -> None:
    _unshelve_channel(channel)
    incoming: Incoming | None = channel.incoming.get(frame.message)
    if incoming is not None:
        _drop(incoming, REFUSED | FAILED if frame.flags & LOST else REFUSED)
        channel.tidy()


def fail_receives(channel: Channel) -> None:
    """Nothing more will come in: the sender's node is lost, or the local receiver is gone."""
    _unshelve_channel(channel)
    channel.inflow.transfers.drain()
    channel.untaken_count = channel.untaken_bytes = 0
    channel.owed_count = channel.owed_bytes = channel.owed_credit = 0
    incoming: Incoming
    for incoming in list(channel.incoming.values()):
        _drop(incoming, FAILED)
