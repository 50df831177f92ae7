"""What the groups of a process share: one endpoint, and the threads that work while the model computes."""

from __future__ import annotations

import atexit
import os
import re
import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from time import monotonic
from typing import ClassVar, Final, Protocol

from torch.distributed import Store

from fabric_core.native.memory import Memory, allocate, borrow
from nodefabric import FabricError, sync
from nodefabric._endpoint.attachment import Attachment
from nodefabric._endpoint.base import core_of
from nodefabric._job.joining import CONNECT_TIMEOUT, find_or_start_daemon
from nodefabric._job.place import RANK_VARIABLES
from nodefabric._libnf.core import Core, Request

TICK: Final = 0.1  # seconds between checks for overdue work
CLOSE_TIMEOUT: Final = 10.0
MOST_CALLBACKS: Final = 256  # how many callbacks of futures may block at the same time


class Driven(Protocol):
    request: Request

    def expire(self, now: float) -> bool: ...


def _job_name(store: Store) -> str:
    """Without a launcher, as under `mp.spawn`, the job is named after the store that its ranks share."""
    if any(name in os.environ for name in ("FABRIC_JOB", *RANK_VARIABLES)):
        return ""
    while inner := getattr(store, "underlying_store", None):
        store = inner
    location = [str(getattr(store, field)) for field in ("host", "port", "path") if hasattr(store, field)]
    return re.sub(r"[^\w.]+", "-", "-".join(["torch", *location]), flags=re.ASCII)


class Runtime:
    """Opened with the first group, and closed with the last."""

    _lock: ClassVar[threading.Lock] = threading.Lock()
    _current: ClassVar[Runtime | None] = None

    def __init__(self, rank: int, store: Store) -> None:
        name = f"torch-{rank}-{secrets.token_hex(4)}"
        self._endpoint = sync.Endpoint(
            Attachment(name, find_or_start_daemon(), CONNECT_TIMEOUT, _job_name(store))
        )
        self.address = self._endpoint.address
        self.core: Core = core_of(self._endpoint)
        self._groups = 0
        self._handed: SimpleQueue[Driven | None] = SimpleQueue()
        self._driver = threading.Thread(target=self._drive, name="nodefabric torch", daemon=True)
        self._driver.start()
        # A future's callback may start a collective and wait for it, as PowerSGD does. So callbacks run
        # neither inside the core nor on the driver, and a blocked callback delays no other.
        self._callers = ThreadPoolExecutor(MOST_CALLBACKS, "nodefabric torch futures")
        atexit.register(self._close)

    @classmethod
    def acquire(cls, rank: int, store: Store) -> Runtime:
        with cls._lock:
            if cls._current is None or cls._current.core.failure is not None:
                cls._current = cls(rank, store)
            cls._current._groups += 1
            return cls._current

    def release(self) -> None:
        with self._lock:
            self._groups -= 1
            if not self._groups:
                self._close()

    def _close(self) -> None:
        atexit.unregister(self._close)
        if self.core.inherited:
            return
        self._handed.put(None)
        self._endpoint._close(True, CLOSE_TIMEOUT)
        self._driver.join()
        self._callers.shutdown(wait=False)

    def scratch(self, size: int) -> Memory:
        """Memory that the daemon writes to directly, and whose pages are used again once it is dropped."""
        try:
            return borrow(self._endpoint.alloc(size), True)
        except FabricError:  # the user's budget is spent; a dead daemon is for the collective to report
            return allocate(size)

    def drive(self, work: Driven) -> None:
        """Make progress on a helper thread until `work` has finished, and fail it when its time is up."""
        self._handed.put(work)

    def _drive(self) -> None:
        works: deque[Driven] = deque()
        next_check = 0.0
        while self._accept_work(works):
            # A wait for one request advances them all.
            if self.core.wait(works[0].request, TICK):
                works.popleft()
            if (now := monotonic()) >= next_check:
                next_check = now + TICK
                works = deque(work for work in works if not work.expire(now))

    def _accept_work(self, works: deque[Driven]) -> bool:
        """Add what was handed over, sleeping while there is nothing to do. False once the runtime closes."""
        while not works or not self._handed.empty():
            if (work := self._handed.get()) is None:
                return False
            works.append(work)
        return True

    def call(self, callback: Callable[[], object]) -> None:
        try:
            self._callers.submit(callback)
        except RuntimeError:  # the interpreter is exiting
            callback()

    @classmethod
    def _forget(cls) -> None:
        cls._lock = threading.Lock()
        cls._current = None


os.register_at_fork(after_in_child=Runtime._forget)
