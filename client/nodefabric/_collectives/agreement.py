"""Lets the ranks of a collective find out that they disagree on its size.

Small buffers travel whole, so their receivers see a wrong size. Bulk travels in pieces and along other paths,
where a piece could pass for a whole, or nobody would meet. So a rank with bulk first *rehearses* the small
algorithm, with a notice of its size in place of each message. A rank with a small buffer then gets a message
of the wrong size, and one with other bulk gets a notice that differs from its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._collectives.schedule import EMPTY, Post, Schedule, Ticket
from nodefabric._collectives.spans import NOTICE_SIZE


class Rehearsal(Post):
    """Carries notices for an algorithm that runs on empty buffers."""

    def __init__(self, post: Post, size: int) -> None:
        self.layout = post.layout
        self._post, self._size = post, size
        self._notice = post.room(NOTICE_SIZE)
        self._unchecked: dict[int, Ticket] = {}  # by id
        post.note(size, self._notice)

    def send(self, rank: int, data: Memory) -> Ticket:
        return self._post.send(rank, self._notice)

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        ticket = self._post.receive(rank, self._post.room(NOTICE_SIZE))
        self._unchecked[id(ticket)] = ticket
        return ticket

    def payload(self, ticket: Ticket) -> Memory:
        return EMPTY

    def wait(self, ticket: Ticket | None) -> Schedule[None]:
        yield ticket
        for key in list(self._unchecked) if ticket is None else [id(ticket)]:
            if key in self._unchecked:
                self._post.expect(self._size, self._post.payload(self._unchecked.pop(key)))


def agree(post: Post, size: int, small: Callable[[Post], Schedule[Any]]) -> Schedule[None]:
    """A rank gets past this only if all from which `small` would bring it data have the same `size`."""
    rehearsal = Rehearsal(post, size)
    for ticket in small(rehearsal):
        yield from rehearsal.wait(ticket)
    yield from rehearsal.wait(None)


def must_agree(bulk: bool, block: int, most_blocks: int = 1) -> bool:
    """Whether a rank must call `agree`, since the sizes of its messages alone could hide a mismatch.

    That holds for bulk, for unequal blocks (a negative `block`, from `summary`), and if a message of up to
    `most_blocks` blocks can be exactly as large as a notice, so that another rank would take it for one.
    """
    if bulk or block < 0:
        return True
    return block > 0 and NOTICE_SIZE % block == 0 and block * most_blocks >= NOTICE_SIZE


def summary(sizes: Sequence[int]) -> int:
    """The size of equal blocks, or else a negative digest of all their sizes."""
    return sizes[0] if min(sizes) == max(sizes) else -1 - hash(tuple(sizes)) % (1 << 62)
