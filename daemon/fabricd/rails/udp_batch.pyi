from typing import final

from fabric_core.native.memory import Memory

@final
class SendBatch:
    """Datagrams for one `sendmmsg`. A run of equal sizes to one address becomes one offloaded message."""

    most_segments: int
    @property
    def error(self) -> int:
        """The errno for which the latest `send` dropped its datagrams, or 0."""
    def has_room(self) -> bool: ...
    def add(self, address: Memory, data: Memory, start: int, length: int) -> int:
        """Queue a datagram to the `sockaddr` in `address`. The caller keeps `data` alive until `send`."""
    def send(self, fd: int) -> int:
        """Returns how many datagrams, from the first, are sent or dropped: 0 if the socket is full."""

@final
class ReceiveBatch:
    """The messages of one `recvmmsg`. Each is `length` bytes of `data`: datagrams of `segment` bytes."""

    @property
    def data(self) -> Memory: ...
    @property
    def start(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def segment(self) -> int: ...
    @property
    def waited(self) -> int:
        """Microseconds from the message's arrival until `receive` returned."""
    def receive(self, fd: int) -> int:
        """Returns the number of messages, which is 0 on any error."""
    def select(self, index: int) -> int:
        """Have the properties and `source` describe this message."""
    def source(self) -> bytes:
        """The sender's `sockaddr`."""
