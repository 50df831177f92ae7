"""The layouts of a part of an n-dimensional array: a subarray, or one rank's share of a distributed one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nodefabric.MPI._constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_F,
)
from nodefabric.MPI._error_classes import ERR_ARG
from nodefabric.MPI._errors import Error
from nodefabric.MPI._typemap import Typemap, repeated, resized

Numbers = Sequence[int]


def subarray(item: Typemap, sizes: Numbers, subsizes: Numbers, starts: Numbers, order: int) -> Typemap:
    for size, length, start in _fastest_first(order, sizes, subsizes, starts):
        if not 0 <= start <= start + length <= size:
            raise Error(ERR_ARG, f"{length} items from {start} on do not fit in a dimension of {size}")
        item = resized(repeated(item, length, item.extent, start * item.extent), 0, size * item.extent)
    return item


def distributed(
    item: Typemap,
    size: int,
    rank: int,
    gsizes: Numbers,
    distribs: Numbers,
    dargs: Numbers,
    psizes: Numbers,
    order: int,
) -> Typemap:
    if math.prod(psizes) != size or min(psizes, default=0) < 1 or not 0 <= rank < size:
        raise Error(ERR_ARG, f"there is no rank {rank} of {size} in a grid of {list(psizes)}")
    coordinates = [rank // math.prod(psizes[axis + 1 :]) % ranks for axis, ranks in enumerate(psizes)]
    for length, how, darg, ranks, position in _fastest_first(
        order, gsizes, distribs, dargs, psizes, coordinates
    ):
        block = _block_length(length, how, darg, ranks)
        first, cycle = position * block, ranks * block
        whole = len(range(first, length - block + 1, cycle))
        rest = first + whole * cycle
        share = Typemap()
        share.add(repeated(item, block, item.extent), first * item.extent, whole, cycle * item.extent)
        share.add(item, rest * item.extent, max(length - rest, 0), item.extent)
        item = resized(share.seal(), 0, length * item.extent)
    return item


def _block_length(length: int, how: int, darg: int, ranks: int) -> int:
    """Every distribution is treated as block-cyclic. This gives the length of its blocks."""
    defaults = {DISTRIBUTE_BLOCK: -(-length // ranks), DISTRIBUTE_CYCLIC: 1, DISTRIBUTE_NONE: length}
    if how not in defaults:
        raise Error(ERR_ARG, f"{how} is none of DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC and DISTRIBUTE_NONE")
    block = defaults[how] if darg == DISTRIBUTE_DFLT_DARG or how == DISTRIBUTE_NONE else darg
    if block < 1 or (how == DISTRIBUTE_BLOCK and block * ranks < length):
        raise Error(ERR_ARG, f"blocks of {block} on {ranks} ranks do not cover a dimension of {length}")
    return block


def _fastest_first(order: int, *columns: Numbers) -> list[tuple[int, ...]]:
    if order not in (ORDER_C, ORDER_F):
        raise Error(ERR_ARG, f"the order {order} is neither ORDER_C nor ORDER_F")
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"each list needs one entry for each of the {len(columns[0])} dimensions")
    if not columns[0]:
        raise Error(ERR_ARG, "an array needs at least one dimension")
    return list(zip(*columns, strict=True))[:: -1 if order == ORDER_C else 1]
