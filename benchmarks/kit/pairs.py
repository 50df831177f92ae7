"""Starts programs/pair.py on a transport, one end per core, and has it measure."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import PROGRAMS
from benchmarks.kit import open_mpi
from benchmarks.kit.report import KIB, MIB, MICROSECONDS, Rounds, Unit, speed
from benchmarks.kit.testbed import cores
from harness.daemons import Cluster, Daemon

PROGRAM = str(PROGRAMS / "pair.py")
_numbers = itertools.count()


class Work(NamedTuple):
    size: int
    window: int  # 0 is ping-pong

    @property
    def unit(self) -> Unit:
        """That in which this kind of work is usually quoted."""
        if not self.window:
            return MICROSECONDS
        return speed("M/s", 1e-6) if self.size < KIB else speed("MB/s", self.size / 1e6)


LATENCY, RATE, BANDWIDTH = Work(8, 0), Work(8, 64), Work(MIB, 16)


@contextlib.contextmanager
def nodes(*names: str, **settings: Any) -> Iterator[list[Daemon]]:
    """Daemons on loopback. Two are pinned to a core each."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            daemons = list(cluster.start(*names, **{"rails": 1} | settings))
            if len(daemons) == 2:
                for daemon, core in zip(daemons, cores(), strict=True):
                    os.sched_setaffinity(daemon.pid, {core})
            yield daemons
        finally:
            cluster.stop()


class Pair:
    """Two running ends. The first command is, or starts, the end that leads."""

    def __init__(self, *commands: list[str]) -> None:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.processes = [subprocess.Popen(command, **pipes) for command in commands]
        self._orders: Any = self.processes[0].stdin
        self._results: Any = self.processes[0].stdout

    def __enter__(self) -> "Pair":
        try:
            self._line()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for process in self.processes:
            if error:
                process.terminate()
            process.communicate("\n", timeout=30)

    def begin(self, work: Work, seconds: float) -> None:
        print(*work, seconds, file=self._orders)

    def result(self) -> dict[str, float]:
        """The "median" and "mean" seconds a message, and the overall "rate"."""
        return dict(json.loads(self._line()))

    def time(self, work: Work, seconds: float = 0.2, statistic: str = "median") -> float:
        self.begin(work, seconds)
        return self.result()[statistic]

    def _line(self) -> str:
        if not (line := self._results.readline()):
            raise RuntimeError(f"{self.processes[0].args!r} ended early")
        return str(line)


def _program(python: str, transport: str, *arguments: object) -> list[str]:
    return [python, PROGRAM, transport, ",".join(map(str, cores())), *map(str, arguments)]


def fabric(first: Daemon, second: Daemon, api: str = "blocking") -> Pair:
    """`api` is blocking, alloc, asyncio, array-bytes or array-object."""
    number = next(_numbers)
    lead, follow = f"lead-{number}", f"follow-{number}"
    return Pair(
        _program(sys.executable, api, 0, first.socket, lead, f"{second.name}/{follow}"),
        _program(sys.executable, api, 1, second.socket, follow, f"{first.name}/{lead}"),
    )


def mpi(transport: str, *options: str) -> Pair:
    return Pair(open_mpi.mpirun(2, transport, *options) + _program(open_mpi.python(), "mpi"))


def zmq(transport: str) -> Pair:
    """`transport` is zmq, zmq-curve or zmq-asyncio."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        address = f"tcp://127.0.0.1:{trial.getsockname()[1]}"
    return Pair(*(_program(sys.executable, transport, rank, address) for rank in (0, 1)))


Contenders = Mapping[str, tuple[Callable[[], Pair], list[Work]]]


def race(
    contenders: Contenders, rounds: int = 5, seconds: float = 0.2, statistic: str = "median"
) -> dict[Work, dict[str, Rounds]]:
    """Seconds a message, by work and contender. In each round every contender is started anew, in turn."""
    times: dict[Work, dict[str, Rounds]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, (start, works) in contenders.items():
            with start() as pair:
                for work in works:
                    times[work][name].append(pair.time(work, seconds, statistic))
    return {work: dict(by_name) for work, by_name in times.items()}
