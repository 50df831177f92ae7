# compile: cython
"""Puts an eager message in a MESSAGE frame.

Short messages that queue up for one receiver share a frame, called a bundle, and so share its sequence number
and its ack. A bundle's payload is `size` entries, each a context, a tag, a length and that many bytes.
"""

from __future__ import annotations

from fabric_core.limits import FREE_PAYLOAD
from fabric_core.native.memory import allocate
from fabric_core.node.egress import Egress
from fabric_core.ring.ring import Record
from fabric_core.trunk.constants import SMALL
from fabric_core.wire.frames import Frame, Owner
from fabric_core.wire.header import BUNDLE, BUNDLE_ENTRY, MESSAGE


def send_eagerly(egress: Egress, target: int, batch: Owner, record: Record) -> None:
    """Queue a message. A short one joins the frame ahead of it, if that frame has not left yet.

    No message is ever delayed to fill a bundle.
    """
    queued = egress.lane.frames
    if queued.count and record.length <= FREE_PAYLOAD:
        last: Frame = queued.last()
        # The same owner means the same sending endpoint, with no flush between the two messages.
        if last.owner is batch and last.kind == MESSAGE and last.target == target:
            if not last.flags & BUNDLE or last.length + BUNDLE_ENTRY + record.length > SMALL:
                last = _begin(egress, target, batch)
                last.flags = BUNDLE
            _append(last, record)
            return
    payload = record.memory.clone(record.start, record.length)
    frame = _begin(egress, target, batch)
    frame.context = record.context
    frame.tag = record.tag
    frame.carry(payload, 0, record.length)


def _begin(egress: Egress, target: int, batch: Owner) -> Frame:
    frame = egress.frame(MESSAGE, target, 0)
    batch.lend(frame)
    egress.send(frame)
    return frame


def _append(bundle: Frame, record: Record) -> None:
    at = bundle.length
    need = BUNDLE_ENTRY + record.length
    if at + need > bundle.memory.size:  # grow by steps: the budget pays only for the contents
        memory = allocate(min(4 * at + need, SMALL))
        memory.copy(0, bundle.memory, 0, at)
        bundle.carry(memory, 0, at)
    bundle.memory.put(at, record.context)
    bundle.memory.put(at + 8, record.tag)
    bundle.memory.put(at + 16, record.length)
    bundle.memory.copy(at + BUNDLE_ENTRY, record.memory, record.start, record.length)
    bundle.length += need
    bundle.size += 1
