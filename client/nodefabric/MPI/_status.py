"""`Status`: what is known of a message once it is matched."""

from __future__ import annotations

from array import array
from typing import Any, Self

from fabric_core.native.memory import Memory, borrow
from nodefabric.MPI._constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from nodefabric.MPI._datatype import Datatype
from nodefabric.MPI._error_classes import SUCCESS
from nodefabric.MPI._predefined import BYTE

_SOURCE, _TAG, _ERROR, _SIZE, _CANCELLED = range(5)


class Status:
    """The source, tag and size of a message."""

    _fields: array[int]
    _words: Memory  # the same memory, which compiled code can fill without allocating

    def __new__(cls, status: Status | None = None) -> Self:
        if not (status is None or isinstance(status, Status)):
            raise TypeError(f"expected a Status, not {type(status).__name__}")
        self = object.__new__(cls)
        self._fields = array(
            "q", (ANY_SOURCE, ANY_TAG, SUCCESS, 0, False) if status is None else status._fields
        )
        self._words = borrow(self._fields, True)
        return self

    def _fill(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, size: int = 0, cancelled: bool = False
    ) -> None:
        fields = self._fields
        fields[_SOURCE], fields[_TAG], fields[_ERROR] = source, tag, SUCCESS
        fields[_SIZE], fields[_CANCELLED] = size, cancelled

    def Get_source(self) -> int:
        return self._fields[_SOURCE]

    def Set_source(self, source: int) -> None:
        self._fields[_SOURCE] = source

    def Get_tag(self) -> int:
        return self._fields[_TAG]

    def Set_tag(self, tag: int) -> None:
        self._fields[_TAG] = tag

    def Get_error(self) -> int:
        return self._fields[_ERROR]

    def Set_error(self, error: int) -> None:
        self._fields[_ERROR] = error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        if datatype.Get_size() == 0:
            return 0
        count, rest = divmod(self._fields[_SIZE], datatype.Get_size())
        return UNDEFINED if rest else count

    def Get_elements(self, datatype: Datatype) -> int:
        elements = datatype._live.elements_in(self._fields[_SIZE])
        return UNDEFINED if elements < 0 else elements

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self._fields[_SIZE] = datatype._live.size_of(count)

    def Is_cancelled(self) -> bool:
        return bool(self._fields[_CANCELLED])

    def Set_cancelled(self, flag: bool) -> None:
        self._fields[_CANCELLED] = bool(flag)

    source = property(Get_source, Set_source)
    tag = property(Get_tag, Set_tag)
    error = property(Get_error, Set_error)
    count = property(Get_count, lambda self, count: self.Set_elements(BYTE, count))
    cancelled = property(Is_cancelled, Set_cancelled)

    def tomemory(self) -> memoryview:
        return memoryview(self._fields)

    def py2f(self) -> list[int]:
        return list(self._fields)

    @classmethod
    def f2py(cls, arg: list[int]) -> Self:
        status = cls()
        status.tomemory()[:] = array("q", arg)
        return status

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Status) and self._fields == other._fields

    def __repr__(self) -> str:
        return f"<MPI.Status source={self.source} tag={self.tag} count={self.count} error={self.error}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).f2py, (self.py2f(),)
