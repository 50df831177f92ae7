"""Sorts random numbers across the ranks of a job, and checks the result.

    fabricctl run -n 4 --nodes 2 python examples/sample_sort.py [KEYS_PER_RANK]

Each rank sorts its own keys and publishes a sample of them. The samples divide the range into one
bucket per rank, and the ranks exchange buckets, all to all.
"""

import asyncio
import sys
import time

import numpy as np
from numpy.typing import NDArray

import nodefabric

Keys = NDArray[np.uint64]
SAMPLES, BUCKETS, PROOFS = range(3)  # tags


async def exchange(ep: nodefabric.Endpoint, parts: list[Keys], tag: int) -> list[Keys]:
    """Send `parts[r]` to rank r, and return what each rank sent here."""
    sends = [ep.isend(rank, part, tag=tag) for rank, part in enumerate(parts)]
    messages = await ep.wait_all([ep.irecv(source=rank, tag=tag) for rank in range(ep.size)])
    await ep.wait_all(sends)
    return [np.frombuffer(message.data, np.uint64) for message in messages]


async def sample_sort(ep: nodefabric.Endpoint, keys: Keys) -> Keys:
    """This rank's stretch of all the ranks' keys, in order."""
    keys = np.sort(keys)
    sample = keys[:: max(1, len(keys) // 256)].copy()
    samples = np.sort(np.concatenate(await exchange(ep, [sample] * ep.size, SAMPLES)))
    splitters = samples[np.arange(1, ep.size) * len(samples) // ep.size]
    buckets = np.split(keys, np.searchsorted(keys, splitters))
    return np.sort(np.concatenate(await exchange(ep, buckets, BUCKETS)))


def fingerprint(keys: Keys) -> Keys:
    """Sums that do not depend on order, and change if a key is lost, repeated or altered."""
    return np.array([len(keys), keys.sum(), (keys * (keys >> 29)).sum()], np.uint64)


async def is_sorted(ep: nodefabric.Endpoint, before: Keys, after: Keys) -> bool:
    ends = after[[0, -1]] if len(after) else after
    proof = np.concatenate([fingerprint(before) - fingerprint(after), ends])
    proofs = await exchange(ep, [proof] * ep.size, PROOFS)
    same_keys = not np.sum([each[:3] for each in proofs], axis=0).any()
    edges = np.concatenate([each[3:] for each in proofs])
    return same_keys and bool((edges[:-1] <= edges[1:]).all() and (after[:-1] <= after[1:]).all())


async def main(count: int) -> None:
    async with nodefabric.join() as ep:
        keys = np.random.default_rng(ep.rank).integers(1 << 64, size=count, dtype=np.uint64)
        began = time.perf_counter()
        result = await sample_sort(ep, keys)
        seconds = time.perf_counter() - began
        print(f"rank {ep.rank} at {ep.address} holds {len(result):,} keys")
        if not await is_sorted(ep, keys, result):
            sys.exit("the result is wrong")
        if ep.rank == 0:
            print(f"sorted {count * ep.size:,} keys on {ep.size} ranks in {seconds:.2f} s: result checked")


asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000))
