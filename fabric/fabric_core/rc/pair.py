# compile: cython
"""What a link asks of a queue pair, and how it packs bytes into the pair's sends."""

from __future__ import annotations

from fabric_core.datagram.buffers import Buffer, Pool
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate
from fabric_core.rc.constants import (
    BOUNCE,
    SEND_SIZE,
    SENDS,
    SIGNAL_EVERY,
    WORD,
)


class Pair:
    """One end of a connection. `memory`, of `PAIR_MEMORY` bytes, is registered under `key`.

    A subclass implements `send`, `read`, `push` and `stop`. It reports signalled sends to
    `send_queue.completed`, finished READs to `RcLink.fetched`, and arriving sends to `RcLink.receive`.
    """

    def __init__(self, memory: Memory, key: int, inline_limit: int) -> None:
        self.key = key
        self.inline_limit = inline_limit
        self.bounce: Memory = memory.part(SENDS * SEND_SIZE, BOUNCE)
        self.send_queue = SendQueue(self, Pool(memory.part(0, SENDS * SEND_SIZE), SEND_SIZE))

    def send(self, address: int, length: int, inline: bool, signalled: bool) -> None:
        """Queue a send. Unless it is inline, its bytes may be read at any time until it completes."""
        raise NotImplementedError

    def read(self, address: int, length: int, key: int, remote_address: int, remote_key: int) -> None:
        """Queue a READ. They finish in order, and no more than `MAX_LOANS` are outstanding."""
        raise NotImplementedError

    def push(self) -> None:
        """Hand what was queued to the NIC. This may fail the link."""
        raise NotImplementedError

    def stop(self) -> None:
        """End the connection. On return, no READ can write any more."""
        raise NotImplementedError


class SendQueue:
    """Copies bytes into a pair's send buffers, or into the heap while the NIC has them all."""

    def __init__(self, pair: Pair, pool: Pool) -> None:
        self.memory: Memory = pool.memory  # the memory in which `reserve` returns offsets
        self.spilt: Fifo[Memory] = Fifo()  # whole sends that wait for a buffer
        self._pair = pair
        self._pool = pool
        self._posted: Fifo[Buffer] = Fifo()
        self._unsignalled = 0
        # The send being filled.
        self._kind = 0
        self._buffer: Buffer | None = None
        self._start = 0
        self._end = 0

    def reserve(self, kind: int, size: int) -> int:
        """Reserve `size` bytes in one send, and return where in `memory` they start."""
        if kind != self._kind or self._end + size > self._start + SEND_SIZE:
            self._begin(kind)
        self._end += size
        return self._end - size

    def append(self, kind: int, data: Memory, start: int, length: int) -> None:
        while length:
            room: int = self._start + SEND_SIZE - self._end if kind == self._kind else 0
            count: int = min(length, room or SEND_SIZE - WORD)
            at = self.reserve(kind, count)
            self.memory.copy(at, data, start, count)
            start += count
            length -= count

    def seal(self) -> None:
        """Finish the send being filled."""
        if not self._kind:
            return
        buffer = self._buffer
        if buffer is None:
            self.spilt.push(self.memory.part(0, self._end))
            self._refill()
        else:
            self._post(buffer, self._end - self._start)
        self._kind = 0
        self._buffer = None

    def completed(self) -> None:
        """Handle the completion of the oldest signalled send."""
        for _ in range(SIGNAL_EVERY):
            buffer: Buffer = self._posted.pop()
            self._pool.complete(buffer.index)
        self._refill()

    def _begin(self, kind: int) -> None:
        self.seal()
        self._kind = kind
        buffer = self._buffer = self._pool.take()  # None whenever `spilt` is not empty
        self.memory = allocate(SEND_SIZE) if buffer is None else self._pool.memory
        self._start = 0 if buffer is None else buffer.start
        self._end = self._start + WORD
        self.memory.put(self._start, kind)

    def _refill(self) -> None:
        while self.spilt.count:
            buffer = self._pool.take()
            if buffer is None:
                return
            send: Memory = self.spilt.pop()
            self._pool.memory.copy(buffer.start, send, 0, send.size)
            self._post(buffer, send.size)

    def _post(self, buffer: Buffer, length: int) -> None:
        # An inline send keeps its buffer too, so that the buffers count the free slots of the send queue.
        buffer.posted = True
        self._pool.acknowledge(buffer)  # the NIC does any retransmission
        self._posted.push(buffer)
        self._unsignalled = (self._unsignalled + 1) % SIGNAL_EVERY
        address = self._pool.memory.address() + buffer.start
        self._pair.send(address, length, length <= self._pair.inline_limit, not self._unsignalled)
