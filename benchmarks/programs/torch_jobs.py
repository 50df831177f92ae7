"""A rank that runs the jobs named on its input. Rank 0 prints each one's time and digest."""

import functools
import hashlib
import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import nodefabric.torch  # noqa: F401

FIRST_NIC = os.environ["GLOO_SOCKET_IFNAME"]


@functools.cache
def group_of(backend, nics):
    if backend == "fabric":
        return dist.group.WORLD
    os.environ["GLOO_SOCKET_IFNAME"] = nics or FIRST_NIC
    return dist.new_group(backend=backend)


def train(group, width, batch, steps, **options):
    """DistributedDataParallel on four square layers. The digest is of every rank's weights."""
    torch.manual_seed(dist.get_rank())
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(-2, steps):  # the buckets are laid out anew after the first step
        if not step:
            dist.barrier(group)
            start = time.perf_counter()
        inputs = torch.randn(batch, width)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.roll(1, 1)).backward()
        optimizer.step()
    seconds = (time.perf_counter() - start) / steps
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digests = [None] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(weights).hexdigest())
    return seconds, digests


def all_reduce(group, size, count):
    tensor = torch.zeros(size // 4)
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter() - start) / count, None


if __name__ == "__main__":
    dist.init_process_group("fabric")
    for line in sys.stdin:
        job, arguments = json.loads(line)
        group = group_of(arguments.pop("backend"), arguments.pop("nics", None))
        result = globals()[job](group, **arguments)
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()
