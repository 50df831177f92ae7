from typing import final

@final
class Memory:
    """A span of raw memory. An access outside it raises `IndexError`. Words are signed and 64 bits wide."""

    is_region: bool  # it holds a client's `alloc()` blocks, and all of it is charged to the user

    @property
    def size(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def address(self) -> int: ...
    def is_heap(self) -> bool:
        """Whether it owns an allocation, rather than viewing a mapping or another object."""
    def get(self, offset: int) -> int:
        """Read a little-endian word, aligned or not."""
    def put(self, offset: int, value: int) -> int: ...
    def put4(self, offset: int, a: int, b: int, c: int, d: int) -> int: ...
    def acquire(self, offset: int) -> int:
        """Read an aligned word, and see all that its writer wrote before it."""
    def publish(self, offset: int, value: int) -> int:
        """Write an aligned word after all earlier writes."""
    def exchange(self, offset: int, value: int) -> int:
        """Swap an aligned word atomically. Only a `fence` keeps a later `acquire` from passing it."""
    def copy(self, offset: int, source: Memory, start: int, length: int) -> int:
        """Copy bytes in. The spans may overlap."""
    def clone(self, offset: int, length: int) -> Memory: ...
    def part(self, offset: int, length: int, keep: object = None) -> Memory:
        """A span of the same bytes, which keeps this memory and `keep` alive."""
    def read(self, offset: int, length: int) -> bytes: ...

def allocate(size: int) -> Memory:
    """Private memory, 16-byte aligned and not cleared."""

def zeroed(size: int) -> Memory: ...
def borrow(buffer: object, writable: bool = False) -> Memory:
    """The bytes of a C-contiguous buffer, which stays locked while the result lives."""

def fence() -> int:
    """Order earlier writes before later reads."""
