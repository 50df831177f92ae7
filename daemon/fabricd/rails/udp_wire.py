# compile: cython
"""One UDP socket as a wire of the datagram layer, driven by the pump."""

from __future__ import annotations

import errno
import socket
from typing import Final

from fabric_core.crypto.keyring import Keyring
from fabric_core.datagram.buffers import Buffer, Pool
from fabric_core.datagram.handshake import Host
from fabric_core.datagram.hub import Hub
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate, borrow
from fabric_core.native.system import clock
from fabricd.pump import Pump, Source
from fabricd.rails import udp_socket
from fabricd.rails.udp_batch import ReceiveBatch, SendBatch

MAX_DATAGRAM: Final = 8972  # fills a jumbo frame
BUFFERS: Final = 2048


class UdpDestination(Destination):
    def __init__(self, address: bytes, floor: int, ceiling: int) -> None:
        super().__init__(udp_socket.describe_address(address), floor, ceiling)
        self.address: Memory = borrow(address)


class UdpWire(Wire):
    """Gathers datagrams until `flush`. A buffer is complete once the kernel has copied or refused it."""

    def __init__(self, sock: socket.socket, pump: Pump, keyring: Keyring, host: Host, priority: int) -> None:
        pool = Pool(allocate(BUFFERS * MAX_DATAGRAM), MAX_DATAGRAM)
        super().__init__("udp", pool, 0, udp_socket.intake(sock))
        self.floor = 0  # of new destinations
        self.ceiling = 0
        self.hub = Hub(self, keyring, host, priority)
        self.socket = sock
        self._fd: int = sock.fileno()
        self._pump = pump
        self._source: Source = _Events(self)
        self._incoming = ReceiveBatch()
        self._read_at = 0
        self._outgoing = SendBatch()
        self._batched: Fifo[Buffer] = Fifo()
        self._waiting: Fifo[Buffer] = Fifo()  # buffers that wait for room in the batch
        self._waiting_destinations: Fifo[UdpDestination] = Fifo()
        self._full = False  # the socket's send buffer is full
        pump.watch(self._fd, self._source, False)

    def close(self, reason: str) -> None:
        self.hub.close(reason)
        self._pump.unwatch(self._fd)
        self.socket.close()
        self._fd = -1

    def destination(self, address: bytes) -> Destination:
        return UdpDestination(address, self.floor, self.ceiling)

    def time(self) -> int:
        return clock()  # not the pump's time, which stands still while the process is preempted

    def arrival(self) -> int:
        return self._read_at - self._incoming.waited

    def wake_by(self, deadline: int) -> None:
        self._pump.call_at(self._source, deadline)

    def origin(self) -> Destination | None:
        return self.destination(self._incoming.source())

    # Sending.

    def post(self, destination: Destination, buffer: Buffer, inline: bool) -> None:
        ours: UdpDestination = destination  # type: ignore[assignment]
        if self._waiting.count or not self._outgoing.has_room():
            self._waiting.push(buffer)
            self._waiting_destinations.push(ours)
        else:
            self._batch(buffer, ours)

    def flush(self) -> None:
        if not self._full:
            self.write()

    def write(self) -> None:
        full: bool = False
        while not full and (self._waiting.count or self._batched.count):
            while self._waiting.count and self._outgoing.has_room():
                self._batch(self._waiting.pop(), self._waiting_destinations.pop())
            count = self._outgoing.send(self._fd)
            if self._outgoing.error:
                self._refused(self._batched.peek(), self._outgoing.error)
            for _ in range(count):
                buffer: Buffer = self._batched.pop()
                self.pool.complete(buffer.index)
            full = count == 0
        if full != self._full:
            self._full = full
            self._pump.watch(self._fd, self._source, full)

    def _batch(self, buffer: Buffer, destination: UdpDestination) -> None:
        self._outgoing.add(destination.address, self.pool.memory, buffer.start, buffer.length)
        self._batched.push(buffer)

    def _refused(self, buffer: Buffer, error: int) -> None:
        if error == errno.EIO:  # the NIC cannot compute checksums, which segmentation needs
            self._outgoing.most_segments = 1
        elif error in udp_socket.FATAL:
            self.hub.bounced(self.pool.memory, buffer.start, buffer.length, udp_socket.FATAL[error])

    # Receiving.

    def read(self) -> bool:
        """Returns whether there was a datagram."""
        batch = self._incoming
        count = batch.receive(self._fd)
        if not count:
            return False
        if not self._full:
            self._pump.heard(self._fd, self._source)
        self._read_at = clock()
        for index in range(count):
            batch.select(index)
            start = batch.start
            end = start + batch.length
            while start < end:
                self.hub.receive(batch.data, start, min(batch.segment, end - start))
                start += batch.segment
        return True

    def read_errors(self) -> None:
        for data, reason in udp_socket.bounces(self.socket):
            self.hub.bounced(borrow(data), 0, len(data), reason)


class _Events(Source):
    def __init__(self, wire: UdpWire) -> None:
        super().__init__()
        self._wire = wire

    def ready(self, readable: bool, writable: bool) -> None:
        if writable:
            self._wire.write()
        if readable and not self._wire.read():
            self._wire.read_errors()

    def try_read(self) -> bool:
        return self._wire.read()

    def tick(self, now: int) -> None:
        self._wire.hub.tick()
