"""`ReduceOp` as a reduction on spans of bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from fabric_core.native.memory import Memory
from nodefabric._collectives.numeric import numeric
from nodefabric._collectives.schedule import Reduction
from nodefabric.torch._tensors import view

_OPERATIONS = {
    "SUM": "sum",
    "AVG": "sum",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}

# Torch reduces these two types, since NumPy has no bfloat16 and is slow at float16. NumPy reduces all other
# types, because it starts no threads of its own.
_HALVES = (torch.bfloat16, torch.float16)
_ON_HALVES: dict[str, Callable[..., object]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Operation(NamedTuple):
    reduction: Reduction
    dtype: torch.dtype
    averages: bool

    def conclude(self, result: Memory, ranks: int) -> None:
        if self.averages:
            view(result, self.dtype).div_(ranks)


def operation_for(op: Any, dtype: torch.dtype) -> Operation:
    """`op` is a `ReduceOp`, or one of its constants."""
    return _operation(getattr(op, "op", op).name, dtype)


@cache
def _operation(name: str, dtype: torch.dtype) -> Operation:
    if name not in _OPERATIONS:
        raise ValueError(f'the "fabric" backend has no ReduceOp.{name}; use one of {", ".join(_OPERATIONS)}')
    try:
        if name == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(dtype)
        if dtype in _HALVES:
            reduction = _on_halves(_ON_HALVES[_OPERATIONS[name]], dtype)
        else:
            reduction = numeric(_OPERATIONS[name], str(dtype).removeprefix("torch."))
    except (KeyError, TypeError):
        raise ValueError(f"ReduceOp.{name} is not defined for {dtype}") from None
    return Operation(reduction, dtype, name == "AVG")


def _on_halves(function: Callable[..., object], dtype: torch.dtype) -> Reduction:
    def combine(left: Memory, right: Memory) -> Memory:
        result = view(right, dtype)
        function(view(left, dtype), result, out=result)
        return right

    return Reduction(combine, dtype.itemsize, commutative=True)
