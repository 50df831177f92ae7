"""Migrates a snapshot of version 1.

That has a table for each kind of object, whose rows are arrays and refer to each other by index.
"""

import struct
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Final

import msgspec

from fabric_core.node.states import MailboxState, ReceiveState, SendState
from fabric_core.ring.layout import PIECES
from fabric_core.ring.records import OFFSET_BITS
from fabric_core.snapshot import schema
from fabric_core.snapshot.capture import header_of
from fabric_core.wire.frames import Frame

ROW: Final = struct.Struct("<3q")

# The columns of each table. Those before a bar are in an array of their own, which comes first.
NODE: Final = "name serial _ _ _ | incarnation generation _ peers mailboxes remotes lanes presences channels \
    batches outgoings segments incomings"
COLUMNS: Final = {
    "peers": "name epoch incarnation generation failure strays \
        | trunk lane presences farewells curious lookups",
    "mailboxes": "life uid pid name open attached arena_size eager_limit last_offer serial _ _ \
        buffered_count buffered_size refunded_count refunded_size \
        | _ regions rings send_pool _ filling draining batches _",
    "remotes": "life uid name handle credit ended | peer listed",
    "channels": "handed unreleased_count unreleased_size untaken_count untaken_size owed_count owed_size \
        owed_credit _ | mailbox remote presence _ _ _",
    "outgoings": "message size loans shared buffered returned stride wanted served supplied _ over outcome \
        | channel batch source parts",
    "incomings": "message ticket size asked over | channel target landings",
}
FRAME: Final = "kind flags length seq source target message size context tag offset count credit"


def _named(columns: str, row: list[Any]) -> Any:
    return SimpleNamespace(**dict(zip(columns.replace("|", "").split(), row[0] + row[1:], strict=True)))


def _payload(payload: Any) -> schema.Payload:
    return schema.Mapped(*payload) if isinstance(payload, list) else payload or b""


def migrate(body: memoryview) -> bytes:
    """To the body of version 2."""
    return msgspec.msgpack.encode(_Migration(_named(NODE, msgspec.msgpack.decode(body))).node())


class _Migration:
    def __init__(self, old: Any) -> None:
        for table, columns in COLUMNS.items():
            setattr(old, table, [_named(columns, row) for row in getattr(old, table)])
        self._old = old
        self._batches = {index: n for box in old.mailboxes for n, index in enumerate(box.batches)}
        self._mailboxes = [self._mailbox(box) for box in old.mailboxes]
        self._channels = [self._channel(channel) for channel in old.channels]
        boxes = zip(old.mailboxes, self._mailboxes, strict=True)
        self._kept = {box.life: new for box, new in boxes if box.attached or new.channels}
        self._rows: dict[tuple[int, str], bytearray] = {}  # by channel and table
        for outgoing in sorted(old.outgoings, key=lambda each: each.message):
            self._outgoing(outgoing)
        for incoming in sorted(old.incomings, key=lambda each: each.ticket):
            if not incoming.over:
                self._incoming(incoming)
        for box in self._mailboxes:  # a batch with no offer of its own ends where the one before it does
            box.flushes = list(accumulate(box.flushes, lambda before, own: (own[0], max(before[1], own[1]))))
        for (channel, table), rows in self._rows.items():
            setattr(self._channels[channel], table, bytes(rows))

    def node(self) -> schema.Node:
        old = self._old
        peers = {peer.name: self._peer(peer) for peer in old.peers}
        return schema.Node(old.name, old.incarnation, old.generation, old.serial, self._kept, peers)

    def _handle(self, channel: int) -> Any:
        return self._old.remotes[self._old.channels[channel].remote].handle

    def _mailbox(self, box: Any) -> schema.Mailbox:
        old = self._old
        head, tail, overflow, _ = box.rings
        filling = [
            (old.outgoings[old.segments[index][0]], *old.segments[index][1:4]) for index in box.filling
        ]
        piece, _, free = box.send_pool[0]
        first_piece = PIECES - (PIECES - free[0]) % piece if free else PIECES
        blocks = [(0, block) for block in overflow]
        return schema.Mailbox(
            box.uid,
            box.pid,
            box.name,
            MailboxState.OPEN
            if box.open
            else MailboxState.CLOSING
            if box.attached
            else MailboxState.DETACHED,
            schema.Arena(box.arena_size, box.regions, first_piece, (0, 0), head, tail, blocks),
            box.eager_limit,
            (box.buffered_count - box.refunded_count, box.buffered_size - box.refunded_size),
            (box.refunded_count, box.refunded_size),
            box.last_offer,
            box.serial,
            box.serial,
            [(old.batches[index][1], 0) for index in box.batches],
            {},
            [(self._handle(sent.channel), sent.message, *span) for sent, *span in filling],
            [(self._handle(channel), place) for channel, place in box.draining],
        )

    def _channel(self, old: Any) -> schema.Channel:
        unreleased, untaken = (
            (old.unreleased_count, old.unreleased_size),
            (old.untaken_count, old.untaken_size),
        )
        owed = old.owed_count, old.owed_size, old.owed_credit
        channel = schema.Channel(b"", [], old.handed, unreleased, b"", b"", [], untaken, owed)
        self._mailboxes[old.mailbox].channels[self._old.remotes[old.remote].handle] = channel
        return channel

    def _add_row(self, channel: int, table: str, *words: int) -> None:
        self._rows.setdefault((channel, table), bytearray()).extend(ROW.pack(*words))

    def _outgoing(self, old: Any) -> None:
        """They come in the order of their numbers."""
        box = self._mailboxes[self._old.channels[old.channel].mailbox]
        batch = self._batches.get(old.batch, len(box.flushes))
        source = _payload(old.source if old.parts is None else old.parts)
        if old.over and old.buffered and old.loans:  # version 1 refunds only once the chunks have let go
            box.buffered = box.buffered[0] - 1, box.buffered[1] - old.size
            box.refunded = box.refunded[0] + 1, box.refunded[1] + old.size
        if old.over and (old.returned or not old.loans):
            return
        if not old.message & 1 and batch < len(box.flushes):
            box.flushes[batch] = box.flushes[batch][0], old.message
        if old.over:
            state = SendState.UNDELIVERED if old.outcome else SendState.DELIVERED
        elif old.buffered:
            state = SendState.BUFFERED if old.returned else SendState.BUFFERING
        elif old.stride:
            state = (
                SendState.SUPPLIED if old.returned else SendState.SHARED if old.shared else SendState.PRIVATE
            )
        else:
            place = source.region << OFFSET_BITS | source.start if isinstance(source, schema.Mapped) else 0
            self._add_row(old.channel, "pending", old.message, old.size, place if old.shared else -1)
            return
        wanted = old.wanted if old.stride and not old.over else old.served
        self._channels[old.channel].outgoing.append(
            schema.Outgoing(
                old.message, old.size, batch, state, source, old.supplied, old.stride, wanted, old.served
            )
        )

    def _incoming(self, old: Any) -> None:
        if old.landings is None:
            self._add_row(
                old.channel, "odd" if old.message & 1 else "even", old.ticket, old.message, old.size
            )
            return
        state = ReceiveState.STAGED if old.target is None else ReceiveState.WRITING
        strides: dict[int, tuple[int, schema.Payload | None]] = {}
        for offset, ((_, missing, _, diverted), memory) in old.landings.items():
            strides[offset] = missing, _payload(memory)
            state = ReceiveState.REDIRECTED if diverted else state
        self._channels[old.channel].incoming.append(
            schema.Incoming(
                old.ticket, old.message, old.size, state, _payload(old.target), old.asked, strides
            )
        )

    def _peer(self, peer: Any) -> schema.Peer:
        old = self._old
        ordered, chunks, turns, repeats, resent = peer.trunk
        lanes = {lane: index for index, lane in enumerate(turns)}
        presences: dict[int, Any] = {
            old.mailboxes[channel.mailbox].life: (*old.presences[channel.presence][:2], 0, False)
            for channel in old.channels
            if old.remotes[channel.remote].peer == peer.name and old.remotes[channel.remote].listed
        } | {life: old.presences[index] for life, index in peer.presences.items()}
        for lane in (peer.lane, *(lane for each in presences.values() for lane in each[:2])):
            lanes.setdefault(lane, len(lanes))
        farewells = [(key, lanes.setdefault(lane, len(lanes))) for key, lane in peer.farewells]
        return schema.Peer(
            peer.epoch,
            peer.incarnation,
            peer.generation,
            peer.failure,
            (peer.strays, repeats, resent),
            self._sequence(*ordered),
            self._sequence(*chunks),
            [[self._frame(frame) for frame in old.lanes[lane][0]] for lane in lanes],
            lanes[peer.lane],
            {
                life: (lanes[lane], lanes[bulk], size, starved)
                for life, (lane, bulk, size, starved) in presences.items()
            },
            farewells,
            [
                schema.Remote(r.uid, r.name, r.life, r.handle, r.credit, r.ended, not r.listed)
                for r in old.remotes
                if r.peer == peer.name
            ],
            peer.curious,
            [
                (key[1], old.mailboxes[box].life, serial, deadline, any(once))
                for key, box, serial, deadline, *once in peer.lookups
            ],
        )

    def _sequence(
        self, next_: int, open_: list[Any], expected: int, early: dict[int, Any]
    ) -> schema.Sequence:
        frames = [frame and self._frame(frame) for frame in open_]
        return schema.Sequence(
            next_, frames, expected, {seq: f and self._frame(f) for seq, f in early.items()}
        )

    def _frame(self, row: list[Any]) -> schema.Frame:
        fields, payload, batch, outgoing, segment = row
        frame = Frame()
        for name, value in zip(FRAME.split(), fields, strict=True):
            setattr(frame, name, value)
        saved = schema.Frame(header_of(frame), _payload(payload))
        if batch is not None and frame.source in self._kept:
            saved.batch = self._batches.get(batch, len(self._kept[frame.source].flushes))
        if segment is not None:
            outgoing, _, _, saved.piece, _ = self._old.segments[segment]
        sent = None if outgoing is None else self._old.outgoings[outgoing]
        if sent is not None and (segment is not None or not (sent.over and sent.returned)):
            saved.handle = self._handle(sent.channel)
        return saved
