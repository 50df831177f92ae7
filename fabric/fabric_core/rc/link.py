# compile: cython
"""The `rc` link: frames are copied into sends, but the payload of a chunk is lent for the peer to READ."""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.errors import ProtocolError
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.rc.constants import BOUNCE, LOAN, LOANS, MAX_LOANS, RECALLED, STREAM, WORD, WORTH_LENDING
from fabric_core.rc.demand import weight
from fabric_core.rc.pair import Pair, SendQueue
from fabric_core.rc.pins import Pin, Pins
from fabric_core.trunk.constants import MAX_WINDOW
from fabric_core.trunk.link import Link
from fabric_core.trunk.records import RecordReader, RecordWriter
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import ACK, CHUNK, HEADER, NOTHING

MAX_PARKED: Final = 2 * MAX_WINDOW


class Loan:
    """A payload that the peer may READ until it has acknowledged `number` frames of this link."""

    def __init__(self, number: int, pin: Pin) -> None:
        self.number = number
        self.pin = pin


class Fetch:
    """A chunk that the peer has lent for a READ, and the bytes of the stream that arrived after it."""

    def __init__(self, loans: Memory, at: int) -> None:
        self.chunk = Frame()
        self.chunk.decode(loans, at)
        self.chunk.carry(NOTHING, 0, self.chunk.length)
        self.address: int = loans.get(at + HEADER)
        self.key: int = loans.get(at + HEADER + WORD)
        # Of the destination; without one, the chunk goes through the bounce buffer.
        self.pin: Pin | None = None
        self.arrived = 0
        self.reading = 0
        self.behind: list[Memory] = []
        if self.chunk.kind != CHUNK or self.address < 0 or self.key >> 32:
            raise ProtocolError("a malformed loan")


class RcLink(Link):
    """Carries frames over one connected `Pair`.

    The link holds no frame, so a lent payload may be reused once the peer has received it on another link.
    That is safe: by then the peer has stopped any READ of it, and drops this link's copy of the chunk unread.

    An encrypted link neither lends nor READs, since only the daemon's own memory can be authenticated.
    """

    def __init__(
        self, pair: Pair, pins: Pins, rail: str, index: int, priority: int, session: Session | None
    ) -> None:
        super().__init__(rail, "rc", index, priority)
        self.pair = pair
        self.load = 0  # the weight of the frames carried, both ways
        self.read_bytes = 0  # bytes that were READ straight to their destinations
        self._send_queue: SendQueue = pair.send_queue
        self._pins = pins
        self._reader = FrameReader(self)
        self.encrypted = session is not None
        self._sealer: RecordWriter | None = None if session is None else RecordWriter(session)
        self._opener: RecordReader | None = None if session is None else RecordReader(session, self)
        self._numbered = 0
        self._loans: Fifo[Loan] = Fifo()
        self._fetches: Fifo[Fetch] = Fifo()  # not yet delivered
        self._reads: Fifo[Fetch] = Fifo()  # in the order posted
        self._behind: list[Memory] = []  # the `behind` list of the newest fetch
        self._parked = 0

    # Sending.

    def write(self, frame: Frame) -> None:
        if frame.kind != ACK:
            self._numbered += 1
            self.load += weight(frame)
        if self._sealer is not None:
            self._sealer.add(frame)
            self._send_records(self._sealer)
        elif not (frame.kind == CHUNK and self._lend(frame)):
            at = self._send_queue.reserve(STREAM, HEADER)
            frame.encode(self._send_queue.memory, at)
            self._send_queue.append(STREAM, frame.memory, frame.start, frame.length)
        self.blocked = self._is_full()

    def flush(self) -> None:
        if self._sealer is not None:
            self._sealer.finish()
            self._send_records(self._sealer)
        self._send_queue.seal()
        self.blocked = self._is_full()
        self.pair.push()

    def resume(self) -> None:
        """Call after a batch of completions: they may have queued READs and sends, and made room."""
        if self.blocked and not self._is_full():
            self.blocked = False
            self.request_flush()
        self.pair.push()

    def _send_records(self, sealer: RecordWriter) -> None:
        self._send_queue.append(STREAM, sealer.buffer, 0, sealer.end)
        sealer.end = 0

    def _is_full(self) -> bool:
        return self._send_queue.spilt.count > 0 or self._loans.count == MAX_LOANS

    def _lend(self, chunk: Frame) -> bool:
        if self._loans.count == MAX_LOANS:
            return False
        pin = self._pin(chunk, True)
        if pin is None:
            return False
        self._loans.push(Loan(self._numbered, pin))
        at = self._send_queue.reserve(LOANS, LOAN)
        out = self._send_queue.memory
        chunk.encode(out, at)
        out.put(at + HEADER, chunk.memory.address() + chunk.start)
        out.put(at + HEADER + WORD, pin.key)
        return True

    def _pin(self, chunk: Frame, lent: bool) -> Pin | None:
        # A buffer on the daemon's heap is used only once, and copying it costs less than registering it.
        if chunk.length < WORTH_LENDING or chunk.memory.is_heap():
            return None
        return self._pins.acquire(chunk.memory, chunk.start, chunk.length, lent)

    def _end_loans(self, confirmed: int) -> None:
        while self._loans.count:
            loan: Loan = self._loans.peek()
            if loan.number > confirmed:
                return
            self._loans.pop()
            self._pins.release(loan.pin)

    # Receiving. `receive` and `fetched` raise `ProtocolError`.

    def receive(self, data: Memory, start: int, length: int) -> None:
        """Take one of the peer's sends. `data` is valid only during the call."""
        kind: int = data.get(start) if length > WORD else 0
        start += WORD
        length -= WORD
        if self._opener is not None:
            # Ignore the kind, because that word is not authenticated.
            self._opener.feed(data, start, max(length, 0))
        elif kind == LOANS and not length % LOAN:
            at: int
            for at in range(start, start + length, LOAN):
                self._fetch(Fetch(data, at))
            self._advance()
        elif kind != STREAM:
            raise ProtocolError("a malformed send")
        elif self._fetches.count:
            self._parked += length
            if self._parked > MAX_PARKED:
                raise ProtocolError("more data behind a READ than any window allows")
            self._behind.append(data.clone(start, length))
        else:
            self._reader.feed(data, start, length)
            self._end_loans(self._numbered - self.unacknowledged.count)

    def deliver(self, frame: Frame) -> None:
        self.load += weight(frame)
        Link.deliver(self, frame)

    def fetched(self) -> None:
        """Handle the completion of the oldest READ."""
        fetch: Fetch = self._reads.pop()
        chunk = fetch.chunk
        if fetch.pin is not None:
            self.read_bytes += fetch.reading
        elif self.land(chunk):
            chunk.memory.copy(chunk.start + fetch.arrived, self.pair.bounce, 0, fetch.reading)
        fetch.arrived += fetch.reading
        fetch.reading = 0
        self._advance()

    def _fetch(self, fetch: Fetch) -> None:
        if self._fetches.count == MAX_LOANS:
            raise ProtocolError(f"more than {MAX_LOANS} loans at once")
        self._fetches.push(fetch)
        self._behind = fetch.behind
        chunk = fetch.chunk
        pin = self._pin(chunk, False) if self.land(chunk) else None
        if pin is not None:
            fetch.pin = pin
            self.landings += 1
            self._read(fetch, chunk.memory.address() + chunk.start, chunk.length, pin.key)

    def _read(self, fetch: Fetch, address: int, length: int, key: int) -> None:
        fetch.reading = length
        self._reads.push(fetch)
        self.pair.read(address, length, key, fetch.address + fetch.arrived, fetch.key)

    def _advance(self) -> None:
        """Deliver chunks, and the frames behind them, in order, up to the first unfinished READ."""
        while self._fetches.count:
            fetch: Fetch = self._fetches.peek()
            if fetch.reading:
                break
            missing = fetch.chunk.length - fetch.arrived
            if missing and self.land(fetch.chunk):
                self._read(fetch, self.pair.bounce.address(), min(missing, BOUNCE), self.pair.key)
                break
            self._fetches.pop()
            self._unpin(fetch)
            self.deliver(fetch.chunk)
            parked: Memory
            for parked in fetch.behind:
                self._parked -= parked.size
                self._reader.feed(parked, 0, parked.size)
            fetch.behind.clear()
        self._end_loans(self._numbered - self.unacknowledged.count)

    def _unpin(self, fetch: Fetch) -> None:
        if fetch.pin is not None:
            self.landings -= 1
            self._pins.release(fetch.pin)

    # Stopping.

    def is_landing(self, seq: int) -> bool:
        fetch: Fetch
        for fetch in self._fetches.items():  # noqa: SIM110 (a generator would keep this from being compiled)
            if fetch.pin is not None and fetch.chunk.seq == seq:
                return True
        return False

    def recall(self) -> None:
        if self.landings:
            self.fail(RECALLED)

    def close(self) -> None:
        self.pair.stop()
        self._reads.drain()
        for fetch in self._fetches.drain():
            self._unpin(fetch)
        self._end_loans(self._numbered)
