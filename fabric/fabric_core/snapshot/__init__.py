"""Saves all of a node that outlives its links, so that another process can carry on with it.

A snapshot is a header (magic, `STATE_VERSION`, CRC-32) and then the records of `records.py` in msgpack.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import Final

import msgspec

from fabric_core.limits import STATE_VERSION
from fabric_core.native.memory import Memory
from fabric_core.node.node import Node
from fabric_core.node.receiving import unshelve_receives
from fabric_core.node.sending import unshelve_sends
from fabric_core.node.state import Settings
from fabric_core.snapshot.capture import Capture
from fabric_core.snapshot.rebuild import Rebuild
from fabric_core.snapshot.records import NodeState, SnapshotError

__all__ = ["SnapshotError", "restore", "snapshot"]

MAGIC: Final = b"nodefabric state"
HEADER: Final = struct.Struct("<16sII")


def snapshot(node: Node) -> bytes:
    """Call it between passes. It recalls what NICs hold, which may cost a link; the node stays usable.

    The snapshot is valid only until the node is driven again, since that moves the shared rings.
    """
    links = [link for peer in node.peers.values() for link in peer.trunk.links]
    for link in links:
        link.recall()  # a frame that is acknowledged but still held is known to its link alone
    for mailbox in node.home.mailboxes.values():  # the format has one form for an offer, answered or not
        unshelve_sends(mailbox)
        unshelve_receives(mailbox)
    return seal(msgspec.msgpack.encode(Capture(node).state()))


def restore(data: bytes, settings: Settings, memories: Mapping[int, Mapping[int, Memory]], now: int) -> Node:
    """Build the node again, on the same clock. Raises `SnapshotError`, and never writes to `memories`.

    `memories[life][region]` is each attached mailbox's shared memory; region 0 is its arena. The
    node has no links: its driver dials every peer that is joined or wanted, and wakes every client.
    """
    try:
        return Rebuild(msgspec.msgpack.decode(unseal(data), type=NodeState), settings, memories, now).node()
    except (msgspec.DecodeError, LookupError, OverflowError, RecursionError, ValueError) as error:
        raise SnapshotError(f"the snapshot is damaged: {error}") from error


def seal(body: bytes) -> bytes:
    return HEADER.pack(MAGIC, STATE_VERSION, zlib.crc32(body)) + body


def unseal(data: bytes) -> memoryview:
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise SnapshotError("this is not a snapshot of a nodefabric daemon")
    _, version, checksum = HEADER.unpack_from(data)
    if version != STATE_VERSION:
        raise SnapshotError(
            f"the snapshot has format {version}, and this release reads format {STATE_VERSION}. "
            "Stop the daemon and start it anew"
        )
    body = memoryview(data)[HEADER.size :]
    if zlib.crc32(body) != checksum:
        raise SnapshotError("the snapshot is damaged: its checksum is wrong")
    return body
