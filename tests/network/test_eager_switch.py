"""Open MPI issue 4795: collectives over several links hung where eager sends give way to rendezvous.

A parked fragment was dispatched as another's type, and a 16-bit sequence wrapped. Here there is one
64-bit sequence, every frame is complete in itself, and early frames take the same dispatch as the rest.
"""

import asyncio
import contextlib
import random

import pytest

import nodefabric
from harness.daemons import PATIENCE

RANKS = 32
SHAPES = [(1, 1), (2, 1), (3, 1), (4, 1), (1, 5), (1, 8)]  # rails, and links on each
LIMITS = [56, 2000, 4096, 8192, 16384, 65536]
# Every shape and every limit meets both wraps.
CASES = [
    (*shape, LIMITS[(number + shift) % len(LIMITS)], bits)
    for number, shape in enumerate(SHAPES)
    for shift, bits in ((0, 16), (3, 32))
]
CONTENT = random.Random(4795).randbytes(max(LIMITS) + 2 * RANKS)


def part(rank, size):
    return CONTENT[rank : rank + size]


async def gather_then_broadcast(ranks, root, sizes):
    """Every size is in flight at once under one tag, so only their order tells the messages apart."""
    others = [(number, rank) for number, rank in enumerate(ranks) if rank is not root]
    for gathering in (True, False):
        routes = [(number, *((rank, root) if gathering else (root, rank))) for number, rank in others]
        plan = [
            (sender, receiver, part(number, size)) for size in sizes for number, sender, receiver in routes
        ]
        sends = [sender.isend(receiver.address, data) for sender, receiver, data in plan]
        for sender, receiver, data in plan:
            assert bytes((await receiver.recv(source=sender.address)).data) == data
        for send in sends:
            await send


async def ping_pong(one, other, size):
    for sender, receiver in ((one, other), (other, one)):
        send = sender.isend(receiver.address, part(0, size))
        assert bytes((await receiver.recv()).data) == part(0, size)
        await send


@pytest.mark.slow
@pytest.mark.parametrize(("rails", "links", "limit", "bits"), CASES)
async def test_32_ranks_cross_the_eager_limit_while_counters_wrap(cluster, rails, links, limit, bits):
    start = {"FABRICD_FIRST_SEQ": str((1 << bits) - 100)}
    nodes = cluster.start("a", "b", rails=rails, links=links, eager_limit=limit, env=start)
    sizes = [limit + 1, limit - 1, limit, 8, limit + 1]
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(PATIENCE):
        ranks = [
            await stack.enter_async_context(nodefabric.open(socket=nodes[n % 2].socket)) for n in range(RANKS)
        ]
        for root in ranks[:2]:
            await gather_then_broadcast(ranks, root, sizes)
        for size in sizes:
            await ping_pong(*ranks[:2], size)
    assert [link["state"] for link in nodes[0].peer("b")["links"]] == ["up"] * rails * links
    assert all("the peer sent" not in node.log() for node in nodes)
