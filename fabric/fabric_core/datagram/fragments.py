"""Cuts a handshake message into datagrams that fit any path, and joins them again."""

import struct
from collections.abc import Iterator
from typing import Final, NamedTuple

from fabric_core.datagram.constants import PREFIX
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_HANDSHAKE_MESSAGE
from fabric_core.wire import handshake

_HEAD: Final = struct.Struct("<qBB")  # answer, index, count
MAX_FRAGMENTS: Final = 128
MAX_JOINED: Final = handshake.PREFIX.size + MAX_HANDSHAKE_MESSAGE


class Fragment(NamedTuple):
    answer: int  # the listener's number for the attempt; 0 until it has given one
    number: int
    fragments: int
    data: bytes


def cut(message: bytes, answer: int, mtu: int) -> Iterator[bytes]:
    """The bodies of the datagrams that carry `message`."""
    room = mtu - PREFIX - _HEAD.size
    starts = range(0, len(message) or 1, room)
    for number, start in enumerate(starts):
        yield _HEAD.pack(answer, number, len(starts)) + message[start : start + room]


def parse(body: bytes) -> Fragment:
    if len(body) < _HEAD.size:
        raise ProtocolError("a handshake datagram is too short for its header")
    answer, number, fragments = _HEAD.unpack_from(body)
    if not number < fragments <= MAX_FRAGMENTS:
        raise ProtocolError(f"a handshake datagram claims to be fragment {number} of {fragments}")
    return Fragment(answer, number, fragments, body[_HEAD.size :])


class Reassembler:
    """Collects the fragments of one message, from however many copies of it."""

    def __init__(self) -> None:
        self._of = (0, 0)
        self._parts: dict[int, bytes] = {}

    def add(self, fragment: Fragment) -> bytes | None:
        """Return the message if this fragment completes it. Raises `ProtocolError`."""
        if (fragment.answer, fragment.fragments) != self._of:  # the listener has started again
            self._of = fragment.answer, fragment.fragments
            self._parts = {}
        self._parts[fragment.number] = fragment.data
        if sum(map(len, self._parts.values())) > MAX_JOINED:
            self._parts = {}
            raise ProtocolError(f"a handshake message is over the limit of {MAX_HANDSHAKE_MESSAGE} bytes")
        if len(self._parts) < fragment.fragments:
            return None
        parts, self._parts = self._parts, {}
        return b"".join(parts[number] for number in range(fragment.fragments))
