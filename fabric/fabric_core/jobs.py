"""What a daemon knows of the jobs on its node, and tells `fabricctl jobs`."""

from __future__ import annotations

from typing import Final

import msgspec

MOST: Final = (1 << 63) - 1  # sums stop here: clients write their own counts, and the formats hold 63 bits


class Traffic(msgspec.Struct, frozen=True, array_like=True):
    """The bytes of payload in finished sends and receives, and the number of those sends."""

    tx_bytes: int = 0
    rx_bytes: int = 0
    messages: int = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*(min(ours + theirs, MOST) for ours, theirs in self._beside(other)))

    def beyond(self, other: Traffic) -> Traffic:
        """By how much each count exceeds the same count of `other`, or 0."""
        return Traffic(*(max(ours - theirs, 0) for ours, theirs in self._beside(other)))

    def _beside(self, other: Traffic) -> list[tuple[int, int]]:
        return list(zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True))


class JobPart(msgspec.Struct, omit_defaults=True):
    """A job's part on one node, from the opening of its first endpoint there to the closing of its last."""

    name: str
    uid: int
    began: float  # by the node's own clock, in seconds since 1970
    ended: float | None = None
    scheduler_ids: list[str] = []  # the job's own id first, then others that the scheduler's tools show
    size: int = 0  # the ranks of the whole job, if its launcher says
    command: list[str] = []
    ranks: int = 0  # processes that have opened an endpoint
    endpoints: list[str] = []  # the names of those that are open
    traffic: Traffic = Traffic()
    link_failures: dict[str, int] = {}  # those that the job survived, by the peer at the other end


class JobsReport(msgspec.Struct):
    """One node's jobs. A daemon that keeps no accounts sends a `NodeReport`, of which only `node` is read."""

    node: str
    now: float = 0.0
    parts: list[JobPart] = []
