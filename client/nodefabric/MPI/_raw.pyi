from typing import Any, final

from fabric_core.native.memory import Memory

def exports_buffer(candidate: object) -> bool: ...
def lent(exporter: object, writable: bool) -> Memory | None:
    """The bytes of an array in C or Fortran order. None for a `Region`, or an object with no buffer."""

def plain_format(loan: Memory) -> int:
    """A number below 2**16 for the type of a `lent` array's items, if they are native numbers; or else 0."""

def accessible(address: int, nbytes: int, writable: bool) -> bool:
    """Whether this process may read all those bytes, or write them."""

class SessionBase:
    """The part of the session that compiled code reads in every call."""

    finalized: bool

class HandleBase:
    """The base of handles, whose state compiled code reads directly."""

    _state: Any

def new_handle(kind: type[HandleBase], state: object) -> Any:
    """A new handle, made without a call to `__new__`."""

class Region:
    """Contiguous bytes, and the object that keeps them alive. At first it is empty."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def obj(self) -> object: ...
    @property
    def code(self) -> bytes:
        """The type of its items, as the `struct` module or NumPy spells it."""
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def lend(self, exporter: object, writable: bool, typed: bool) -> int:
        """Point at the buffer of `exporter`, in C or Fortran order. With `typed`, also read its `code`."""
    def point(self, address: int, nbytes: int, readonly: bool, obj: object, code: bytes = b"B") -> int: ...
    def span(self, address: int, nbytes: int) -> Memory:
        """The bytes at `address`, unchecked. They keep the region's present memory alive."""

@final
class CopyPlan:
    """How to copy one item of a datatype. Each step is (offset, count, stride, body).

    A body is another plan, or the length of a block, which is never 0.
    """

    def __init__(self, steps: list[tuple[int, int, int, int | CopyPlan]]) -> None: ...
    def copy(self, address: int, count: int, extent: int, packed: Memory, packing: bool) -> int:
        """Copy `count` items to or from `packed`, or as much of them as it holds."""
    def reaches(self, address: int, count: int, extent: int, writable: bool) -> bool:
        """Whether every block of `count` items is `accessible`."""
