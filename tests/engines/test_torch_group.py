"""The "fabric" backend through torch.distributed's own calls, with ranks in processes on two nodes."""

import json
import os
import signal
import sys
import threading
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness.ctl import fabricctl
from harness.daemons import until

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.slow

BRIEF = timedelta(seconds=0.2)
COUNTS = (0, 1, 7, 100_003)  # elements: on both sides of every change of algorithm


def values(rank, count, dtype=torch.float32):
    """Small whole numbers, which every type holds and adds exactly."""
    return ((torch.arange(count) * (rank + 1) + rank) % 4 + 1).to(dtype)


def strided(tensor):
    """The same elements, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def variants():
    """Each is a count, a way to lay a tensor out, and a way to call."""

    def blocking(function, *arguments, **options):
        function(*arguments, **options)

    def started(function, *arguments, **options):
        function(*arguments, **options, async_op=True).wait()

    for count in COUNTS:
        yield count, torch.clone, blocking
        yield count, strided, started


def test_reductions_give_what_torch_computes(job):
    @job(3)
    def _(rank):
        op = dist.ReduceOp
        folds = {op.SUM: torch.add, op.PRODUCT: torch.mul, op.MIN: torch.minimum, op.MAX: torch.maximum}
        bits = {op.BAND: torch.bitwise_and, op.BOR: torch.bitwise_or, op.BXOR: torch.bitwise_xor}
        average = {op.AVG: torch.add}
        cases = {torch.float32: folds | average, torch.bfloat16: folds | average, torch.int64: folds | bits}
        cases |= {
            dtype: {op.SUM: torch.add} for dtype in (torch.half, torch.double, torch.uint8, torch.cfloat)
        }
        cases[torch.bool] = {op.MAX: torch.maximum}
        for dtype, operations in cases.items():
            for operation, fold in operations.items():
                for count, lay, call in variants():
                    if count > 7 and operation not in (op.SUM, op.AVG):
                        continue
                    each = [values(other, count, dtype) for other in range(3)]
                    expected = fold(fold(each[0], each[1]), each[2])
                    expected = expected / 3 if operation == op.AVG else expected
                    call(dist.all_reduce, tensor := lay(each[rank]), operation)
                    same(tensor, expected)
                    call(dist.reduce, tensor := lay(each[rank]), 1, operation)
                    same(tensor, expected if rank == 1 else each[rank])


@pytest.mark.parametrize("size", [1, 3])
def test_every_collective_moves_the_right_elements(job, size):
    @job(size)
    def _(rank):
        root = size - 1
        for count, lay, call in variants():
            each = [values(other, count, torch.bfloat16) for other in range(size)]
            own = lay(each[rank])

            def blanks(lay=lay, own=own):
                return [lay(torch.zeros_like(own)) for _ in range(size)]

            call(dist.broadcast, got := lay(own), root)
            same(got, each[root])
            call(dist.all_gather, got := blanks(), own)
            same(got, each)
            call(dist.all_gather_single, got := lay(torch.cat(blanks())), own)
            same(got, torch.cat(each))
            call(dist.gather, own, got := blanks() if rank == root else None, root)
            same(got, each if rank == root else None)
            call(dist.scatter, got := blanks()[0], list(map(lay, each)) if rank == root else None, root)
            same(got, own)
            parts = [lay(own + other) for other in range(size)]
            theirs = [tensor + rank for tensor in each]
            call(dist.reduce_scatter, got := blanks()[0], parts)
            same(got, sum(theirs))
            call(dist.reduce_scatter_single, got := blanks()[0], lay(torch.cat(parts)))
            same(got, sum(theirs))
            call(dist.all_to_all, got := blanks(), parts)
            same(got, theirs)
            call(dist.all_to_all_single, got := lay(torch.cat(parts)), got)
            same(got, torch.cat(theirs))
            call(dist.barrier)


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduces_of_many_segments_run_side_by_side(job, size):
    @job(size)
    def _(rank):
        operands = [torch.arange(count, dtype=torch.int32) for count in (3_000_001, 200_003)]
        tensors = [operand * (rank + 1) for operand in operands]
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        assert all(map(torch.equal, tensors, [operand * sum(range(size + 1)) for operand in operands]))


def test_uneven_splits_objects_and_sparse_tensors(job):
    @job(3)
    def _(rank):
        got = torch.empty(3 * rank, 2)
        dist.all_to_all_single(got, torch.full((3, 2), float(rank)), [rank] * 3, [0, 1, 2])
        same(got[:, 1], torch.arange(3.0).repeat_interleave(rank))
        dist.all_gather(got := [torch.empty(other) for other in range(3)], values(rank, rank))
        same(got, [values(other, other) for other in range(3)])
        dist.all_gather_object(got := [None] * 3, "x" * rank)
        assert got == ["", "x", "xx"]
        dense = [torch.eye(4) * (torch.arange(4) < other) for other in range(3)]
        dist.all_reduce(got := dense[rank].to_sparse(1))
        same(got.to_dense(), sum(dense))


def test_sends_match_by_source_and_tag(job):
    @job(3)
    def _(rank):
        big = values(rank, 300_000, torch.bfloat16)
        got = strided(torch.zeros_like(big))
        ring = [
            dist.P2POp(dist.isend, strided(big), (rank + 1) % 3),
            dist.P2POp(dist.irecv, got, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(got, values((rank - 1) % 3, 300_000, torch.bfloat16))
        if rank:
            dist.send(torch.tensor(rank), 0, tag=1)
            dist.send(torch.tensor(-rank), 0, tag=2)
            return
        got = torch.tensor(0)
        assert dist.recv(got, 2, tag=2) == 2 and got == -2
        assert {(dist.recv(got, tag=1), int(got)) for _ in range(2)} == {(1, 1), (2, 2)}
        with pytest.raises(RuntimeError, match="8 bytes came for a tensor of 12"):
            dist.recv(torch.zeros(3), 1, tag=2)


def test_groups_overlap_share_an_endpoint_and_can_be_made_again(job):
    def own_endpoints():
        status = json.loads(fabricctl("status", "--json", "--socket", os.environ["FABRIC_SOCKET"]).stdout)
        return sum(endpoint["pid"] == os.getpid() for endpoint in status["endpoints"])

    @job(3, join=False)
    def _(rank, store):
        key, stale = "0//cpu//nodefabric", b"a/torch-0-killed 64"  # left by an earlier run
        if rank == 1:
            store.set(key, stale)
        store.wait([key])
        for _ in range(2):
            dist.init_process_group("fabric", store=store, rank=rank, world_size=3)
            groups = {members: dist.new_group(list(members)) for members in ((0, 1), (1, 2))}
            sums = {members: torch.tensor(rank + 1) for members in groups if rank in members}
            for work in [dist.all_reduce(sums[key], group=groups[key], async_op=True) for key in sums]:
                work.wait()
            assert all(total == sum(members) + 2 for members, total in sums.items())
            assert own_endpoints() == 1 and store.get(key) != stale
            dist.destroy_process_group()
            until(lambda: not own_endpoints())


def test_futures_finish_with_nobody_waiting_and_their_callbacks_may_wait(job):
    @job(2)
    def _(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        done = threading.Event()
        future = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(again)
        future.add_done_callback(lambda _: done.set())
        while not done.is_set():
            torch.ones(200, 200).square().sum()
        same(future.value(), torch.full((1 << 20,), 4.0))


def test_time_outs_name_the_operation_and_leave_tensors_alone(job):
    @job(2)
    def _(rank):
        hasty = dist.new_group()
        hasty.set_timeout(BRIEF)
        late, untouched = torch.ones(1), torch.zeros(1)
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"all_reduce #1 on torch group 1 timed out"):
                dist.all_reduce(torch.ones(1), group=hasty)
            with pytest.raises(RuntimeError, match=r"barrier #2 on torch group 1 timed out after 0\.2 s"):
                dist.barrier(hasty, async_op=True).get_future().wait()
            with pytest.raises(dist.DistBackendError, match=r"receive from rank 1 with tag 0 .* timed out"):
                dist.recv(untouched, 1, group=hasty)
            work = dist.irecv(late, 1)
            with pytest.raises(dist.DistBackendError, match=r"the wait for .* timed out"):
                work.wait(BRIEF)
            assert not work.is_completed()
        dist.barrier()
        if rank == 1:
            dist.send(torch.full((1,), 5.0), 0, group=hasty)
            dist.send(torch.full((1,), 7.0), 0)
        else:
            work.wait()
            assert (untouched, late) == (0, 7)


def test_a_group_that_cannot_form_names_who_is_missing(job):
    @job(1, join=False)
    def _(rank, store):
        with pytest.raises(dist.DistBackendError, match=r"no word from rank 1, 2 in 0\.2 s"):
            dist.init_process_group("fabric", store=store, rank=0, world_size=3, timeout=BRIEF)
        os.environ["FABRIC_SOCKET"] += ".absent"
        with pytest.raises(dist.DistBackendError, match="no daemon answers"):
            dist.init_process_group("fabric", store=store, rank=0, world_size=1)


def test_a_dead_rank_fails_every_other_and_their_training(job):
    @job(3, exits=[0, 0, -signal.SIGKILL])
    def _(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match='lost "a/torch-2-'):
            loss.backward()


def test_bad_calls_are_explained_and_leave_the_group_in_step(job):
    @job(2)
    def _(rank):
        from torch._subclasses import FakeTensorMode

        with FakeTensorMode():
            on_gpu = torch.empty(2, device="cuda")
        one, freed = torch.ones(2), torch.ones(2)
        freed.untyped_storage().resize_(0)
        mistakes = {
            "only CPU tensors, and this one is on cuda": lambda: dist.all_reduce(on_gpu),
            "only CPU tensors": lambda: dist.send(on_gpu, 1),
            "BAND is not defined for torch.float32": lambda: dist.all_reduce(one, dist.ReduceOp.BAND),
            "AVG is not defined for torch.int64": lambda: dist.all_reduce(one.long(), dist.ReduceOp.AVG),
            "each of 2 ranks, and has 1": lambda: dist.all_gather([one], one),
            "need a tensor of 4, not 2": lambda: dist.all_gather_single(one, one),
            "cannot split 2 rows": lambda: dist.all_to_all_single(one, one, [2, 1], [1, 1]),
            "expanded tensor": lambda: dist.all_reduce(torch.ones(1).expand(3)),
            "storage was freed": lambda: dist.all_reduce(freed),
            "a tag is 0 or more": lambda: dist.recv(one, tag=-1),
        }
        for message, mistake in mistakes.items() if rank == 0 else ():
            with pytest.raises(ValueError, match=message):
                mistake()
        dist.all_reduce(one)
        same(one, torch.full((2,), 2.0))
        with pytest.raises(dist.DistBackendError, match="must agree on sizes"):
            dist.all_reduce(torch.ones(2 + rank))


def test_destroying_a_group_finishes_its_collectives_and_drops_its_receives(job):
    @job(2, join=False)
    def _(rank, store):
        dist.init_process_group("fabric", store=store, rank=rank, world_size=2)
        forgotten = dist.irecv(torch.ones(1))
        dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
        dist.destroy_process_group()
        same(tensor, torch.full((1 << 20,), 2.0))
        with pytest.raises(RuntimeError, match="group was destroyed"):
            forgotten.wait()


def test_sharded_and_replicated_training_reach_the_same_weights(job):
    @job(2)
    def _(rank):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        def train(wrap):
            torch.manual_seed(0)
            model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(3):
                optimizer.zero_grad()
                model(values(rank + step, 8)).square().sum().backward()
                optimizer.step()
            return [weights.detach() for weights in model.parameters()]

        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        sharded = [weights.full_tensor() for weights in train(lambda model: fully_shard(model, mesh=mesh))]
        replicated = train(
            lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        )
        torch.testing.assert_close(sharded, replicated)


def test_why_names_the_collective_the_missing_rank_and_the_lines(job):
    @job(3)
    def _(rank):
        def reduce():
            dist.all_reduce(torch.ones(4), async_op=True).wait()

        def problems():
            said = fabricctl("why", "--json", "--interval", 0.2, "--socket", os.environ["FABRIC_SOCKET"])
            report = json.loads(said.stdout)
            waiting = sum(bool(each["waits"]) for each in report["endpoints"])
            return waiting == 2 and [each["text"] for each in report["findings"] if each["problem"]]

        if rank == 2:
            (text,) = until(problems)
            assert text.startswith("rank 2 (") and "not entered all_reduce #1 on torch group 0" in text
            assert f":{reduce.__code__.co_firstlineno + 1}. Meanwhile rank 2 is idle" in text
        reduce()


def test_collectives_whose_ranks_disagree_on_the_size_raise_and_give_no_wrong_result(job):
    @job(3)
    def _(rank):
        def calls(count):
            """Each with its result, and what that must hold if the call returns."""
            one, all_three = torch.ones(count), torch.ones(3 * count)
            part, whole = torch.zeros(count), torch.zeros(3 * count)
            parts, root = list(whole.view(3, count)), rank == 0
            return [
                (lambda: dist.broadcast(one if root else part, 0), part, 0 if root else 1),
                (lambda: dist.all_reduce(one), one, 3),
                (lambda: dist.reduce(one, 0), one, 3 if root else 1),
                (lambda: dist.all_gather(parts, one), whole, 1),
                (lambda: dist.all_gather_into_tensor(whole, one), whole, 1),
                (lambda: dist.gather(one, parts if root else None, 0), whole, 1 if root else 0),
                (lambda: dist.scatter(part, [one] * 3 if root else None, 0), part, 1),
                (lambda: dist.reduce_scatter_tensor(part, all_three), part, 3),
                (lambda: dist.all_to_all_single(whole, all_three), whole, 1),
            ]

        for usual, other in (2, 3), (2, 50_000), (50_000, 2), (1 << 18, 1 << 19):
            for number in range(len(calls(0))):
                call, result, expected = calls(other if rank == 1 else usual)[number]
                failures = torch.zeros(1)
                try:
                    call()
                    assert result.eq(expected).all()
                except dist.DistBackendError as error:
                    assert "must agree on sizes" in str(error)
                    failures += 1
                dist.all_reduce(failures)
                assert failures, (number, usual, other)
