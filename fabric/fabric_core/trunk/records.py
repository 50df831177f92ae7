# compile: cython
"""Encrypts the stream of frames on a link that is reliable by itself (TCP or RC).

A record is a word with its length, and then that many bytes of ciphertext and tag. Its nonce is its number in
the stream, so a record that is dropped, repeated or reordered fails authentication.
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
# Up to this size, copying a payload behind its header is cheaper than a second record.
COPY_LIMIT: Final = 8 * KIB
GATHERED: Final = 32 * KIB  # bytes of small frames that may share one record
CAPACITY: Final = MAX_CHUNK + 2 * GATHERED  # fits the largest frame, and the small frames before it


class RecordWriter:
    """Encrypts frames into the first `end` bytes of `buffer`.

    The caller sends those bytes and then sets `end` to 0. A frame's payload is not read after `add` returns.
    """

    def __init__(self, session: Session) -> None:
        self.buffer: Memory = allocate(CAPACITY)
        self.end = 0
        self._session = session
        self._gathered: Memory = allocate(GATHERED)
        self._count = 0

    def has_room(self, frame: Frame) -> bool:
        """Whether `add` can take the frame. Always true when `end` is 0."""
        return self.end + self._count + frame.length + KIB <= CAPACITY  # 1 KiB covers header and tags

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
        """Encrypt the small frames that have been gathered so far."""
        if self._count:
            self._seal(self._gathered, 0, self._count)
            self._count = 0

    def _seal(self, data: Memory, start: int, length: int) -> None:
        self.end += self._session.seal_record(self.buffer, self.end, data, start, length)


class RecordReader:
    """Decrypts records in private memory, and delivers the frames of those that are authentic.

    If the bytes are already in memory, call `feed`. To read from a socket without a copy, fill `buffer` from
    `end` and pass the count to `advance`. Both methods raise `ProtocolError`.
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
        # Decrypt straight into the frame reader, which always has room for a record. It ignores the bytes
        # past its `end` until `advance`, so it never parses a forgery.
        frames: FrameReader = self._frames
        session: Session = self._session
        if not session.open_record(frames.buffer, frames.end, self.buffer, start, length):
            session.count_failure()
            raise NotAuthentic("a record that fails authentication")
        frames.advance(length - TAG)
