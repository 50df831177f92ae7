"""Tensors as spans of bytes, and spans as tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor

from fabric_core.limits import MAX_MESSAGE
from fabric_core.native.memory import Memory, borrow
from nodefabric._collectives.schedule import EMPTY

# A tensor exports no buffer, and going through `Tensor.numpy()` would fix its storage's size for good,
# which FSDP needs to change. So its bytes are reached by address.
_Window = ctypes.c_char * MAX_MESSAGE


def check(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f'the "fabric" backend carries only CPU tensors, and this one is on {tensor.device}. '
            'Move it with .cpu(), or give its device a backend: init_process_group("cpu:fabric,cuda:nccl")'
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(
            'the "fabric" backend needs a plain dense tensor here; only all_reduce takes sparse ones'
        )


def _is_flat(tensor: Tensor) -> bool:
    """Whether its bytes are its elements, in order."""
    check(tensor)
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _span(tensor: Tensor) -> Memory:
    size = tensor.nbytes
    if not size:
        return EMPTY
    storage = tensor.untyped_storage()
    if not tensor.data_ptr() or storage.nbytes() < tensor.storage_offset() * tensor.itemsize + size:
        raise ValueError(f"the {type(tensor).__name__} holds no data of its own, or its storage was freed")
    return borrow(_Window.from_address(tensor.data_ptr()), True).part(0, size, storage)


def _flattened(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def source(tensor: Tensor) -> Memory:
    """The elements in order: the tensor's own bytes if it is contiguous, or else a copy."""
    return _span(tensor if _is_flat(tensor) else _flattened(tensor))


def view(memory: Memory, dtype: torch.dtype) -> Tensor:
    if not memory.size:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def same_type(tensors: Iterable[Tensor]) -> None:
    types = {tensor.dtype for tensor in tensors}
    if len(types) > 1:
        raise ValueError(f"the tensors must have one type, not {' and '.join(sorted(map(str, types)))}")


class Outputs:
    """The tensors that one operation writes. A tensor that is not contiguous gets a stand-in."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._stand_ins: list[tuple[Tensor, Tensor]] = []

    def target(self, tensor: Tensor) -> Memory:
        """Where to write the elements of `tensor`. It starts out holding them."""
        self.tensors.append(tensor)
        if _is_flat(tensor):
            return _span(tensor)
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError("cannot write to an expanded tensor, whose elements share memory; clone() it")
        self._stand_ins.append((tensor, _flattened(tensor)))
        return _span(self._stand_ins[-1][1])

    def settle(self) -> None:
        for tensor, stand_in in self._stand_ins:
            # Inference mode is per thread, and this thread may not be the caller's.
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(stand_in)
        self._stand_ins = []
