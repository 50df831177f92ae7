"""Cuts a handshake message into datagrams that fit any path, and joins them again."""

import struct
from collections.abc import Iterator
from typing import Final, NamedTuple

from fabric_core.datagram.constants import PREFIX
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_HANDSHAKE_MESSAGE
from fabric_core.wire import handshake

_HEAD: Final = struct.Struct("<qBB")  # answer, index, count
MAX_PIECES: Final = 128
MAX_JOINED: Final = handshake.PREFIX.size + MAX_HANDSHAKE_MESSAGE


class Piece(NamedTuple):
    answer: int  # the listener's name for the attempt; 0 until it has given one
    place: int
    pieces: int
    data: bytes


def cut(message: bytes, answer: int, mtu: int) -> Iterator[bytes]:
    """The bodies of the datagrams that carry `message`."""
    room = mtu - PREFIX - _HEAD.size
    starts = range(0, len(message) or 1, room)
    for place, start in enumerate(starts):
        yield _HEAD.pack(answer, place, len(starts)) + message[start : start + room]


def parse(body: bytes) -> Piece:
    if len(body) < _HEAD.size:
        raise ProtocolError("a handshake datagram is too short for its header")
    answer, place, pieces = _HEAD.unpack_from(body)
    if not place < pieces <= MAX_PIECES:
        raise ProtocolError(f"a handshake datagram claims to be piece {place} of {pieces}")
    return Piece(answer, place, pieces, body[_HEAD.size :])


class Joiner:
    """Collects the pieces of one message, from however many copies of it."""

    def __init__(self) -> None:
        self._of = (0, 0)
        self._parts: dict[int, bytes] = {}

    def add(self, piece: Piece) -> bytes | None:
        """The message, once this piece completes it. Raises `ProtocolError`."""
        if (piece.answer, piece.pieces) != self._of:  # another life of the listener is speaking
            self._of = piece.answer, piece.pieces
            self._parts = {}
        self._parts[piece.place] = piece.data
        if sum(map(len, self._parts.values())) > MAX_JOINED:
            self._parts = {}
            raise ProtocolError(f"a handshake message is over the limit of {MAX_HANDSHAKE_MESSAGE} bytes")
        if len(self._parts) < piece.pieces:
            return None
        parts, self._parts = self._parts, {}
        return b"".join(parts[place] for place in range(piece.pieces))
