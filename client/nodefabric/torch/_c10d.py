"""Everything that depends on the private parts of `torch.distributed`.

Torch lets Python code implement a whole process group, but not one backend of a group that has several.
Nothing here runs in a process that makes no "fabric" group.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from nodefabric.torch._backend import NAME


def group_of_other_devices() -> ProcessGroup | None:
    """For a group such as "cpu:fabric,cuda:nccl" that torch is making, a plain group of the other backends.

    Torch does not tell us about those backends, and stops creating them once we return a whole group. So we
    read the arguments of torch's call from the stack, and repeat the call for the backends not yet created.
    """
    helper, frame = c10d._new_process_group_helper, inspect.currentframe()
    while frame is not None and frame.f_code is not helper.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    call = frame.f_locals
    group = call["pg"]
    made = {device.type for device in group._device_types}
    missing = [
        f"{device}:{backend}"
        for device, backend in call["backend_config"].get_device_backend_map().items()
        if backend != NAME and device not in made and _can_start(backend)
    ]
    if missing:
        arguments = {name: call[name] for name in inspect.signature(helper).parameters}
        # Torch's outer call binds the device and registers the name for the whole group.
        rest, _ = helper(**arguments | {"backend": ",".join(missing), "device_id": None})
        _unregister(rest)
        adopt_backends(group, rest)
    return group if group._device_types else None


def _can_start(backend: str) -> bool:
    """NCCL is skipped where there is no GPU, so that one backend string serves every machine."""
    return backend != dist.Backend.NCCL or bool(torch.cuda.is_available())


def _unregister(group: ProcessGroup) -> None:
    world = c10d._world
    c10d._unregister_process_group(world.pg_names.pop(group))
    del world.pg_map[group], world.pg_backend_config[group]
    for tag in ("", world.pg_to_tag.pop(group)):
        world.tags_to_pg[tag] = [other for other in world.tags_to_pg.get(tag, ()) if other is not group]


def adopt_backends(group: ProcessGroup, donor: ProcessGroup) -> None:
    for device in donor._device_types:
        backend = donor._get_backend(device)
        kind = dist.Backend.backend_type_map.get(backend.name(), ProcessGroup.BackendType.CUSTOM)
        group._register_backend(device, kind, backend)
        if kind == ProcessGroup.BackendType.NCCL:
            group._set_default_backend(kind)


def _divert(name: str, ours: Callable[..., Any]) -> None:
    """Have `torch.distributed.NAME` try `ours` first, which declines with `NotImplemented`."""
    theirs = getattr(c10d, name)

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    for module in (dist, c10d):
        setattr(module, name, either)


@functools.cache
def extend_torch_for(kind: type[ProcessGroup]) -> None:
    """Make two of torch's functions accept groups of type `kind`. Other groups go to the originals."""

    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        """Torch 2.13 refuses every backend but the one named "gloo"."""
        if not isinstance(group := dist.group.WORLD if group is None else group, kind):
            return NotImplemented
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return group.monitored_barrier(limit, wait_all_ranks)

    def batch_isend_irecv(p2p_op_list: Sequence[Any]) -> Any:
        """Torch batches the operations only for its own type of group. Unbatched, NCCL's may deadlock."""
        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if not (isinstance(group, kind) and group.coalesces_on(device)):
            return NotImplemented
        with c10d._coalescing_manager(group, device, async_ops=True) as batch:
            for each in p2p_op_list:
                peer = {"group_dst" if each.op is dist.isend else "group_src": each.group_peer}
                each.op(each.tensor, group=group, tag=each.tag, **peer)
        return batch.works

    _divert("monitored_barrier", monitored_barrier)
    _divert("batch_isend_irecv", batch_isend_irecv)
