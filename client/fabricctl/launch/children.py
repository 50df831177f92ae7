"""Starts and reaps child processes, and makes sure that no descendant outlives this process."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as a shell reports them

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    exited: asyncio.Future[int]

    def signal(self, number: int) -> None:
        """Signal the child's whole process group."""
        if not self.exited.done():  # once reaped, its pid may belong to another process
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)


class Children:
    """Starts processes and reaps them. Orphans are adopted, even those that left their session."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._running: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self, command: Sequence[str | bytes], cpus: frozenset[int] | None = None, **options: Any
    ) -> Child:
        options.setdefault("process_group", 0)
        process = subprocess.Popen(command, preexec_fn=lambda: _prepare_child(cpus), **options)
        child = self._running[process.pid] = Child(process, asyncio.get_running_loop().create_future())
        return child

    async def kill_all(self) -> None:
        """Kill every descendant. The children of a killed process become ours, so this repeats."""
        while self._reap():
            for pid in _children():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(0.005)

    def _reap(self) -> bool:
        """Reap the children that have exited. Returns whether any child is left."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._running.pop(found[0], None):
                    child.process.returncode = os.waitstatus_to_exitcode(found[1])
                    child.exited.set_result(child.process.returncode)
        except ChildProcessError:
            return False
        return True


def start_failure(program: str | bytes, error: OSError) -> tuple[str, int]:
    """The message and the exit status for a program that could not be started."""
    status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
    return f"cannot start {os.fsdecode(program)}: {error.strerror}", status


def allow_many_files() -> None:
    """Raise the soft limit on descriptors, usually 1,024, since each child takes a few pipes."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def list_cores() -> list[frozenset[int]]:
    """The CPUs that this process may use, grouped by physical core."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    return [frozenset(cpus) for cpus in cores.values()]


def _prepare_child(cpus: frozenset[int] | None) -> None:
    if cpus:
        os.sched_setaffinity(0, cpus)
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _children() -> list[int]:
    import psutil

    return [child.pid for child in psutil.Process().children()]
