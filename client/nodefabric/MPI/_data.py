# compile: cython
"""A message in the program's memory: a count of items of a datatype, at an address."""

from __future__ import annotations

from typing import Any, Final

from fabric_core.native.memory import Memory, allocate
from nodefabric.MPI._error_classes import ERR_BUFFER, ERR_COUNT
from nodefabric.MPI._errors import Error
from nodefabric.MPI._raw import Region, exports_buffer
from nodefabric.MPI._typemap import MAX_SPAN, Typemap

LOWEST_ADDRESS: Final = 4096


class Data:
    """Contiguous data is sent and received in place. Other data is packed by its datatype's copy plan."""

    def __init__(self, region: Region, offset: int, count: int, typemap: Typemap) -> None:
        self.region = region
        self.typemap = typemap
        self.count = 0
        self.address = 0
        self.size = 0
        self.contiguous = False
        self._check_span(offset, count)
        self._measure(offset, count)

    def _check_span(self, offset: float, count: float) -> None:
        """Computes in floats, since compiled integers would wrap around."""
        if count < 0:
            raise ValueError(f"a message cannot have {count:.0f} items")
        if count * max(self.typemap.extent, -self.typemap.extent, self.typemap.size) + abs(offset) > MAX_SPAN:
            raise Error(ERR_COUNT, f"{count:.0f} items at byte {offset:.0f} are more than any memory holds")

    def _measure(self, offset: int, count: int) -> None:
        self.count = count
        self.address = self.region.address + offset
        self.size = count * self.typemap.size
        self.contiguous = self.typemap.is_contiguous(count)

    def check_bounds(self) -> Data:
        """Refuse items that lie outside the buffer, and outside the array that it is a view of."""
        if self.size == 0:
            return self
        reach: int = (self.count - 1) * self.typemap.extent
        low: int = self.address + self.typemap.true_lb + min(reach, 0)
        high: int = self.address + self.typemap.true_ub + max(reach, 0)
        if self.region.obj is None:
            self._check_absolute(low)
        elif not (_holds(self.region, low, high) or _holds(_whole(self.region), low, high)):
            low, high = low - self.region.address, high - self.region.address
            raise Error(
                ERR_BUFFER, f"the message covers bytes {low} to {high} of a buffer of {self.region.nbytes}"
            )
        return self

    def _check_absolute(self, low: int) -> None:
        if low < LOWEST_ADDRESS:
            raise ValueError("a message with no buffer needs a datatype of absolute addresses, or no items")
        if not self.typemap.plan.reaches(
            self.address, self.count, self.typemap.extent, not self.region.readonly
        ):
            raise Error(
                ERR_BUFFER, "the message has no buffer, and its addresses are not all of usable memory"
            )

    def receive_buffer(self) -> Memory:
        """The memory to receive the message into. Call `finish_receive` afterwards."""
        if self.contiguous:
            return self.region.span(self.address + self.typemap.true_lb, self.size)
        return allocate(self.size)

    def packed(self) -> Memory:
        memory = self.receive_buffer()
        if not self.contiguous:
            self._copy(memory, True)
        return memory

    def copied(self) -> Memory:
        """A copy of the packed bytes, even if the data is contiguous."""
        memory = allocate(self.size)
        self._copy(memory, True)
        return memory

    def finish_receive(self, received: Memory) -> None:
        """Unpack `received` if need be. It is `receive_buffer()` or `packed()`, or a prefix of either."""
        if not self.contiguous:
            self._copy(received, False)

    def unpack(self, packed: Memory) -> None:
        self._copy(packed, False)

    def _copy(self, packed: Memory, packing: bool) -> None:
        self.typemap.plan.copy(self.address, self.count, self.typemap.extent, packed, packing)


def _holds(region: Region, low: int, high: int) -> bool:
    return region.address <= low and high <= region.address + region.nbytes


def _whole(region: Region) -> Region:
    """The array behind a view. Programs name a column or a halo by a view of its first element."""
    owner: Any = region.obj
    while True:
        behind: Any = getattr(owner, "base", getattr(owner, "obj", None))
        if not exports_buffer(behind):
            break
        owner = behind
    if owner is region.obj:
        return region
    whole = Region()
    whole.lend(owner, False, False)
    return whole
