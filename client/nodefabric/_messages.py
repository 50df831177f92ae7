"""What receives and probes return."""

from __future__ import annotations

from fabric_core.native.memory import Memory


class Envelope:
    """Who sent a message, its tag and its size in bytes. In a job, `rank` is the sender's, or else None."""

    source: str
    tag: int
    size: int
    _rank: int

    @property
    def rank(self) -> int | None:
        return self._rank if self._rank >= 0 else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(source={self.source!r}, tag={self.tag}, size={self.size})"


class Message(Envelope):
    """An envelope with its payload."""

    _memory: Memory
    _view: memoryview | None = None

    @property
    def data(self) -> memoryview:
        """Writable, 16-byte aligned, and the caller's to keep."""
        if self._view is None:
            self._view = memoryview(self._memory)
        return self._view
