"""Cutting and joining the bytes of a collective."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fabric_core.native.memory import Memory, allocate

NOTICE_SIZE = 181  # see `agreement`; a prime, so that few other messages have exactly this size


class SizeMismatch(ValueError):
    """The ranks of a collective disagree on how many bytes it moves."""

    def __init__(self, given: int, expected: int) -> None:
        fact = f"a rank gave {given} bytes where {expected} were expected"
        if NOTICE_SIZE in (given, expected):  # a notice's own size says nothing of its sender's buffer
            fact = f"one rank gave {expected if given == NOTICE_SIZE else given} bytes, and another did not"
        if min(given, expected) < 0:  # a digest from `agreement.summary`
            fact = "the ranks' lists of sizes differ"
        super().__init__(f"{fact}; all must agree on sizes")


class ReportedMismatch(SizeMismatch):
    """A mismatch that another rank has noticed and reported."""

    def __init__(self, report: str) -> None:
        ValueError.__init__(self, report)


def total_size(parts: Iterable[Memory]) -> int:
    return sum([part.size for part in parts])


def joined(parts: Sequence[Memory]) -> Memory:
    whole, offset = allocate(total_size(parts)), 0
    for part in parts:
        whole.copy(offset, part, 0, part.size)
        offset += part.size
    return whole


def cut(whole: Memory, sizes: Iterable[int]) -> list[Memory]:
    """Consecutive parts of `whole`."""
    parts, offset = [], 0
    for size in sizes:
        parts.append(whole.part(offset, size))
        offset += size
    return parts


def shares(whole: Memory, count: int, itemsize: int = 1) -> list[Memory]:
    """`count` parts of whole items, as equal as can be."""
    each, spare = divmod(whole.size // itemsize, count)
    return cut(whole, [(each + 1) * itemsize] * spare + [each * itemsize] * (count - spare))


def split(whole: Memory, size: int) -> list[Memory]:
    """Parts of `size` bytes, and a last that may be shorter."""
    count, rest = divmod(whole.size, size)
    return cut(whole, [size] * count + ([rest] if rest else []))
