"""What a daemon knows of the jobs on its node, and tells `fabricctl jobs`."""

from __future__ import annotations

from typing import Final

import msgspec

MOST: Final = (1 << 63) - 1  # a client writes its own counts, and no sum of them may outgrow the formats


class Traffic(msgspec.Struct, frozen=True, array_like=True):
    """The payload of the sends and receives that have finished, and how many sends those were."""

    tx_bytes: int = 0
    rx_bytes: int = 0
    messages: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*(min(ours + theirs, MOST) for ours, theirs in self._beside(other)))

    def beyond(self, other: Traffic) -> Traffic:
        """By how much each count exceeds the other's, if it does."""
        return Traffic(*(max(ours - theirs, 0) for ours, theirs in self._beside(other)))

    def _beside(self, other: Traffic) -> list[tuple[int, int]]:
        return list(zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True))


class JobPart(msgspec.Struct, omit_defaults=True):
    """A job's stay on one node, from the opening of its first endpoint there to the closing of its last."""

    name: str
    uid: int
    began: float  # by the node's own clock, in seconds since 1970
    ended: float | None = None
    scheduler_ids: list[str] = []  # the job's own, and then any other by which the scheduler's tools show it
    size: int = 0  # of the whole job, if its launcher says
    command: list[str] = []
    ranks: int = 0  # processes that have opened an endpoint
    endpoints: list[str] = []  # the names of those that are open
    traffic: Traffic = Traffic()
    link_failures: dict[str, int] = {}  # that it rode out, by the peer at the link's other end


class JobsReport(msgspec.Struct):
    """A daemon that keeps no accounts answers with its waits, of which only `node` is read."""

    node: str
    now: float = 0.0
    parts: list[JobPart] = []
