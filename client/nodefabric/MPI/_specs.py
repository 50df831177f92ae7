# compile: cython
"""Reads the ways in which a program may describe a message: `array`, `[array, count, datatype]` and so on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric.MPI._basic_types import PREDEFINED, typemap_of
from nodefabric.MPI._buffer import BOTTOM, IN_PLACE, acquire
from nodefabric.MPI._data import Data
from nodefabric.MPI._error_classes import ERR_BUFFER, ERR_TYPE
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._raw import HandleBase, Region, exports_buffer, lent, plain_format
from nodefabric.MPI._typemap import Typemap

_inferred: dict[bytes | None, Typemap] = {None: PREDEFINED["BYTE"]}


class Spec:
    """A parsed message description. Counts and displacements are as the program gave them, or None."""

    def __init__(self, spec: Any, writable: bool) -> None:
        self.counts: Any = None
        self.displacements: Any = None
        datatype: Any = None
        if isinstance(spec, (list, tuple)):
            datatype = self._take_apart(spec)
            spec = spec[0]
        self.region: Region = region_of(spec, writable, datatype is None)
        self.typemap: Typemap = _infer(self.region.code) if datatype is None else _named(datatype, self)

    def _take_apart(self, spec: Any) -> Any:
        """Returns the datatype."""
        length: int = len(spec)
        if not 2 <= length <= 4:
            raise ValueError(
                f"a message is [buffer, count, displacement, datatype] or a part of that, not {length} items"
            )
        datatype: Any = spec[length - 1]
        if length == 4 or datatype is None or isinstance(datatype, (Handle, str)):
            length -= 1
        else:
            datatype = None
        if length == 3:
            self.counts, self.displacements = spec[1], spec[2]
        elif length == 2 and isinstance(spec[1], tuple) and len(spec[1]) == 2:
            self.counts, self.displacements = spec[1]
        elif length == 2:
            self.counts = spec[1]
        return datatype

    def items(self, offset: int) -> int:
        """How many items fill the buffer from `offset` on."""
        size: int = self.region.nbytes - offset
        extent: int = self.typemap.extent
        if size and (extent <= 0 or size % extent):
            raise ValueError(f"{size} bytes are no whole number of items of {extent} bytes; give a count")
        return size // extent if size else 0

    def data(self, blocks: int) -> Data:
        """The message, unchecked. A count that the program gave is that of each of `blocks` blocks."""
        offset: int = 0
        if self.displacements is not None:
            offset = index(self.displacements) * self.typemap.extent
            if self.displacements and not 0 < offset <= self.region.nbytes:
                raise ValueError(f"the displacement {self.displacements} is outside the buffer")
        if self.counts is not None:
            return Data(self.region, offset, index(self.counts) * blocks, self.typemap)
        count: int = self.items(offset)
        if count and (blocks == 0 or count % blocks):
            raise ValueError(f"{count} items cannot be shared equally among {blocks} ranks")
        return Data(self.region, offset, count, self.typemap)


def region_of(exporter: object, writable: bool, typed: bool) -> Region:
    region = Region()
    if exporter is IN_PLACE:
        raise Error(ERR_BUFFER, "IN_PLACE is not allowed for this buffer on this rank")
    if exporter is None or exporter is BOTTOM:
        region.point(0, 0, not writable, None)
    elif exports_buffer(exporter):
        region.lend(exporter, writable, typed)
    else:
        acquire(region, exporter, writable, typed)
    return region


def _infer(code: Any) -> Typemap:
    typemap: Typemap | None = _inferred.get(code)
    if typemap is None:
        typemap = _inferred[code] = typemap_of(code.decode())
    return typemap


def _named(datatype: Any, spec: Spec | None) -> Typemap:
    if isinstance(datatype, str):
        return typemap_of(datatype)
    if not isinstance(datatype, Handle) or datatype._kind != "datatype":
        raise TypeError(f"expected a datatype or a type code, not {type(datatype).__name__}")
    if datatype._state is None and spec is not None and (spec.counts is None or spec.displacements):
        raise ValueError("the items of a null datatype cannot be counted")
    typemap: Typemap = datatype._live
    if not typemap.committed:
        raise Error(ERR_TYPE, "the datatype is not committed, or was freed; call Commit() before using it")
    return typemap


def message(spec: Any, writable: bool, blocks: int = 1) -> Data:
    """One message, or `blocks` equal ones in a row."""
    return Spec(spec, writable).data(blocks).check_bounds()


def plain_bytes(spec: Any, writable: bool) -> Memory | None:
    """The bytes of an array of numbers, given alone or with a predefined datatype and perhaps a count.

    This is the commonest message, and needs no `Data`. Any other description, valid or not, gives None.
    """
    if type(spec) is not list and type(spec) is not tuple:
        memory = lent(spec, writable)
        return memory if memory is not None and plain_format(memory) else None
    length: int = len(spec)
    typemap = _basic(spec[length - 1]) if 2 <= length <= 3 else None
    memory = None if typemap is None else lent(spec[0], writable)
    if typemap is None or memory is None:
        return None
    if length == 2:
        return None if memory.size % typemap.size else memory
    if type(spec[1]) is not int or not 0 <= spec[1] <= memory.size // typemap.size:
        return None
    return memory.part(0, spec[1] * typemap.size)


def item_type(spec: Any, memory: Memory) -> int:
    """A number that identifies the datatype of a message that `plain_bytes` has accepted."""
    return (
        id(_basic(spec[len(spec) - 1])) if type(spec) is list or type(spec) is tuple else plain_format(memory)
    )


def _basic(datatype: object) -> Typemap | None:
    handle: HandleBase | None = datatype if isinstance(datatype, HandleBase) else None
    typemap: Typemap | None = handle._state if handle is not None and type(handle._state) is Typemap else None
    return typemap if typemap is not None and typemap.unit is typemap and not typemap.parts else None


def sendable(spec: Any) -> Memory:
    """The packed bytes of one message."""
    memory = plain_bytes(spec, False)
    return message(spec, False).packed() if memory is None else memory


def receivable(spec: Any) -> Data:
    """A receive's count is only a limit, so one that overstates the buffer is cut down to it."""
    data = Spec(spec, True).data(1)
    typemap = data.typemap
    if (
        typemap.unit is typemap
        and data.region.obj is not None
        and getattr(data.region.obj, "base", None) is None
    ):
        offset: int = data.address - data.region.address
        if offset + data.count * typemap.extent > data.region.nbytes:
            data = Data(data.region, offset, (data.region.nbytes - offset) // typemap.extent, typemap)
    return data.check_bounds()


def vector(spec: Any, writable: bool, blocks: int) -> list[Data]:
    """The blocks of a `v` collective, each with its own count and displacement."""
    parsed = Spec(spec, writable)
    if parsed.counts is None:
        total: int = parsed.items(0)
        counts = [total // blocks + (block < total % blocks) for block in range(blocks)]
    else:
        counts = _numbers(parsed.counts, blocks, "counts")
    if parsed.region.obj is None and parsed.typemap.true_lb <= 0 and any(counts):
        raise ValueError(f"this rank needs a buffer for the {sum(counts)} items of its blocks, not None")
    if parsed.displacements is None:
        starts = list(accumulate(counts, initial=0))
    elif _is_number(parsed.displacements):
        starts = [block * index(parsed.displacements) for block in range(blocks)]
    else:
        starts = _numbers(parsed.displacements, blocks, "displacements")
    return [
        Data(
            parsed.region, starts[block] * parsed.typemap.extent, counts[block], parsed.typemap
        ).check_bounds()
        for block in range(blocks)
    ]


def assorted(spec: Sequence[Any], writable: bool, blocks: int) -> list[Data]:
    """The blocks of a `w` collective: each has its own datatype too, and displacements are in bytes."""
    if not 2 <= len(spec) <= 4:
        raise ValueError("a message for a w collective is [buffer, counts, displacements, datatypes]")
    counts, offsets = (None, None) if len(spec) == 2 else spec[1] if len(spec) == 3 else spec[1:3]
    region = region_of(spec[0], writable, False)
    if spec[0] is BOTTOM and (counts is None or offsets is None):
        raise ValueError("a message at BOTTOM needs both counts and displacements")
    if len(spec[-1]) != blocks:
        raise ValueError(f"expected {blocks} datatypes, not {len(spec[-1])}")
    typemaps = [_named(datatype, None) for datatype in spec[-1]]
    counts = _numbers(1 if counts is None else counts, blocks, "counts")
    if offsets is None:
        offsets = list(
            accumulate([counts[block] * typemaps[block].extent for block in range(blocks)], initial=0)
        )
    else:
        offsets = _numbers(offsets, blocks, "displacements")
    return [
        Data(region, offsets[block], counts[block], typemaps[block]).check_bounds() for block in range(blocks)
    ]


def _is_number(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and hasattr(value, "__index__")


def _numbers(given: Any, blocks: int, what: str) -> list[int]:
    """One number for each block, from a sequence or from a single number for all."""
    if _is_number(given):
        return [index(given)] * blocks
    if len(given) != blocks:
        raise ValueError(f"expected {blocks} {what}, one for each rank, not {len(given)}")
    return [index(number) for number in given]
