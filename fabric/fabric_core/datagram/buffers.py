# compile: cython
"""Send buffers, and the one rule that says when a buffer may be written again."""

from __future__ import annotations

from fabric_core.native.memory import Memory, allocate


class Buffer:
    """One datagram: `length` bytes of its pool's memory, from `start`."""

    def __init__(self, index: int, start: int) -> None:
        self.index = index
        self.start = start
        self.length = 0
        self.needed = False  # the link may have to send these bytes again
        self.posted = False  # a NIC may still read it
        # What a link remembers of the datagram until it is acknowledged.
        self.number = 0
        self.offset = 0
        self.sent_at = 0
        self.resent = 0  # bytes of its payload that have been sent again, after it was lost


class Pool:
    """Cuts `memory` into buffers of `size` bytes, which all the links of one wire share."""

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        self._shadow: Memory | None = None
        self.size = size
        self.capacity: int = memory.size // size
        self.free: int = self.capacity
        self._buffers: list[Buffer] = []
        self._idle: list[Buffer] = []  # a stack, so that a quiet wire touches few pages
        self._depth = 0  # of `_idle`, which never shrinks, because that would reallocate it all the time

    def shadow(self) -> Memory:
        """Memory of the same layout, where encrypted links keep the plaintext that they may resend."""
        if self._shadow is None:
            self._shadow = allocate(self.memory.size)
        return self._shadow

    def take(self) -> Buffer | None:
        if not self.free:
            return None
        buffer: Buffer
        if self._depth:
            self._depth -= 1
            buffer = self._idle[self._depth]
        else:
            buffer = Buffer(len(self._buffers), len(self._buffers) * self.size)
            self._buffers.append(buffer)
            self._idle.append(buffer)
        self.free -= 1
        buffer.needed = True
        return buffer

    def acknowledge(self, buffer: Buffer) -> None:
        """Note that the peer has the datagram, or that nothing will be sent again from this buffer."""
        buffer.needed = False
        self._settle(buffer)

    def complete(self, index: int) -> None:
        """Note that the NIC has finished with the buffer of this index, whether it sent it or not."""
        buffer: Buffer = self._buffers[index]
        if buffer.posted:
            buffer.posted = False
            self._settle(buffer)

    def _settle(self, buffer: Buffer) -> None:
        # An ack can outrun the NIC: it may answer an earlier copy, or a hello that crossed ours.
        if not buffer.needed and not buffer.posted:
            self._idle[self._depth] = buffer
            self._depth += 1
            self.free += 1
