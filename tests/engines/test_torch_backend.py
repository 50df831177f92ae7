"""What torch expects of a backend beyond its collectives. No rank imports nodefabric: torch finds it."""

import json
import sys
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.slow

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_a_compiled_model_gets_the_mean_gradient(job):
    @job(2)
    def _(rank):
        layer = nn.Linear(4, 4)
        model = torch.compile(nn.parallel.DistributedDataParallel(layer), backend="eager")
        for _ in range(3):
            layer.zero_grad()
            model(torch.full((1, 4), 2.0 * rank)).sum().backward()
            assert layer.weight.grad.eq(1).all()


def test_a_checkpoint_is_saved_in_the_background(job, tmp_path):
    @job(2)
    def _(rank):
        from torch.distributed import checkpoint

        checkpoint.async_save({f"w{rank}": torch.tensor(rank + 1)}, checkpoint_id=tmp_path / "saved").result()
        state = {"w0": torch.tensor(0), "w1": torch.tensor(0)}
        checkpoint.load(state, checkpoint_id=tmp_path / "saved")
        assert state == {"w0": 1, "w1": 2}


def test_the_profiler_sees_each_operation(job, tmp_path):
    @job(2)
    def _(rank):
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(3), async_op=True).wait()
            (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
        names = [event.name for event in profile.events() if event.name.startswith("fabric:")]
        assert names == ["fabric:all_reduce", "fabric:recv" if rank else "fabric:send"]
        profile.export_chrome_trace(str(trace := tmp_path / f"{rank}.json"))
        assert json.loads(trace.read_text())["distributedInfo"]["backend"] == "fabric"


def test_a_monitored_barrier_names_those_who_are_late(job):
    @job(3)
    def _(rank):
        dist.monitored_barrier()
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass monitoredBarrier"):
                dist.monitored_barrier(group, timedelta(seconds=0.05), wait_all_ranks=True)
        dist.barrier()
        if rank:
            with pytest.raises(RuntimeError, match=f"Rank {rank} successfully reached .* Ranks 1, 2 failed"):
                dist.monitored_barrier(group)


@pytest.mark.parametrize("backend", ["fabric", "cpu:fabric,cuda:nccl"])
def test_the_backend_of_the_cpu_can_be_called_directly(job, backend):
    @job(2, backend=backend)
    def _(rank):
        own = dist.group.WORLD._get_backend(CPU)
        assert (own.name(), own.rank(), own.size()) == ("fabric", rank, 2)
        own.allreduce([total := torch.ones(1)]).wait()
        assert total == 2 and dist.get_backend() == backend


@pytest.mark.parametrize("backend", ["cpu:fabric,cuda:gloo", "cuda:gloo,cpu:fabric"])
def test_another_device_keeps_a_backend_of_its_own(job, backend):
    @job(2, backend=backend)
    def _(rank):
        for group in (dist.group.WORLD, dist.new_group()):
            assert [group._get_backend(device).name() for device in (CPU, CUDA)] == ["fabric", "gloo"]
            dist.all_reduce(total := torch.ones(1), group=group)
            group._get_backend(CUDA).allreduce([total]).wait()
            assert total == 4 and group._get_sequence_number_for_group() == 1


def test_ranks_that_no_launcher_started_are_one_job_by_their_store(job):
    @job(2)
    def _(rank):
        from fabricctl.job_list import Lister

        dist.all_reduce(torch.ones(1000))
        dist.barrier()
        (found,) = (each for each in Lister(None, None, False).take().jobs if each.tx_bytes)
        assert found.job.startswith("torch-") and found.ranks == 2 and found.tx_bytes >= 8000
        dist.barrier()


def test_being_installed_changes_nothing_for_gloo(job):
    @job(1, join=False)
    def _(rank, store):
        dist.Backend._plugins.pop("FAKE", None)  # torch's own, which has the effect that ours must not
        dist.init_process_group("cpu:gloo", store=store, rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo"
