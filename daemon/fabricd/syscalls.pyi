from typing import final

from fabric_core.native.memory import Memory

@final
class Poller:
    """An epoll set with a timer in it. After `poll`, events are read by index."""

    @property
    def fd(self) -> int: ...
    @property
    def timer(self) -> int: ...
    def watch(self, fd: int, known: bool, writable: bool, edge: bool) -> int: ...
    def unwatch(self, fd: int) -> int: ...
    def poll(self, wait: bool) -> int:
        """Return the number of events. With `wait`, sleep until there is one or a signal comes."""
    def ready(self, index: int) -> int:
        """The event's descriptor."""
    def readable(self, index: int) -> bool: ...
    def writable(self, index: int) -> bool: ...
    def set_timer(self, when: int) -> int: ...

@final
class Gather:
    """Spans of memory on their way to a socket. The caller keeps them alive."""

    @property
    def size(self) -> int: ...
    def full(self) -> bool:
        """Whether two more spans might not fit."""
    def add(self, memory: Memory, start: int, length: int) -> int: ...
    def send(self, fd: int) -> int:
        """Write what the socket takes now, and keep the rest."""
    def take(self) -> Memory:
        """Remove every span, and return a copy of their bytes."""

def scatter(
    fd: int, first: Memory, first_at: int, first_length: int, rest: Memory, rest_at: int, rest_length: int
) -> int:
    """Read into two spans. Returns the count: 0 at the end of the stream, -1 if nothing is there."""

def wake_client(fd: int) -> int:
    """Signal a client's doorbell. It is a socket, since a client could make a write to an eventfd block."""

def inspect_sockets(fds: list[int], closing: int, size: int) -> list[tuple[int, bytes]]:
    """For each socket, the time and `size` bytes of its `TCP_INFO`. It may block, without the GIL.

    The first `closing` sockets are then closed, and what they have not sent is dropped.
    """
