# compile: cython
"""The link from a node to itself, so that same-node messages take the same path as all others."""

from __future__ import annotations

from fabric_core.limits import MAX_CHUNK, NEVER
from fabric_core.native.fifo import Fifo
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import CHUNK


class Loopback(Link):
    """Hands frames back to its own trunk. It cannot lose one, so it keeps no count and sends no ack."""

    def __init__(self) -> None:
        super().__init__("local", "local", 0, 0)
        self.gauge.window = NEVER
        self.gauge.chunk = MAX_CHUNK
        self._frames: Fifo[Frame] = Fifo()

    def send(self, frame: Frame, now: int) -> None:
        if frame.kind >= CHUNK:
            self._frames.push(frame)
            self.written = True

    def flush(self) -> None:
        while self._frames.count and self.port is not None:
            frame: Frame = self._frames.pop()
            self.port.accept(frame)
            frame.acknowledge()
        self.request_flush()  # the acks may have made room in the sequence's window

    def close(self) -> None:
        self._frames.drain()
