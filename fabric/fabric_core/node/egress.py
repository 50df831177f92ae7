# compile: cython
"""The two ends of a channel as the trunk sees them: the remote life, and the local life's lanes."""

from __future__ import annotations

from typing import Final

from fabric_core.node.credits import Grant
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Trunk
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import OFFER, WITHDRAW

FEW: Final = 64


class Remote:
    """One life of an endpoint on a peer."""

    def __init__(self, node: str, uid: int, name: str, life: int, handle: int, credit: int) -> None:
        self.node = node
        self.uid = uid
        self.name = name
        self.life = life
        self.handle = handle  # the number by which local clients know this life
        self.credit = credit  # bytes of payload that this node may still send it without being asked
        self.ended = False


class Egress:
    """What one local life uses to send to one peer.

    It has a lane for ordered frames, a lane for chunks, and the credit that this life has granted the peer.
    """

    def __init__(self, life: int, trunk: Trunk, lane: Lane, bulk: Lane, grant: Grant) -> None:
        self.life = life
        self.trunk = trunk
        self.lane = lane
        self.bulk = bulk
        self.grant = grant
        self._withdrawals = 0

    def frame(self, kind: int, target: int, message: int) -> Frame:
        frame = Frame()
        frame.kind = kind
        frame.source = self.life
        frame.target = target
        frame.message = message
        return frame

    def send(self, frame: Frame) -> None:
        self.trunk.send(self.lane, frame)

    def withdraw(self, target: int, message: int, flags: int) -> None:
        """Queue a WITHDRAW.

        A program may time out and retry without end while the link is down, so cancelled offers are removed
        from the lane from time to time.
        """
        self._withdrawals += 1
        if self._withdrawals >= FEW and 4 * self._withdrawals >= self.lane.frames.count:
            self._withdrawals = 0
            self._cancel_pairs()
        frame = self.frame(WITHDRAW, target, message)
        frame.flags = flags
        self.send(frame)

    def _cancel_pairs(self) -> None:
        """Remove from the lane each OFFER whose WITHDRAW is queued too, together with that WITHDRAW."""
        frames: list[Frame] = self.lane.frames.drain()
        offers: set[int] = set()
        cancelled: set[int] = set()
        frame: Frame
        for frame in frames:
            if frame.source == self.life and frame.kind == OFFER:
                offers.add(frame.message)
            elif frame.source == self.life and frame.kind == WITHDRAW and frame.message in offers:
                cancelled.add(frame.message)
        for frame in frames:
            paired = frame.source == self.life and frame.kind in (OFFER, WITHDRAW)
            if not paired or frame.message not in cancelled:
                self.lane.frames.push(frame)
