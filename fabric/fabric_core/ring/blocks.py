# compile: cython
"""Stores very many small entries in a list of blocks.

No entry is a Python object, and removing an entry moves at most one block.
"""

from __future__ import annotations

from fabric_core.native.memory import Memory


class Block:
    """Holds entries from `start` to `end`. Their keys are at most `key`; those of later blocks are above."""

    def __init__(self, memory: Memory, key: int) -> None:
        self.memory = memory
        self.key = key
        self.start = 0
        self.end = 0


def seek(blocks: list[Block], key: int) -> int:
    """The index of the only block that can hold `key`, or the length of the list."""
    low: int = 0
    high: int = len(blocks)
    while low < high:
        middle: int = (low + high) // 2
        block: Block = blocks[middle]
        if block.key < key:
            low = middle + 1
        else:
            high = middle
    return low


def cut(blocks: list[Block], index: int, at: int, size: int) -> None:
    """Remove an entry. A block that is left mostly empty shrinks, unless it is the last and still filling."""
    block: Block = blocks[index]
    block.end -= size
    block.memory.copy(at, block.memory, at + size, block.end - at)
    used = block.end - block.start
    if not used:
        del blocks[index]
    elif 4 * used < block.memory.size and index + 1 < len(blocks):
        block.memory = block.memory.clone(block.start, used)
        block.start = 0
        block.end = used
