"""Saves a node's state, except its links, so that another process can carry on with it.

A snapshot is a header (magic, version, CRC-32) and then the records of `schema` in msgpack. `capture` makes
those records from a node, and `rebuild` makes a node from them.
"""

import struct
import zlib
from typing import Final

import msgspec

from fabric_core.errors import ProtocolError
from fabric_core.limits import OLDEST_STATE_VERSION, STATE_VERSION
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.snapshot import schema
from fabric_core.snapshot.capture import Capture
from fabric_core.snapshot.rebuild import Memories, Rebuild
from fabric_core.snapshot.schema import SnapshotError

__all__ = ["SnapshotError", "restore", "snapshot"]

MAGIC: Final = b"nodefabric state"
HEADER: Final = struct.Struct("<16sII")
DAMAGE: Final = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def snapshot(node: Node) -> memoryview:
    """Save the node, between two passes. This recalls direct links and the memory that NICs hold.

    The node stays usable, but driving it again moves the shared rings and so makes the snapshot invalid.
    """
    node.links.recall_all()
    for link in [link for peer in node.peers.values() for link in peer.trunk.links]:
        link.recall()  # only its link knows of a frame that is acknowledged but still held
    data = bytearray(HEADER.size)
    msgspec.msgpack.Encoder().encode_into(Capture(node).node(), data, HEADER.size)
    return seal(STATE_VERSION, data)


def restore(data: bytes | memoryview, settings: Settings, memories: Memories, now: int) -> Node:
    """Build the node again, on the same clock. Raises `SnapshotError`.

    `memories[life][region]` is each attached mailbox's shared memory; region 0 is its arena. The
    node has no links: its driver dials every peer that is joined or wanted, and wakes every client.
    """
    _, body = unseal(data)
    try:
        saved = msgspec.msgpack.decode(body, type=schema.SavedNode)
        return Rebuild(saved, settings, memories, now).node
    except (msgspec.DecodeError, ProtocolError, struct.error, *DAMAGE) as error:
        raise SnapshotError(f"the snapshot is damaged: {error}") from error


def seal(version: int, data: bytearray) -> memoryview:
    """Fill in the header that `data` has room for. The body may be large, and is not copied."""
    view = memoryview(data)
    HEADER.pack_into(view, 0, MAGIC, version, zlib.crc32(view[HEADER.size :]))
    return view


def unseal(data: bytes | memoryview) -> tuple[int, memoryview]:
    if len(data) < HEADER.size or data[: len(MAGIC)] != MAGIC:
        raise SnapshotError("this is not a snapshot of a nodefabric daemon")
    _, version, checksum = HEADER.unpack_from(data)
    if not OLDEST_STATE_VERSION <= version <= STATE_VERSION:
        raise SnapshotError(
            f"the snapshot has format {version}, and this release reads formats {OLDEST_STATE_VERSION} to "
            f"{STATE_VERSION}. Stop the daemon and start it anew"
        )
    body = memoryview(data)[HEADER.size :]
    if zlib.crc32(body) != checksum:
        raise SnapshotError("the snapshot is damaged: its checksum is wrong")
    return version, body
