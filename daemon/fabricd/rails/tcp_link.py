# compile: cython
"""A link over one TCP connection."""

from __future__ import annotations

import socket
from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MIB
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate
from fabric_core.trunk.link import Link
from fabric_core.trunk.records import RecordReader, RecordWriter
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import HEADER
from fabricd.pump import Pump, Source
from fabricd.syscalls import Gather, scatter

STAGING: Final = 64 * KIB
COPY_LIMIT: Final = 2 * KIB  # up to this size, copying a payload behind its header is cheaper than an iovec
BATCH: Final = 512 * KIB  # written as soon as this much is queued
SEALED_BATCH: Final = 128 * KIB  # sooner, while the ciphertext is still in the cache
READ_TURN: Final = 1 * MIB


class TcpLink(Link):
    """Takes a connected socket whose handshake is done. Have it admitted, which names it, then `start`."""

    def __init__(self, sock: socket.socket, pump: Pump, session: Session | None = None) -> None:
        super().__init__("", "tcp", 0, 0)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.remote = ""  # the peer's address; the rail sets this field and the next two
        self.pinned = False  # the socket is bound to a NIC
        self.mtu = 0  # the limit that the path puts on its packets, or 0
        self._socket = sock
        self._fd: int = sock.fileno()
        self._pump = pump
        self._events: Source | None = _Events(self)
        self.encrypted = session is not None
        self._reader: FrameReader | None = FrameReader(self) if session is None else None
        self._opener: RecordReader | None = None if session is None else RecordReader(session, self)
        self._sealer: RecordWriter | None = None if session is None else RecordWriter(session)
        self._gather = Gather()
        self._staging: Memory = allocate(STAGING)
        self._staged = 0  # bytes of `_staging`, or of the sealer's buffer, that are in the gather list
        self._unsent: Memory | None = None  # a private copy of what the socket would not take
        self._held: Fifo[Frame] = Fifo()  # frames whose payloads the gather list points at

    def start(self) -> None:
        self._watch(False)

    def _watch(self, blocked: bool) -> None:
        self.blocked = blocked
        if self._events is not None:
            self._pump.watch(self._fd, self._events, blocked, False)

    def write(self, frame: Frame) -> None:
        if self._sealer is not None:
            self._write_sealed(self._sealer, frame)
            return
        if self._gather.full() or self._staged + HEADER + COPY_LIMIT > STAGING:
            self.flush()
            self.recall()
        if self._events is None:
            return
        at = self._staged
        frame.encode(self._staging, at)
        if frame.length <= COPY_LIMIT:
            self._staging.copy(at + HEADER, frame.memory, frame.start, frame.length)
            self._staged += HEADER + frame.length
            self._gather.add(self._staging, at, HEADER + frame.length)
            return
        self._staged += HEADER
        self._gather.add(self._staging, at, HEADER)
        self._gather.add(frame.memory, frame.start, frame.length)
        frame.hold()
        self._held.push(frame)
        if self._gather.size >= BATCH:
            self.flush()

    def _write_sealed(self, sealer: RecordWriter, frame: Frame) -> None:
        if not sealer.has_room(frame):
            self.flush()
            self.recall()
        if self._events is not None:
            sealer.add(frame)
            if sealer.end >= SEALED_BATCH:
                self.flush()

    def _gather_records(self, sealer: RecordWriter) -> None:
        sealer.finish()
        if sealer.end > self._staged:
            self._gather.add(sealer.buffer, self._staged, sealer.end - self._staged)
            self._staged = sealer.end

    def flush(self) -> None:
        if not self.blocked:
            self._send()

    def _send(self) -> None:
        if self._sealer is not None:
            self._gather_records(self._sealer)
        try:
            if self._gather.size:
                self._gather.send(self._fd)
        except OSError as error:
            self._break(error)
        else:
            self._after_send()

    def _after_send(self) -> None:
        if self.blocked != (self._gather.size > 0):
            self._watch(not self.blocked)
            self.request_flush()
        if not self._gather.size:
            self._unsent = None
            self._let_go()

    def recall(self) -> None:
        if self._sealer is not None:
            self._gather_records(self._sealer)
        if self._gather.size:
            unsent = self._gather.take()
            self._unsent = unsent
            self._gather.add(unsent, 0, unsent.size)
        self._let_go()

    def _let_go(self) -> None:
        self._staged = 0
        if self._sealer is not None:
            self._sealer.end = 0
        while self._held.count:
            frame: Frame = self._held.pop()
            frame.let_go()

    def serve(self, readable: bool, writable: bool) -> None:
        if writable:
            self._send()
        try:
            if readable:
                if self._opener is None:
                    self._read()
                else:
                    self._read_sealed()
        except OSError as error:
            self._break(error)
        except ProtocolError as error:
            self.fail(f"the peer sent {error}")

    def _read(self) -> None:
        total: int = 0
        while total < READ_TURN and (reader := self._reader) is not None:
            reader.aim()
            count = scatter(
                self._fd,
                reader.chunk.memory,
                reader.direct_at,
                reader.direct,
                reader.buffer,
                reader.end,
                reader.room,
            )
            if count == 0:
                self.fail("closed by the peer")
            if count <= 0:
                return
            if not self.blocked:
                self._pump.heard(self._fd, self._events)
            drained = count < reader.direct + reader.room
            reader.advance(count)
            if drained:
                return
            total += count

    def _read_sealed(self) -> None:
        total: int = 0
        while total < READ_TURN and (opener := self._opener) is not None:
            room: int = opener.buffer.size - opener.end
            count = scatter(self._fd, opener.buffer, 0, 0, opener.buffer, opener.end, room)
            if count == 0:
                self.fail("closed by the peer")
            if count <= 0:
                return
            if not self.blocked:
                self._pump.heard(self._fd, self._events)
            opener.advance(count)
            if count < room:
                return
            total += count

    def _break(self, error: OSError) -> None:
        self.fail(str(error.strerror).lower())

    def close(self) -> None:
        self._events = self._reader = self._opener = None
        self._pump.unwatch(self._fd)
        self._socket.close()
        self._gather = Gather()
        self._let_go()


class _Events(Source):
    def __init__(self, link: TcpLink) -> None:
        super().__init__()
        self._link = link

    def ready(self, readable: bool, writable: bool) -> None:
        self._link.serve(readable, writable)

    def try_read(self) -> bool:
        before = self._link.rx_bytes
        self._link.serve(True, False)
        return self._link.rx_bytes != before
