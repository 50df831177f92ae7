"""Lays the frames of a Dask message out as one head and any number of bodies.

The head holds every frame's size and kind, then the small frames. A large frame travels by itself,
straight from where it lies, into a buffer that is freed with the array built on it. Shards of one array
share a buffer, so that Dask joins them without a copy.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import groupby
from typing import Final

from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview

from fabric_core.limits import KIB

FrameData = bytes | memoryview

LARGE: Final = 32 * KIB
ALIGNMENT: Final = 16

# Kinds of frame: one inside the head, or a shard of an array that travels as a body.
INSIDE: Final = 0
FIRST_SHARD: Final = 1
NEXT_SHARD: Final = 2

_COUNT = struct.Struct("<Q")
_PADDING = [bytes(-size % ALIGNMENT) for size in range(ALIGNMENT)]


def _owner(frame: object) -> int:
    return id(frame.obj if isinstance(frame, memoryview) else frame)


def pack(frames: Sequence[FrameData]) -> tuple[bytes, list[FrameData]]:
    """The head, and the bodies to send after it."""
    sizes: list[int] = []
    kinds = bytearray()
    inside: list[FrameData] = []
    bodies: list[FrameData] = []
    for _, run in groupby(frames, _owner):
        shards = [shard if isinstance(shard, bytes) else ensure_memoryview(shard) for shard in run]
        sizes += map(len, shards)
        if sum(map(len, shards)) >= LARGE:
            kinds += bytes([FIRST_SHARD] + [NEXT_SHARD] * (len(shards) - 1))
            bodies += shards
        else:
            for shard in shards:
                kinds.append(INSIDE)
                inside += shard, _PADDING[len(shard) % ALIGNMENT]
    table = struct.pack(f"<Q{len(sizes)}Q{len(sizes)}s", len(sizes), *sizes, kinds)
    return b"".join((table, _PADDING[len(table) % ALIGNMENT], *inside)), bodies


def unpack(head: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """Every frame, and those among them that the bodies have yet to fill."""
    (count,) = _COUNT.unpack_from(head)
    *sizes, kinds = struct.unpack_from(f"<{count}Q{count}s", head, _COUNT.size)
    offset = _COUNT.size + 9 * count
    frames: list[memoryview] = []
    bodies: list[memoryview] = []
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        if kind == INSIDE:
            start = offset + -offset % ALIGNMENT
            offset = start + size
            frames.append(head[start:offset])
            continue
        if kind == FIRST_SHARD:
            end = index + 1
            while end < count and kinds[end] == NEXT_SHARD:
                end += 1
            rest = host_array(sum(sizes[index:end]))
        bodies.append(rest[:size])
        frames.append(bodies[-1])
        rest = rest[size:]
    return frames, bodies
