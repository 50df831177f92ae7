# compile: cython
"""Frames as a stream of sealed records, for every kind of link that is reliable by itself.

A record is a word with its length, then that many bytes of ciphertext and tag. Its counter is its place
in the stream, so one that is dropped, repeated or moved fails like one that was altered.
"""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import MAX_RECORD, TAG, WORD
from fabric_core.errors import NotAuthentic
from fabric_core.limits import KIB, MAX_CHUNK
from fabric_core.native.memory import Memory, allocate
from fabric_core.trunk.link import Link
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import HEADER

MAX_PLAINTEXT: Final = MAX_RECORD - TAG & -64  # whole cache lines
COPY_LIMIT: Final = 8 * KIB  # a smaller payload is copied behind its header, which beats a record of its own
GATHERED: Final = 32 * KIB  # of small frames, for one record
CAPACITY: Final = MAX_CHUNK + 2 * GATHERED  # at least the largest frame, and what was gathered before it


class RecordWriter:
    """Seals frames into the first `end` bytes of `buffer`. Whoever has sent those sets `end` to 0.

    It has finished with a frame's payload when `add` returns.
    """

    def __init__(self, session: Session) -> None:
        self.buffer: Memory = allocate(CAPACITY)
        self.end = 0
        self._session = session
        self._gathered: Memory = allocate(GATHERED)
        self._count = 0

    def has_room(self, frame: Frame) -> bool:
        """Always true when `end` is 0."""
        return self.end + self._count + frame.length + KIB <= CAPACITY  # more than its header and tags

    def add(self, frame: Frame) -> None:
        copied: int = frame.length if frame.length <= COPY_LIMIT else 0
        if self._count + HEADER + copied > GATHERED:
            self.finish()
        frame.encode(self._gathered, self._count)
        self._gathered.copy(self._count + HEADER, frame.memory, frame.start, copied)
        self._count += HEADER + copied
        if copied == frame.length:
            return
        self.finish()
        done: int = 0
        while done < frame.length:
            count: int = min(frame.length - done, MAX_PLAINTEXT)
            self._seal(frame.memory, frame.start + done, count)
            done += count

    def finish(self) -> None:
        """Seal the small frames that were waiting for company."""
        if self._count:
            self._seal(self._gathered, 0, self._count)
            self._count = 0

    def _seal(self, data: Memory, start: int, length: int) -> None:
        self.end += self._session.seal_record(self.buffer, self.end, data, start, length)


class RecordReader:
    """Opens records in private memory, and delivers the frames of those that are authentic.

    With bytes in hand, call `feed`. To read in place, fill `buffer` from `end`, and report how many
    bytes to `advance`. Both raise `ProtocolError`.
    """

    def __init__(self, session: Session, link: Link) -> None:
        self.buffer: Memory = allocate(CAPACITY)
        self.end = 0
        self._session = session
        self._link = link
        self._frames = FrameReader(link)
        self._start = 0

    def feed(self, data: Memory, start: int, length: int) -> None:
        while length and self._link.port is not None:
            count: int = min(length, CAPACITY - self.end)
            self.buffer.copy(self.end, data, start, count)
            self.advance(count)
            start += count
            length -= count

    def advance(self, count: int) -> None:
        self.end += count
        while self.end - self._start >= WORD and self._link.port is not None:
            length: int = self.buffer.get(self._start)
            if not TAG < length <= MAX_RECORD:
                self._session.count_failure()
                raise NotAuthentic(f"a record of {length} bytes, which fails authentication")
            if self.end - self._start < WORD + length:
                break
            self._open(self._start + WORD, length)
            self._start += WORD + length
        if self._start == self.end or self._start + WORD + MAX_RECORD > CAPACITY:
            self.end -= self._start
            self.buffer.copy(0, self.buffer, self._start, self.end)
            self._start = 0

    def _open(self, start: int, length: int) -> None:
        # The frame reader always has room for a record, and nothing past its `end` counts until `advance`.
        frames: FrameReader = self._frames
        session: Session = self._session
        if not session.open_record(frames.buffer, frames.end, self.buffer, start, length):
            session.count_failure()
            raise NotAuthentic("a record that fails authentication")
        frames.advance(length - TAG)
