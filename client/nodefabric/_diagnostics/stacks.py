"""Finds the line at which each of a program's threads and asyncio tasks is.

Nothing is recorded while the program runs: the stacks are read only when `fabricctl why` asks. Sequences of
frames go from the innermost outwards.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any, Final

import msgspec

from fabric_core.waits import INSTALLED, MAX_STACKS, MAX_TEXT, SourceLine, Stack

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task

# The packages whose frames tell a user nothing.
HIDDEN: Final = {"nodefabric", "fabric_core", "importlib", "runpy"}
NOT_THE_PROGRAM: Final = HIDDEN | {"mpi4py", "torch", "uvloop"}
STANDARD_LIBRARY: Final = (os.path.dirname(threading.__file__), "<frozen ")
MAX_DEPTH: Final = 64
MAX_TASKS: Final = 1000


def clipped(text: str, keep_end: bool = False) -> str:
    """`text`, cut to fit a report and made valid UTF-8, which a file's name need not be."""
    data = text.encode(errors="backslashreplace")
    return (data[-MAX_TEXT:] if keep_end else data[:MAX_TEXT]).decode(errors="ignore")


def _package(frame: FrameType) -> str:
    module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
    return str(module).partition(".")[0]


def _described(frame: FrameType, source: str = "") -> SourceLine:
    code = frame.f_code
    return SourceLine(
        clipped(code.co_filename, True), frame.f_lineno or 0, clipped(code.co_name), clipped(source)
    )


def _is_own(frame: FrameType) -> bool:
    """Whether the frame belongs to the program, and not to Python or to a communication library."""
    # A user's module may have a standard name, such as `wave`.
    if (package := _package(frame)) in sys.stdlib_module_names:
        return not frame.f_code.co_filename.startswith(STANDARD_LIBRARY)
    return package not in NOT_THE_PROGRAM


def _own(frames: Iterable[FrameType]) -> FrameType | None:
    """The program's innermost frame. One in an installed package is chosen only if there is no other."""
    own = list(filter(_is_own, frames))
    return next(
        (frame for frame in own if not INSTALLED.search(frame.f_code.co_filename)), own[0] if own else None
    )


def own_frame(frames: Iterable[FrameType]) -> SourceLine | None:
    """The innermost line that is the program's, and not the fabric's, Python's, mpi4py's or torch's."""
    own = _own(frames)
    return own and _described(own)


def thread_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _task_frames(task: Task[Any]) -> list[FrameType]:
    frames: list[FrameType] = []
    awaited: object = task.get_coro()
    while awaited is not None:
        if type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper"):
            # These wrappers have no attribute for the coroutine they drive.
            awaited = gc.get_referents(awaited)[0]
        frame, awaited = next(
            (
                (getattr(awaited, own), getattr(awaited, inner, None))
                for own, inner in (
                    ("cr_frame", "cr_await"),
                    ("gi_frame", "gi_yieldfrom"),
                    ("ag_frame", "ag_await"),
                )
                if hasattr(awaited, own)
            ),
            (None, None),
        )
        if isinstance(frame, FrameType) and frame.f_globals:
            frames.append(frame)
    return frames[::-1]


def _bound_to(callback: object) -> Iterator[object]:
    """The objects that a bound method, a closure or a `partial` refers to."""
    yield getattr(callback, "__self__", None)
    for cell in getattr(callback, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents
    for argument in callback.args if isinstance(callback, partial) else ():
        yield argument
        yield from _bound_to(argument) if callable(argument) else ()


def _woken_by(future: Future[Any]) -> Iterator[Future[Any]]:
    """The futures that `future` wakes when it is done.

    Each is a task that awaits `future`, or the future of a `gather`, `wait`, `wait_for` or `TaskGroup` that
    includes it. asyncio has no public way to ask, so this reads the done callbacks.
    """
    from asyncio import Future, Queue, TaskGroup

    for callback, _ in future._callbacks or ():
        for each in _bound_to(callback):
            if isinstance(each, TaskGroup):
                each = getattr(each, "_parent_task", None)
            elif isinstance(each, Queue):  # `as_completed` waits on a queue
                each = next(iter(list(getattr(each, "_getters", ()))), None)
            if isinstance(each, Future):
                yield each


class Snapshot:
    """The stacks of this process's threads, and the tasks of one event loop."""

    def __init__(self, loop: AbstractEventLoop | None) -> None:
        # Leave this thread out. Its frames refer to `self`, and that cycle would keep every other thread's
        # frames and variables alive until the next garbage collection.
        self._threads = {
            ident: list(thread_frames(frame))
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        }
        self._main = threading.main_thread().ident or 0
        self._tasks: list[Task[Any]] = []
        if loop is not None:
            from asyncio import all_tasks

            self._tasks = sorted(all_tasks(loop), key=lambda task: (len(task.get_name()), task.get_name()))

    def program(self) -> SourceLine | None:
        """The main thread's line or, if that thread is only running the event loop, the oldest task's."""
        frames = self._threads.get(self._main, [])
        own = _own(frames)
        if own is not None and "asyncio" in map(_package, frames[: frames.index(own)]):
            own = next(filter(None, (_own(_task_frames(task)) for task in self._tasks)), own)
        return own and _described(own)

    def thread(self, ident: int) -> SourceLine | None:
        """The thread's line, or the main thread's if the thread runs none of the program's code.

        Such a thread works on behalf of the main one, as torch's threads do in `backward`.
        """
        return own_frame(self._threads.get(ident, ())) or self.program()

    def awaiting(self, future: Future[Any]) -> SourceLine | None:
        """The nearest line of the program that waits for `future`."""
        from asyncio import Task

        chain = [future]
        for link in islice(chain, MAX_DEPTH):
            if isinstance(link, Task) and (frame := own_frame(_task_frames(link))):
                return frame
            chain += [woken for woken in _woken_by(link) if woken not in chain]
        return None

    def stacks(self) -> list[Stack]:
        """The stacks that hold a line of the program, the main thread's first, as many as fit a report."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads = sorted(self._threads.items(), key=lambda item: item[0] != self._main)
        walks = [(f"thread {names.get(ident, ident)}", frames) for ident, frames in threads]
        walks += [(f"task {task.get_name()}", _task_frames(task)) for task in self._tasks[:MAX_TASKS]]
        stacks: dict[tuple[SourceLine, ...], Stack] = {}
        room = MAX_STACKS
        for name, frames in walks:
            if not any(map(_is_own, frames)):
                continue
            shown = islice((frame for frame in frames if _package(frame) not in HIDDEN), MAX_DEPTH)
            described = [_described(frame, _source(frame) if _is_own(frame) else "") for frame in shown]
            lines = tuple(reversed(described))
            if lines in stacks:
                stacks[lines].count += 1
            elif (room := room - len(msgspec.msgpack.encode(stack := Stack(clipped(name), lines)))) >= 0:
                stacks[lines] = stack
        return list(stacks.values())


def _source(frame: FrameType) -> str:
    import linecache

    file = frame.f_code.co_filename
    # The file may be a pipe, such as /dev/stdin, and reading that would consume the program's input.
    if file not in linecache.cache and not os.path.isfile(file):
        return ""
    return linecache.getline(file, frame.f_lineno or 0).strip()
