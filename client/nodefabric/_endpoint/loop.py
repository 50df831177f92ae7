# compile: cython
"""Lets tasks of an asyncio loop wait for an endpoint's requests."""

from __future__ import annotations

import asyncio
import time
from _thread import get_ident
from collections.abc import Callable
from typing import Final

from fabric_core.limits import MILLISECOND
from fabric_core.native.system import clock
from nodefabric._libnf.core import Core, Request

TURN: Final = 1 * MILLISECOND  # the longest that a task keeps the loop because its requests are always ready
MAX_SKIPS: Final = 256
RETRY: Final = 0.01  # seconds, while there is no memory for the next message
MAX_RETRIES: Final = 100


class Waker:
    """Ends one task's wait, from whichever thread finishes a request."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.future: asyncio.Future[None] = loop.create_future()
        self._loop = loop
        self._thread: object = get_ident()

    def __call__(self, request: object) -> None:
        """Nothing else would wake the task, so this outlasts a brief shortage of memory."""
        retries: int = MAX_RETRIES
        while True:
            try:
                return self._wake(request)
            except MemoryError:
                if not retries:
                    raise
            retries -= 1
            time.sleep(RETRY)

    def _wake(self, request: object) -> None:
        if get_ident() != self._thread:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self, request)
        elif not self.future.done():
            self.future.set_result(None)


def answer_doorbell(
    core: Core, wanted: Callable[[], object], on_starved: Callable[[], None] | None = None
) -> None:
    """Take what has arrived, and ask for the doorbell to be signalled again if `wanted()` is true.

    `on_starved` is called if a message had to stay in its ring for want of memory.
    """
    if not core.listen(bool(wanted())):
        delay = RETRY if core.starved else 0
        asyncio.get_running_loop().call_later(delay, answer_doorbell, core, wanted, on_starved)
    if core.starved and on_starved is not None:
        on_starved()


def any_finished(requests: list[Request]) -> bool:
    request: Request
    for request in requests:  # noqa: SIM110 (a generator would need memory)
        if request.finished:
            return True
    return False


class LoopWaiter:
    """A wait first spins, for as long as that has been paying off, and then sleeps in the loop."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._loop: asyncio.AbstractEventLoop | None = None
        self._doorbell = -1
        self._sleepers: set[Waker] = set()
        self._impatient: set[Waker] = set()  # the sleepers that a shortage of memory wakes
        self._yielded_at = 0
        self._calls = 0
        self._skips = 0
        self._backoff = 0

    def ready(self, request: Request) -> bool:
        """Whether the task may go on without `wait`."""
        while not request.finished and not self._core.poll() and not request.finished and self._spin():
            pass
        self._calls += 1
        return request.finished and (self._calls & 7 != 0 or clock() - self._yielded_at < TURN)

    def _spin(self) -> bool:
        if self._skips:
            self._skips -= 1
            return False
        # Spinning holds the loop up, and is in vain when the answer must come from another of its tasks.
        if self._core.spin():
            self._backoff //= 2
            return True
        self._skips = self._backoff
        self._backoff = min(2 * self._backoff + 1, MAX_SKIPS)
        return False

    async def wait(self, requests: list[Request], *, patient: bool = False) -> None:
        """Wait until one of the requests has finished, and give the loop a turn even if one already has.

        Unless the wait is `patient`, a shortage of memory ends it with `MemoryError`. The task may well hold
        the memory that is lacking, and nothing would arrive until it freed some.
        """
        if not patient and not self._core.has_headroom():
            self._core.wait_any(requests, RETRY)  # without the loop, which would die of the shortage
        elif any_finished(requests):
            await asyncio.sleep(0)
        else:
            began = clock()
            waker = self.enlist(requests)
            try:
                if not patient:
                    self._impatient.add(waker)
                await waker.future
            finally:
                self._impatient.discard(waker)
                self.discharge(requests, waker)
            self._core.slept(clock() - began)
        self._yielded_at = clock()
        if not any_finished(requests):
            raise MemoryError("there is too little memory to take in messages; they wait for a later receive")

    def _wake_impatient(self) -> None:
        for waker in self._impatient:
            waker(None)

    async def outlast(self, request: Request) -> None:
        """Until a request that was given up lets go of its buffer, however often the task is cancelled."""
        while not request.finished:
            try:  # noqa: SIM105 (the caller raises its own)
                await self.wait([request], patient=True)
            except asyncio.CancelledError:
                pass

    def enlist(self, requests: list[Request]) -> Waker:
        if self._core.inherited:
            self._core.check()
        loop = asyncio.get_running_loop()
        listener = self._core, self._sleepers.__len__, self._wake_impatient
        if loop is not self._loop and self._core.doorbell >= 0:
            self.leave()
            self._doorbell = self._core.loop_doorbell()
            loop.add_reader(self._doorbell, answer_doorbell, *listener)
            self._loop = loop  # only now, so that the next wait tries again if that had no memory
        waker = Waker(loop)
        self._sleepers.add(waker)
        request: Request
        for request in requests:
            request.waiters += 1
            self._core.on_done(request, waker)
        answer_doorbell(*listener)
        return waker

    def discharge(self, requests: list[Request], waker: Waker) -> None:
        self._sleepers.discard(waker)
        request: Request
        for request in requests:
            request.waiters -= 1
            self._core.forget(request, waker)

    def leave(self) -> None:
        if self._loop is not None and not self._loop.is_closed() and not self._core.inherited:
            self._loop.remove_reader(self._doorbell)
        self._loop = None
