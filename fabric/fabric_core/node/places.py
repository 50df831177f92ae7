# compile: cython
"""Turns the places that a client names into memory, and lends out the pieces of its arena."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.native.memory import Memory
from fabric_core.node.reserve import Reserve
from fabric_core.node.state import Flow, Mailbox
from fabric_core.ring.records import OFFSET_BITS, OFFSET_MASK


def region_of(mailbox: Mailbox, place: int, size: int) -> Memory:
    region: Memory | None = mailbox.regions.get(place >> OFFSET_BITS)
    if region is None or size > region.size - (place & OFFSET_MASK):
        raise ProtocolError(f"a buffer of {size} bytes lies outside the endpoint's shared memory")
    return region


def take_piece(reserve: Reserve, flow: Flow) -> int:
    """A piece for `flow`, or -1. A flow that is refused is resumed when a piece comes back."""
    place = reserve.take(flow.pieces)
    if place >= 0:
        flow.pieces += 1
    elif not flow.pieces and not flow.waiting:
        flow.waiting = True
        reserve.waiting.push(flow)
    return place


def return_piece(reserve: Reserve, flow: Flow, place: int) -> list[Flow]:
    """Returns the flows to resume, those that have waited with nothing first."""
    flow.pieces -= 1
    reserve.free.append(place)
    flows: list[Flow] = reserve.waiting.drain() if reserve.waiting.count else []
    starved: Flow
    for starved in flows:
        starved.waiting = False
    flows.append(flow)
    return flows
