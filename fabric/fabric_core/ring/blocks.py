# compile: cython
"""Very many small entries in a list of blocks, so that none is an object and no step moves them all."""

from __future__ import annotations

from fabric_core.native.memory import Memory


class Block:
    """Entries from `start` to `end`. None has a key above `key`, and those of the next block all do."""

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
    """Remove an entry. Only the last block, which is still being filled, may stay mostly empty."""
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
