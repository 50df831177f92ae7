# compile: cython
"""Short messages that queue up for one receiver share a frame, and so its number, its turn and its ack.

A bundle is a MESSAGE whose payload is `size` entries: a context, a tag, a length, and that many bytes.
"""

from __future__ import annotations

from typing import Final

from fabric_core.native.memory import allocate
from fabric_core.node.credits import FREE_PAYLOAD
from fabric_core.node.receiving import deliver
from fabric_core.node.state import Channel
from fabric_core.ring.records import Record
from fabric_core.trunk.constants import SMALL
from fabric_core.wire.frames import Frame, Owner
from fabric_core.wire.header import BUNDLE, MESSAGE

ENTRY: Final = 24  # its header


def bundle(channel: Channel, batch: Owner, record: Record) -> bool:
    """Add a SEND to the message ahead of it, if that has yet to leave. Nothing ever waits for company."""
    queued = channel.presence.lane.frames
    if not queued.count or record.length > FREE_PAYLOAD:
        return False
    frame: Frame = queued.last()
    # A batch owns only this endpoint's MESSAGEs, and only those since its last flush.
    if frame.owner is not batch or frame.target != channel.remote.life:
        return False
    need = ENTRY + record.length
    if not frame.flags & BUNDLE or frame.length + need > SMALL:
        frame = channel.frame(MESSAGE, 0)
        frame.flags = BUNDLE
        batch.lend(frame)
        channel.send(frame)
    at = frame.length
    if at + need > frame.memory.size:  # it grows with its contents, which are all that the budget pays for
        memory = allocate(min(4 * at + need, SMALL))
        memory.copy(0, frame.memory, 0, at)
        frame.carry(memory, 0, at)
    frame.memory.put(at, record.context)
    frame.memory.put(at + 8, record.tag)
    frame.memory.put(at + 16, record.length)
    frame.memory.copy(at + ENTRY, record.memory, record.start, record.length)
    frame.length += need
    frame.size += 1
    return True


def unbundle(channel: Channel, frame: Frame) -> bool:
    """Deliver each of its messages. False if the rest makes no sense."""
    memory = frame.memory
    at = frame.start
    end = at + frame.length
    for _ in range(frame.size):
        if end - at < ENTRY:
            return False
        context = memory.get(at)
        tag = memory.get(at + 8)
        length = memory.get(at + 16)
        at += ENTRY
        if context | tag | length < 0 or length > end - at:
            return False
        deliver(channel, context, tag, memory, at, length)
        at += length
    return at == end
