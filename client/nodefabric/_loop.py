"""Lets tasks of an asyncio loop wait for an engine's requests."""

from __future__ import annotations

import asyncio
from _thread import get_ident
from typing import Final, final

from fabric_core.client.requests import Request
from fabric_core.limits import MILLISECOND
from fabric_core.native.system import clock, hush_bell
from nodefabric._engine import Engine

TURN: Final = 1 * MILLISECOND  # the longest that a task keeps the loop because its requests are always ready
MAX_SKIPS: Final = 256


class Waker:
    """Ends one task's wait, from whichever thread finishes a request."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.future: asyncio.Future[None] = loop.create_future()
        self._loop = loop
        self._thread: object = get_ident()

    def __call__(self, request: object) -> None:
        if get_ident() != self._thread:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self, request)
        elif not self.future.done():
            self.future.set_result(None)


@final
class LoopWaiter:
    """A wait first spins, for as long as that has been paying off, and then sleeps in the loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sleepers = 0
        self._yielded_at = 0
        self._calls = 0
        self._skips = 0
        self._backoff = 0

    def ready(self, request: Request) -> bool:
        """Whether the task may go on without `wait`."""
        engine = self._engine
        while not request.finished and not engine.poll() and self._spin():
            pass
        self._calls += 1
        return request.finished and (self._calls & 7 != 0 or clock() - self._yielded_at < TURN)

    def _spin(self) -> bool:
        if self._skips:
            self._skips -= 1
            return False
        # Spinning holds the loop up, and is in vain when the answer must come from another of its tasks.
        if self._engine.spin():
            self._backoff //= 2
            return True
        self._skips = self._backoff
        self._backoff = min(2 * self._backoff + 1, MAX_SKIPS)
        return False

    async def wait(self, requests: list[Request]) -> None:
        """Until one of them has finished. The loop always gets a turn."""
        if any(request.finished for request in requests):
            await asyncio.sleep(0)
        else:
            began = clock() - self._engine.spinner.limit
            waker = self._enlist(requests)
            try:
                await waker.future
            finally:
                self._discharge(requests, waker)
            self._engine.spinner.learn(clock() - began)
        self._yielded_at = clock()

    def _enlist(self, requests: list[Request]) -> Waker:
        if self._engine.inherited:
            self._engine.check()
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self.leave()
            self._loop = loop
            loop.add_reader(self._engine.bell, self._answer_bell)
        waker = Waker(loop)
        request: Request
        for request in requests:
            request.waiters += 1
            self._engine.on_done(request, waker)
        self._sleepers += 1
        self._listen()
        return waker

    def _discharge(self, requests: list[Request], waker: Waker) -> None:
        self._sleepers -= 1
        request: Request
        for request in requests:
            request.waiters -= 1
            if not request.finished and request.callbacks is not None:
                request.callbacks.remove(waker)

    def _answer_bell(self) -> None:
        hush_bell(self._engine.bell)
        self._engine.poll()
        self._listen()

    def _listen(self) -> None:
        if not self._engine.listen(self._sleepers > 0) and self._loop is not None:
            self._loop.call_soon(self._answer_bell)

    def leave(self) -> None:
        if self._loop is not None and not self._loop.is_closed() and not self._engine.inherited:
            self._loop.remove_reader(self._engine.bell)
        self._loop = None
