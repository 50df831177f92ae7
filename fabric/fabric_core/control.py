"""The control socket's messages, and where that socket is found.

A message is a 4-byte little-endian length and a msgpack map. A request has an `op`. Its reply has
`ok`, or `error` (the name of an SDK exception) and `message`.
"""

import struct
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_SOCKET_PATH

LENGTH: Final = struct.Struct("<I")
SYSTEM_SOCKET: Final = "/run/fabricd/fabricd.sock"

Body = dict[str, Any]


def user_socket(environment: Mapping[str, str], uid: int) -> str:
    runtime = environment.get("XDG_RUNTIME_DIR")
    path = f"{runtime}/fabricd/fabricd.sock"
    fits = len(path.encode(errors="surrogateescape")) <= MAX_SOCKET_PATH
    return path if runtime and fits else f"/tmp/fabricd-{uid}/fabricd.sock"


def pack(body: Body) -> bytes:
    data = msgspec.msgpack.encode(body)
    return LENGTH.pack(len(data)) + data


class Unpacker:
    """Cuts a byte stream into messages of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self.buffer += data

    def next(self) -> Body | None:
        """Raises `ProtocolError`."""
        if len(self.buffer) < LENGTH.size:
            return None
        (length,) = LENGTH.unpack_from(self.buffer)
        if length > self.limit:
            raise ProtocolError(f"a control message of {length} bytes, over the limit of {self.limit}")
        end = LENGTH.size + length
        if len(self.buffer) < end:
            return None
        data = self.buffer[LENGTH.size : end]
        del self.buffer[:end]
        try:
            return msgspec.msgpack.decode(data, type=Body)
        except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError("a control message that is not a msgpack map") from error
