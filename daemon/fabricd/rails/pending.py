"""Limits the connections that have not proved the key yet, so that a stranger cannot keep peers out."""

import asyncio
import resource
from collections import Counter

from fabric_core.limits import MAX_PENDING_HANDSHAKES


class PendingHandshakes:
    """A bounded set of pending handshakes. A new one always gets in, and the least promising is evicted."""

    def __init__(self, share: int) -> None:
        """`share` is how many such sets the daemon has. Together they take a quarter of its descriptors."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = max(min(MAX_PENDING_HANDSHAKES, descriptors // 4 // share), 2)
        self._handshakes: dict[asyncio.Task[None], str] = {}  # with the address of each, oldest first
        self._spoken: set[asyncio.Task[None]] = set()

    def enter(self, handshake: asyncio.Task[None], source: str) -> str:
        """Add a handshake. Returns the address of the one that was evicted for it, or ""."""
        evicted = self.evict() if len(self._handshakes) >= self._capacity else ""
        self._handshakes[handshake] = source
        handshake.add_done_callback(self._leave)
        return evicted

    def has_spoken(self) -> None:
        """Note that the current task's handshake has received a well-formed hello."""
        if (handshake := asyncio.current_task()) in self._handshakes:
            self._spoken.add(handshake)

    def evict(self) -> str:
        """Cancel the oldest handshake from the most crowded address, preferring one that has sent nothing."""
        if not self._handshakes:
            return ""
        source = Counter(self._handshakes.values()).most_common(1)[0][0]
        crowd = (task for task, address in self._handshakes.items() if address == source)
        handshake = min(crowd, key=self._spoken.__contains__)
        self._leave(handshake)
        handshake.cancel()
        return source

    def clear(self) -> None:
        for handshake in self._handshakes:
            handshake.cancel()

    def _leave(self, handshake: asyncio.Task[None]) -> None:
        self._handshakes.pop(handshake, None)
        self._spoken.discard(handshake)
