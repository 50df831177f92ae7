"""The process group. Like torch's own, it hands each call to the backend of the tensors' device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Final

import torch
from torch.distributed import PrefixStore, ProcessGroup, Store

from nodefabric.torch import _c10d
from nodefabric.torch._backend import NAME, FabricBackend
from nodefabric.torch._uncompiled import uncompiled

CPU: Final = torch.device("cpu")


def create_group(store: Store, rank: int, size: int, timeout: timedelta) -> FabricGroup:
    _c10d.extend_torch_for(FabricGroup)
    others = _c10d.group_of_other_devices()
    return FabricGroup(FabricBackend(store, rank, size, timeout), others)


def _device(argument: Any) -> torch.device | None:
    """The device of a tensor, of the first tensor in a list, or of a barrier's options."""
    while isinstance(argument, (list, tuple)) and argument:
        argument = argument[0]
    return getattr(argument, "device", None)


def _routed(name: str) -> Callable[..., Any]:
    def call(self: FabricGroup, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        if self._others is not None:
            device = next(filter(None, map(_device, (*args, *kwargs.values()))), CPU)
            backend = self._others if device.type in self._other_devices else backend
        return getattr(backend, name)(*args, **kwargs)

    return call


@uncompiled
class FabricGroup(ProcessGroup):
    """CPU tensors go to the fabric. `others` takes the devices that have backends of their own."""

    def __init__(self, backend: FabricBackend, others: ProcessGroup | None) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend = backend
        self._others = others
        self._other_devices = {device.type for device in others._device_types} if others else set()
        self._name = self._description = ""
        if others is not None:
            self.bound_device_id = others.bound_device_id
            _c10d.adopt_backends(self, others)

    barrier = _routed("barrier")
    broadcast = _routed("broadcast")
    allreduce = _routed("allreduce")
    allreduce_coalesced = _routed("allreduce_coalesced")
    reduce = _routed("reduce")
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    all_gather_single = _allgather_base = _routed("all_gather_single")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _routed("all_gather_single_coalesced")
    gather = _routed("gather")
    scatter = _routed("scatter")
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _routed("reduce_scatter_single")
    reduce_scatter_single_coalesced = _routed("reduce_scatter_single_coalesced")
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall = _routed("alltoall")
    all_to_all_single = alltoall_base = _routed("all_to_all_single")
    send = _routed("send")
    recv = _routed("recv")
    recv_anysource = _routed("recv_anysource")

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._backend.monitored_barrier(timeout, wait_all_ranks)

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU, *super()._device_types]

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend if torch.device(device).type == "cpu" else super()._get_backend(device)

    def coalesces_on(self, device: torch.device) -> bool:
        return device.type in self._other_devices and bool(self._get_backend(device).supports_coalescing)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> ProcessGroup | None:
        """Every rank calls it, and those that are not among `ranks` get None."""
        name = group_name or f"{self._name}:split:{list(ranks)}"
        wanted = [device for device in device_types or self._device_types if device != CPU]
        group = None
        if self._others is not None and wanted:
            group = self._others.split_group(ranks, timeout, opts, name, group_desc, wanted)
        if self.rank() not in ranks or (device_types and CPU not in device_types):
            return group
        store, limit = PrefixStore(name, self._backend.store), timeout or self._backend.timeout
        group = FabricGroup(FabricBackend(store, ranks.index(self.rank()), len(ranks), limit), group)
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)
        if self._others is not None:
            self._others.set_timeout(timeout)

    def shutdown(self) -> None:
        self._backend.shutdown()
        if self._others is not None:
            self._others.shutdown()

    def abort(self) -> None:
        self._backend.abort()
        if self._others is not None:
            self._others.abort()

    def get_group_store(self) -> Store:
        return self._backend.store

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    # Torch's C++ calls these.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._backend.set_group_name(name)
        if self._others is not None:
            self._others._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if self._others is not None:
            self._others._set_group_desc(description)
