"""A rank that streams to the next, checking every byte, while thousands of its other sends stay pending.

Rank 0 prints a line after each round, and ends the job when its input closes. Every rank then takes the
messages that have waited since the start.
"""

import select
import sys

import numpy as np
from common import KIB, MIB, PATIENCE, check, content, shared

import nodefabric

WAITING = [1000] * 200 + [100_000, 8] * 1500  # the first leave at once, and then the large ones stay
ROUND = [8] * 30 + [0, 1500, 64 * KIB, 64 * KIB + 1, 3 * MIB, 300_000]
LAST = 1 << 40  # a tag


def stream(ep, before, after, first):
    """One round, with every other message in `alloc()` memory at one end or both."""
    messages = list(enumerate(ROUND, first))
    rooms = [ep.alloc(size) if number % 3 else bytearray(size) for number, size in messages]
    receives = [ep.irecv_into(room, before, first + index) for index, room in enumerate(rooms)]
    sends = [
        ep.isend(after, shared(ep, content(number, size)) if number % 2 else content(number, size), number)
        for number, size in messages
    ]
    for message, room, expected in zip(ep.wait_all(receives, PATIENCE), rooms, messages, strict=True):
        check(message, *expected, room)
    ep.wait_all(sends, PATIENCE)


with nodefabric.sync.join() as ep, nodefabric.sync.open(f"slow-{ep.rank}") as slow:
    before, after = (ep.rank - 1) % ep.size, (ep.rank + 1) % ep.size
    slow_peers = [bytes(address).decode() for address in ep.allgather(slow.address.encode())]
    last = slow.irecv(tag=LAST)
    pending = [slow.isend(slow_peers[after], content(*message), message[0]) for message in enumerate(WAITING)]
    slow.probe(slow_peers[before], 200, timeout=PATIENCE)

    first, ending = 0, np.zeros(1, "i8")
    while not ending[0]:
        stream(ep, before, after, first)
        first += len(ROUND) + 1  # so that each size meets each kind of memory
        ending[0] = ep.rank == 0 and bool(select.select([sys.stdin], [], [], 0)[0])
        ep.allreduce(ending, "max", PATIENCE)
        if ep.rank == 0:
            print("round", flush=True)

    assert sum(not send.done() for send in pending) >= 1500
    ep.barrier(PATIENCE)
    for message in enumerate(WAITING):
        check(slow.recv(slow_peers[before], timeout=PATIENCE), *message)
    slow.wait_all(pending, PATIENCE)
    slow.send(slow_peers[after], content(LAST, 8), LAST)
    check(last.wait(PATIENCE), LAST, 8)
    ep.barrier(PATIENCE)
    assert slow.probe(wait=False) is None and ep.probe(wait=False) is None
