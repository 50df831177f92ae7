"""The launcher's own stdin, stdout and stderr. Each may block for ever, so each is served by a thread."""

import asyncio
import contextlib
import errno
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from fabric_core.limits import KIB, MIB
from fabricctl.common import plain

MAX_LINE = 16 * MIB
T = TypeVar("T")


class _Worker:
    """Makes calls in order on a thread that, unlike an executor's, does not keep the process from exiting."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((future, function))
        return asyncio.wrap_future(future)

    def _work(self) -> None:
        # In the background of a shell, a read from the terminal then fails instead of stopping the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while True:
            future, function = self._calls.get()
            try:
                future.set_result(function())
            except OSError as error:
                future.set_exception(error)


class Terminal:
    """Merges the ranks' output so that no line is split, and reads input for rank 0."""

    def __init__(self, tagged: bool, alone: bool) -> None:
        self._tagged = tagged
        self._verbatim = alone and not tagged  # with nothing to mix with, prompts and binary data pass
        self._unfinished: dict[tuple[int, int], bytearray] = {}
        self._reader, self._writer = _Worker(), _Worker()

    async def read(self) -> bytes:
        return await self._reader.call(_read)

    async def write(self, rank: int, stream: int, data: bytes) -> None:
        if not self._verbatim:
            held = self._unfinished.setdefault((rank, stream), bytearray())
            end = data.rfind(b"\n") + 1
            if not end:
                held += data
                if len(held) >= MAX_LINE:
                    await self.write(rank, stream, b"\n")
                return
            data, held[:] = bytes(held) + data[:end], data[end:]
        if self._tagged:
            data = b"".join(b"[%d] %b\n" % (rank, line) for line in data[:-1].split(b"\n"))
        await self._writer.call(lambda: _write(stream, data))

    async def finish(self, rank: int) -> None:
        """End the lines that a rank left open."""
        for stream in (1, 2):
            if self._unfinished.get((rank, stream)):
                await self.write(rank, stream, b"\n")

    async def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            await self._writer.call(lambda: _write(2, f"fabricctl: {plain(text)}\n".encode()))


def _read() -> bytes:
    while True:
        try:
            select.select([0], [], [])
            return os.read(0, 64 * KIB)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return b""
            time.sleep(0.2)


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # another program on the same pipe or terminal made it non-blocking
            select.select([], [fd], [])
