"""An all-reduce for large tensors, which unlike MPI's operands may be overwritten as it goes.

That spares it the fresh buffers of the shared schedule, whose page faults cost more than the network.
"""

from __future__ import annotations

from collections import deque
from typing import Final

from fabric_core.limits import KIB, MIB
from fabric_core.native.memory import Memory
from nodefabric._collectives.schedule import Post, Reduction, Schedule, Ticket
from nodefabric._collectives.spans import place, segments, shares

MIN_BLOCK: Final = 128 * KIB  # for each rank; below it, the ring's many steps cost more than it saves
PIECE: Final = 1 * MIB
SCRATCH: Final = 4 * PIECE


def allreduce_in_place(post: Post, data: Memory, reduction: Reduction, scratch: Memory) -> Schedule[None]:
    """Each piece goes round the ring twice: gathering operands, then as the result. It moves on at once."""
    ring = post.layout.order
    size, index = len(ring), ring.index(post.layout.rank)
    before, after = ring[index - 1], ring[(index + 1) % size]
    blocks = shares(data, size, reduction.itemsize)
    count = -(-blocks[0].size // PIECE)
    steps = [shares(blocks[(index - step) % size], count, reduction.itemsize) for step in range(2 * size - 1)]
    for piece in steps[0]:
        post.send(after, piece)

    operands = deque(piece for step in steps[1:size] for piece in step)
    rooms = segments(scratch, PIECE)
    arriving: deque[tuple[Ticket, Memory, Memory]] = deque()
    while operands or arriving:
        while operands and rooms:
            piece, room = operands.popleft(), rooms.pop()
            arriving.append((post.receive(before, room.part(0, piece.size)), piece, room))
        ticket, piece, room = arriving.popleft()
        yield ticket
        post.send(after, place(reduction.apply(post.payload(ticket), piece), piece))
        rooms.append(room)

    results = [piece for step in steps[size:] for piece in step]
    tickets = [post.receive(before, piece) for piece in results]
    for ticket, piece in zip(tickets[:-count], results, strict=False):
        yield ticket
        post.send(after, piece)
