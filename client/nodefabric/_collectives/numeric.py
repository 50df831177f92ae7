"""Reductions on arrays of numbers: the usual ones by the core, and the rest by NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from fabric_core.native.memory import Memory
from nodefabric._collectives.schedule import Reduction
from nodefabric._libnf.core import Reducer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# Each operation's ufunc, and the kinds of number that it takes.
OPERATIONS = {
    "sum": ("add", "biufc"),
    "prod": ("multiply", "biufc"),
    "max": ("maximum", "biuf"),
    "min": ("minimum", "biuf"),
    "land": ("logical_and", "biu"),
    "lor": ("logical_or", "biu"),
    "lxor": ("logical_xor", "biu"),
    "band": ("bitwise_and", "biu"),
    "bor": ("bitwise_or", "biu"),
    "bxor": ("bitwise_xor", "biu"),
}


@cache
def numeric(operation: str, dtype: DTypeLike) -> Reduction:
    """One of `OPERATIONS`, element by element."""
    import numpy

    if operation not in OPERATIONS:
        raise ValueError(f"unknown operation {operation!r}; use one of {', '.join(OPERATIONS)}")
    name, kinds = OPERATIONS[operation]
    element = numpy.dtype(dtype)
    if element.kind not in kinds:
        raise TypeError(f"the operation {operation!r} is not defined for {element}")
    if element.isnative and (reducer := Reducer.find(operation, f"{element.kind}{element.itemsize}")):
        return Reduction(reducer, element.itemsize, commutative=True)
    ufunc = getattr(numpy, name)
    view: Callable[[Memory, DTypeLike], object] = numpy.frombuffer  # type: ignore[assignment]

    @numpy.errstate(all="ignore")  # overflow gives infinity, not an error on whichever rank met it
    def combine(left: Memory, right: Memory) -> Memory:
        result = view(right, element)
        ufunc(view(left, element), result, out=result)
        return right

    return Reduction(combine, element.itemsize, commutative=True)
