"""`MPI.buffer`, special addresses such as `IN_PLACE`, and the calls that allocate and address memory."""

from __future__ import annotations

import operator
from typing import Any, ClassVar, NoReturn, Self

from fabric_core.native.memory import allocate, zeroed
from nodefabric.MPI._info import INFO_NULL, Info
from nodefabric.MPI._raw import Region, accessible, exports_buffer
from nodefabric.MPI._session import session


def acquire(region: Region, exporter: object, writable: bool, typed: bool = False) -> None:
    """Point `region` at the memory of any kind of array."""
    if exports_buffer(exporter):
        region.lend(exporter, writable, typed)
    else:
        from nodefabric.MPI._foreign import adopt  # brings in ctypes

        adopt(region, exporter, writable)


class buffer(Region):
    """Bytes at an address, as a sequence."""

    format, itemsize = "B", 1

    def __init__(self, *buf: object) -> None:
        if buf:
            acquire(self, *buf, writable=False)  # type: ignore[misc, arg-type]

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        _check_size(nbytes)
        return cls(zeroed(nbytes) if clear else allocate(nbytes))

    @classmethod
    def frombuffer(cls, obj: object, readonly: bool = False) -> Self:
        self = cls()
        acquire(self, obj, not readonly)
        self.point(self.address, self.nbytes, readonly, self.obj)
        return self

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        _check_size(nbytes)
        if not accessible(address, nbytes, False):
            raise ValueError(f"this process cannot read {nbytes} bytes at address {address:#x}")
        self = cls()
        self.point(address, nbytes, readonly or not accessible(address, nbytes, True), None)
        return self

    def cast(self, format: Any, shape: list[int] | tuple[int, ...] | None = None) -> memoryview:
        view: memoryview = self._view().cast(format) if shape is None else self._view().cast(format, shape)
        return view

    def tobytes(self, order: str | None = None) -> bytes:
        return bytes(self._view())

    def toreadonly(self) -> Self:
        twin = self.frombuffer(self if self.obj is None or not exports_buffer(self.obj) else self.obj, True)
        twin.point(self.address, self.nbytes, True, twin.obj)
        return twin

    def release(self) -> None:
        self.point(0, 0, False, None)

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, index: int | slice) -> Any:
        return buffer(self._part(index)) if isinstance(index, slice) else self._view()[operator.index(index)]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if not isinstance(index, slice):
            self._view()[operator.index(index)] = value
        elif isinstance(value, int):
            self._part(index)[:] = bytes([value]) * len(self._part(index))
        else:
            self._part(index)[:] = memoryview(buffer(value))

    def __delitem__(self, index: int | slice) -> NoReturn:
        raise NotImplementedError("a buffer cannot change its size")

    def _view(self) -> memoryview:
        """View a second `buffer` of these bytes, since one that was viewed never releases its memory."""
        return memoryview(buffer(self))

    def _part(self, index: slice) -> memoryview:
        if index.step not in (None, 1):
            raise IndexError("a slice of a buffer cannot have a step")
        return self._view()[index]


def _check_size(nbytes: int) -> None:
    if nbytes < 0:
        raise ValueError(f"a buffer cannot have {nbytes} bytes")


class SpecialAddress(Region):
    """A constant that a program passes instead of a buffer. It holds no bytes."""

    _name: ClassVar[str]
    _address: ClassVar[int]

    def __init__(self) -> None:
        self.point(self._address, 0, False, None)

    def __index__(self) -> int:
        return self._address

    def __bool__(self) -> bool:
        return self._address != 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | SpecialAddress) and int(other) == self._address

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return self._name

    __reduce__ = __repr__


class BottomType(SpecialAddress):
    _name, _address = "BOTTOM", 0


class InPlaceType(SpecialAddress):
    _name, _address = "IN_PLACE", 1


class BufferAutomaticType(SpecialAddress):
    _name, _address = "BUFFER_AUTOMATIC", 2


BOTTOM, IN_PLACE, BUFFER_AUTOMATIC = BottomType(), InPlaceType(), BufferAutomaticType()


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    """Shared memory, which large messages leave and enter without a copy."""
    return buffer(session.endpoint.alloc(size)) if session.initialized else buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    """The memory outlasts this call for as long as an operation or a view may still use it."""
    mem.release()


def Get_address(location: object) -> int:
    return 0 if location is None else buffer(location).address


def Aint_add(base: int, disp: int) -> int:
    return base + disp


def Aint_diff(addr1: int, addr2: int) -> int:
    return addr1 - addr2
