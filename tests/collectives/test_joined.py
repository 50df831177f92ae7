"""The collectives of joined endpoints, with every rank in this process."""

import asyncio
import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nodefabric
from harness.daemons import eventually, until
from harness.jobs import environment
from nodefabric._collectives.spans import NOTICE_SIZE

SIZE = 5
RECORDS = np.zeros(2, [("number", "f8"), ("object", "O")])


def rank_environments(daemons, monkeypatch):
    """Sets the variables of each rank in turn. Yields a check of whether the rank has read them."""
    job = f"job-{os.urandom(4).hex()}"
    for rank in range(SIZE):
        for name, value in environment(daemons, job, rank, SIZE, cyclic=True).items():
            monkeypatch.setenv(name, value)
        yield functools.partial(daemons[rank % 2].endpoint, f"{job}.{rank}")


@pytest.fixture
async def ranks(shared_nodes, monkeypatch):
    joining = []
    for has_opened in rank_environments(shared_nodes, monkeypatch):
        joining.append(asyncio.ensure_future(nodefabric.join()))
        await eventually(has_opened)
    endpoints = await asyncio.gather(*joining)
    await asyncio.gather(*(endpoint.barrier() for endpoint in endpoints))
    yield endpoints
    for endpoint in endpoints:
        await endpoint.close()


@pytest.fixture
def blocking_ranks(shared_nodes, monkeypatch):
    joining = []
    with ThreadPoolExecutor(SIZE) as pool:
        for has_opened in rank_environments(shared_nodes, monkeypatch):
            joining.append(pool.submit(nodefabric.sync.join))
            until(has_opened)
    endpoints = [each.result() for each in joining]
    yield endpoints
    for endpoint in endpoints:
        endpoint.close()


@pytest.mark.parametrize("count", [0, 3, 100_000])
async def test_collectives_run_side_by_side_in_tasks(ranks, count):
    async def work(ep):
        summed, copied = np.full(count, ep.rank, "f4"), np.full(count, ep.rank)
        blocks = [b"%d>%d" % (ep.rank, other) for other in range(SIZE)]
        *_, gathered, exchanged = await asyncio.gather(
            ep.allreduce(summed), ep.broadcast(copied, 3), ep.allgather(b"x" * ep.rank), ep.alltoall(blocks)
        )
        assert (summed == sum(range(SIZE))).all() and (copied == 3).all()
        assert gathered == [b"x" * rank for rank in range(SIZE)]
        assert exchanged == [b"%d>%d" % (other, ep.rank) for other in range(SIZE)]

    await asyncio.gather(*map(work, ranks))


def test_blocking_collectives_leave_the_programs_messages_alone(blocking_ranks):
    def work(ep):
        wildcard, largest = ep.irecv(), np.array([ep.rank, -ep.rank])
        ep.allreduce(largest, "max")
        ep.barrier()
        return largest.tolist(), wildcard.cancel()

    with ThreadPoolExecutor(SIZE) as pool:
        assert list(pool.map(work, blocking_ranks)) == [([SIZE - 1, 0], True)] * SIZE


async def test_no_rank_waits_for_one_that_has_ended(ranks):
    await ranks[-1].close()
    errors = await asyncio.gather(*(ep.allreduce(np.ones(3)) for ep in ranks[:-1]), return_exceptions=True)
    assert {(type(error), error.address) for error in errors} == {(nodefabric.PeerLost, ranks[-1].address)}


async def test_ranks_that_disagree_on_the_size_are_all_told_and_can_go_on(ranks):
    calls = (ep.allreduce(np.ones(3 + (ep.rank == 2))) for ep in ranks)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert "gave 32 bytes where 24 were expected" in str(error)
    await asyncio.gather(*(ep.barrier() for ep in ranks))


@pytest.mark.parametrize("name", ["allreduce", "broadcast"])
async def test_a_segment_of_a_larger_array_never_passes_for_a_smaller_one(ranks, name):
    arrays = [np.full(1 << 17 if rank == 2 else SIZE << 17, rank + 1.0) for rank in range(SIZE)]
    calls = (getattr(ep, name)(arrays[ep.rank]) for ep in ranks)
    for rank, error in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
        # Only the root waits for rank 2. The others may finish a broadcast before they hear of the error.
        if error is None and name == "broadcast" and rank not in (0, 2):
            assert (arrays[rank] == 1).all()
        else:
            assert "all must agree on sizes" in str(error), rank


@pytest.mark.parametrize("odd", range(SIZE))
@pytest.mark.parametrize("name", ["allreduce", "broadcast"])
async def test_ranks_on_either_side_of_bulk_neither_hang_nor_return_what_nobody_gave(ranks, name, odd):
    async def call(ep, count):
        array = np.ones(count, np.uint8)
        try:
            await (ep.allreduce(array) if name == "allreduce" else ep.broadcast(array, root=1))
        except (ValueError, nodefabric.FabricError) as error:
            assert "all must agree on sizes" in str(error)
            return None
        return array

    for small in (0, 2, 4, 2 * SIZE, NOTICE_SIZE):
        for usual, other in ((small, 80_000), (80_000, small)):
            counts = [other if rank == odd else usual for rank in range(SIZE)]
            arrays = await asyncio.wait_for(asyncio.gather(*map(call, ranks, counts)), 30)
            for array in (array for array in arrays if array is not None):
                assert name == "broadcast" and array.tolist() == [1] * counts[1]


async def test_an_array_as_large_as_a_notice_is_reduced_like_any_other(ranks):
    arrays = [np.arange(NOTICE_SIZE, dtype=np.uint8) for _ in ranks]
    await asyncio.gather(*(ep.allreduce(array) for ep, array in zip(ranks, arrays, strict=True)))
    assert all((array == SIZE * np.arange(len(array), dtype=np.uint8)).all() for array in arrays)


async def test_a_cancelled_collective_fails_on_the_ranks_that_wait_for_it(ranks):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ranks[0].barrier(), 0.01)
    with pytest.raises(nodefabric.FabricError, match=f"barrier #2 on the job failed on {ranks[0].address}"):
        await ranks[1].barrier()


async def test_a_late_rank_blames_the_one_that_was_lost_and_not_one_that_left_because_of_it(ranks):
    leader, lost, late = ranks[::2]
    await late.send(leader.address, b"never received, so that the next send there fails at once")
    await lost.close()
    with pytest.raises(nodefabric.PeerLost):
        await leader.barrier()
    await leader.close()
    await late.lost(leader.address)
    with pytest.raises(nodefabric.PeerLost) as failure:
        await late.barrier()
    assert failure.value.address == lost.address


def test_a_time_out_names_the_rank_that_has_not_come(blocking_ranks):
    with pytest.raises(TimeoutError, match=f"waiting for {blocking_ranks[2].address}"):
        blocking_ranks[0].barrier(timeout=0.01)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda ep: ep.broadcast(bytearray(1), SIZE), ValueError, "no rank 5"),
        (lambda ep: ep.allreduce(np.ones(1), "mean"), ValueError, "use one of sum"),
        (lambda ep: ep.allreduce(np.ones(1), "bxor"), TypeError, "not defined for float64"),
        (lambda ep: ep.alltoall([b""]), ValueError, "each of 5 ranks"),
        (lambda ep: ep.broadcast(RECORDS, 1), TypeError, "Python objects"),
        (lambda ep: ep.broadcast(b"fixed", 1), TypeError, "read-only"),
        (lambda ep: ep.broadcast(None), TypeError, "NoneType"),
        (lambda ep: ep.allreduce(memoryview(np.ones(1, object))), TypeError, "Python objects"),
        (lambda ep: ep.allreduce(np.ones(4)[::2]), ValueError, "not C-contiguous"),
        (lambda ep: ep.allgather(RECORDS), TypeError, "Python objects"),
        (lambda ep: ep.alltoall([b""] * 4 + [RECORDS]), TypeError, "Python objects"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_sent(blocking_ranks, call, error, words):
    with pytest.raises(error, match=words):
        call(blocking_ranks[0])


@pytest.mark.parametrize("size", [8, 60_000])
def test_what_failed_collectives_have_sent_is_discarded(blocking_ranks, size):
    root, *others = blocking_ranks
    for _ in range(30):
        for ep in others:
            with pytest.raises((TimeoutError, nodefabric.FabricError)):
                ep.broadcast(bytearray(size), timeout=0)
        with contextlib.suppress(nodefabric.FabricError):
            root.broadcast(bytes(size), timeout=30)
    for ep in blocking_ranks:
        ep.flush()
    for ep in blocking_ranks:
        until(lambda core=ep._core: core.synchronise() and not core.unexpected())
