# compile: cython
"""The formats of datagrams. Each starts with two words: a mark with its kind, and a token."""

from __future__ import annotations

from fabric_core.datagram.constants import (
    FORGOTTEN,
    MAP_BITS,
    MARK,
    MAX_DELAY,
    MAX_REASON,
    PREFIX,
    SPAN,
    STREAM,
    STREAM_HEADER,
)
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB
from fabric_core.native.memory import Memory


def kind_of(data: Memory, start: int, length: int) -> int:
    """The kind of a datagram, or 0 if it is not one of ours."""
    if length < PREFIX:
        return 0
    first = data.get(start)
    kind = first >> 16 & 0xFF
    return kind if first & 0xFFFF == MARK and STREAM <= kind <= FORGOTTEN else 0


def token_of(data: Memory, start: int) -> int:
    return data.get(start + 8)


def put_prefix(out: Memory, at: int, kind: int, token: int) -> None:
    out.put(at, MARK | kind << 16)
    out.put(at + 8, token)


def reverse(token: int) -> int:
    """The token of the other direction. The two differ so that a reflected datagram matches no link."""
    return token ^ 1


def printable(reason: bytes) -> str:
    """Make a peer's text safe for a log."""
    return ascii(reason[:MAX_REASON].decode(errors="replace"))[1:-1]


class Header:
    """The fields of a STREAM datagram."""

    def __init__(self) -> None:
        self.number = 0  # from 1, and never used twice; 0 in a bare ack
        self.offset = 0  # of the payload, in the stream
        self.largest = 0  # the highest number received
        self.seen = 0  # bit i: the number `largest - i` was received
        self.delivered = 0  # the stream is whole up to here
        self.delay = 0  # microseconds since `largest` arrived
        self.intake = 0  # bytes that may be in flight towards the sender of this header

    def encode(self, out: Memory, at: int, token: int) -> None:
        intake = min(self.intake, SPAN) // KIB
        out.put(at, MARK | STREAM << 16 | min(self.delay, MAX_DELAY) << 24 | intake << 44)
        out.put(at + 8, token)
        out.put(at + 16, self.number)
        out.put(at + 24, self.offset)
        out.put(at + 32, self.largest)
        out.put(at + 40, self.seen)
        out.put(at + 48, self.delivered)

    def decode(self, data: Memory, at: int, length: int) -> None:
        if length < STREAM_HEADER:
            raise ProtocolError(f"a datagram of {length} bytes is too short for its header")
        first = data.get(at)
        self.delay = first >> 24 & MAX_DELAY
        self.intake = (first >> 44) * KIB
        self.number = data.get(at + 16)
        self.offset = data.get(at + 24)
        self.largest = data.get(at + 32)
        self.seen = data.get(at + 40)
        self.delivered = data.get(at + 48)
        if first | self.number | self.offset | self.largest | self.seen | self.delivered < 0:
            raise ProtocolError("a datagram with a negative field")

    def reports(self, number: int) -> bool:
        """Whether the datagram of this number is known to have arrived."""
        age = self.largest - number
        return 0 <= age < MAP_BITS and self.seen >> age & 1 == 1
