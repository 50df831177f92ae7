"""Repeats a dial until it is no longer needed, and faster while a peer is about to time out."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable
from typing import Final, Protocol

from fabric_core.errors import ProtocolError
from fabricd.rails.base import HANDSHAKE_TIMEOUT, NOT_LISTENING, UNROUTED

FIRST_PAUSE: Final = 0.02


def cause(error: BaseException) -> str:
    """A failed dial, in words for a log."""
    if isinstance(error, ConnectionRefusedError):
        return NOT_LISTENING
    if isinstance(error, TimeoutError):
        return str(error) or f"no answer in {HANDSHAKE_TIMEOUT:g} s. Is a firewall in the way?"
    if isinstance(error, OSError) and error.errno:
        return UNROUTED.get(error.errno) or os.strerror(error.errno).lower()
    return str(error)


class Goal(Protocol):
    def needed(self) -> bool: ...

    def longest_pause(self) -> float: ...

    def urgent(self) -> bool:
        """Whether to begin an attempt after each pause, even while earlier ones still wait for an answer."""

    def failed(self, reason: str) -> None: ...


class Retry:
    """Repeats `attempt`, with growing pauses, while its goal is needed."""

    def __init__(self, goal: Goal, attempt: Callable[[], Awaitable[None]]) -> None:
        self.failures = 0
        self._goal = goal
        self._attempt = attempt
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, delay: float) -> None:
        """Start an attempt within `delay`, unless one is under way and the goal is not urgent."""
        if not self._goal.needed() or (self._tasks and not self._goal.urgent()):
            return
        loop = asyncio.get_running_loop()
        if self._timer is not None:
            if self._due <= loop.time() + delay:
                return
            self._timer.cancel()
        self._due = loop.time() + delay
        self._timer = loop.call_later(max(delay, 0.001), self._fire)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self._tasks:
            self._tasks.pop().cancel()

    def pause(self) -> float:
        # Jitter keeps a cluster that lost the same peer from dialling it in step.
        longest = min(FIRST_PAUSE * (1 << min(self.failures, 16)), self._goal.longest_pause())
        return longest * random.uniform(0.7, 1)

    def _fire(self) -> None:
        self._timer = None
        if self._goal.needed():
            task = asyncio.create_task(self._run())
            self._tasks.add(task)
            task.add_done_callback(self._finished)
            # If urgent, overlap the attempts: the kernel repeats a lost SYN only after a second, which may be
            # too late.
            self.start(self._goal.longest_pause())

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await self._attempt()
        except (OSError, ProtocolError) as error:
            if self._goal.needed():
                self._goal.failed(cause(error))

    def _finished(self, task: asyncio.Task[None]) -> None:
        if task in self._tasks:
            self._tasks.remove(task)
            self.failures += self._goal.needed()
            self.start(self.pause())
            if not task.cancelled():
                task.result()
