# compile: cython
"""Cutting, joining and reordering the bytes of a collective."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fabric_core.native.memory import Memory, allocate


class SizeMismatch(ValueError):
    """The ranks of a collective disagree on how many bytes it moves."""

    def __init__(self, given: int, expected: int) -> None:
        super().__init__(f"a rank gave {given} bytes where {expected} were expected; all must agree on sizes")


def place(data: Memory, target: Memory | None) -> Memory:
    """Copy `data` to the start of `target`, if there is one, as a receive would."""
    if target is None or target is data:
        return data
    if data.size > target.size:
        raise SizeMismatch(data.size, target.size)
    target.copy(0, data, 0, data.size)
    return target


def total_size(parts: Iterable[Memory]) -> int:
    part: Memory
    total: int = 0
    for part in parts:
        total += part.size
    return total


def joined(parts: Sequence[Memory]) -> Memory:
    part: Memory
    whole = allocate(total_size(parts))
    offset: int = 0
    for part in parts:
        whole.copy(offset, part, 0, part.size)
        offset += part.size
    return whole


def spread(whole: Memory, parts: Sequence[Memory]) -> None:
    """Undo `joined`, into the given parts."""
    part: Memory
    if whole.size != total_size(parts):
        raise SizeMismatch(whole.size, total_size(parts))
    offset: int = 0
    for part in parts:
        part.copy(0, whole, offset, part.size)
        offset += part.size


def cut(whole: Memory, sizes: Iterable[int]) -> list[Memory]:
    """Consecutive parts of `whole`."""
    size: int
    parts = []
    offset: int = 0
    for size in sizes:
        parts.append(whole.part(offset, size))
        offset += size
    return parts


def shares(whole: Memory, count: int, itemsize: int = 1) -> list[Memory]:
    """`count` parts of whole items, as equal as can be."""
    each: int = whole.size // itemsize // count
    spare: int = whole.size // itemsize % count
    return cut(whole, [(each + 1) * itemsize] * spare + [each * itemsize] * (count - spare))


def segments(whole: Memory, size: int) -> list[Memory]:
    """Parts of `size` bytes, and a last that may be shorter."""
    rest: int = whole.size % size
    return cut(whole, [size] * (whole.size // size) + ([rest] if rest else []))


def bundle(rows: list[Memory], receivers: list[int], block: int) -> Memory:
    """The blocks that the senders of `rows` have for `receivers`, ordered by receiver and then by sender."""
    row: Memory
    receiver: int
    blocks = allocate(len(rows) * len(receivers) * block)
    offset: int = 0
    for receiver in receivers:
        for row in rows:
            blocks.copy(offset, row, receiver * block, block)
            offset += block
    return blocks


def unbundle(
    blocks: Memory, index: int, receivers: int, senders: list[int], block: int, column: Memory
) -> None:
    """Put the blocks of a bundle's `index`-th receiver into its column, each at its sender's place."""
    sender: int
    if blocks.size != receivers * len(senders) * block:
        raise SizeMismatch(blocks.size // (receivers * len(senders)), block)
    offset: int = index * len(senders) * block
    for sender in senders:
        column.copy(sender * block, blocks, offset, block)
        offset += block
