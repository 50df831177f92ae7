"""The launcher's own stdin, stdout and stderr. They may block for ever, so threads serve them."""

import asyncio
import contextlib
import errno
import os
import queue
import re
import select
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from fabric_core.limits import KIB, MIB
from fabricctl.common import plain

MAX_LINE = 16 * MIB
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r]|\r\n)|(?<=\r)(?=[^\r\n])")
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
        # With SIGTTIN blocked, a background job's read from the terminal fails, and does not stop the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while True:
            future, function = self._calls.get()
            try:
                future.set_result(function())
            except OSError as error:
                future.set_exception(error)


class Lines:
    """Merges what the ranks write to one stream, so that no line is split.

    A line that redraws itself with a carriage return may never end, so it is shown as it comes.
    """

    def __init__(self, tagged: bool) -> None:
        self._tagged = tagged
        self._held: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._drawing: int | None = None  # the rank whose unfinished line is on the screen
        self._last = b"\n"  # the last byte shown

    def take(self, rank: int, data: bytes) -> bytes:
        """Take a rank's output, and return what to show now."""
        held, end = self._held[rank], data.rfind(b"\n") + 1
        if b"\r" in data[end:] or (not end and self._drawing == rank):
            end = len(data)
        if not end:
            held += data
            return self.finish(rank) if len(held) >= MAX_LINE else b""
        data, held[:] = bytes(held) + data[:end], data[end:]
        # The bars of several ranks are drawn over each other, and anything else starts a new line.
        before = b"" if self._drawing == rank or data.startswith(b"\r") else self.end_line()
        if self._tagged:
            data = _LINE_START.sub(b"[%d] " % rank, self._last + data)[1:]
        self._last = data[-1:]
        self._drawing = None if self._last == b"\n" else rank
        return before + data

    def finish(self, rank: int) -> bytes:
        """End the line that a rank left open."""
        return self.take(rank, b"\n") if self._held.get(rank) or self._drawing == rank else b""

    def end_line(self) -> bytes:
        ending = b"" if self._drawing is None else b"\n"
        self._drawing, self._last = None, b"\n"
        return ending


class Terminal:
    """Shows the ranks' output, and reads input for rank 0."""

    def __init__(self, tagged: bool, alone: bool) -> None:
        self._verbatim = alone and not tagged  # a lone rank's prompts and binary data pass untouched
        self._lines = {1: Lines(tagged), 2: Lines(tagged)}
        self._reader, self._writer = _Worker(), _Worker()

    async def read(self) -> bytes:
        return await self._reader.call(_read)

    async def write(self, rank: int, stream: int, data: bytes) -> None:
        await self._write(stream, data if self._verbatim else self._lines[stream].take(rank, data))

    async def finish(self, rank: int) -> None:
        for stream, lines in self._lines.items():
            await self._write(stream, lines.finish(rank))

    async def say(self, text: str) -> None:
        await self.show(f"fabricctl: {plain(text)}\n".encode())

    async def show(self, lines: bytes) -> None:
        """Write the launcher's own lines to stderr."""
        with contextlib.suppress(OSError):
            await self._write(2, self._lines[2].end_line() + lines)

    async def _write(self, stream: int, data: bytes) -> None:
        if data:
            await self._writer.call(lambda: _write(stream, data))


def open_closed_streams() -> None:
    """Open /dev/null as any standard stream that is closed, or the next file opened would become it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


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
