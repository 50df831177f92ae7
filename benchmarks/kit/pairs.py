"""Starts programs/pair.py on a transport, one end per core, and has it measure."""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import ROOT
from benchmarks.kit import open_mpi
from benchmarks.kit.report import Report, Unavailable
from harness.daemons import Cluster, Daemon

PROGRAM = str(ROOT / "benchmarks" / "programs" / "pair.py")
_numbers = itertools.count()


class Work(NamedTuple):
    size: int
    window: int  # 0 is ping-pong


LATENCY, RATE, BANDWIDTH = Work(8, 0), Work(8, 64), Work(1 << 20, 16)


def cores() -> list[int]:
    """A core for each of two nodes."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise Unavailable("it needs two cores")
    return allowed[:2]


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


def fabric(first: Daemon, second: Daemon, face: str = "blocking") -> Pair:
    """`face` is blocking, alloc or asyncio."""
    number = next(_numbers)
    lead, follow = f"lead-{number}", f"follow-{number}"
    return Pair(
        _program(sys.executable, face, 0, first.socket, lead, f"{second.name}/{follow}"),
        _program(sys.executable, face, 1, second.socket, follow, f"{first.name}/{lead}"),
    )


def mpi(transport: str, *options: str) -> Pair:
    return Pair(open_mpi.mpirun(2, transport, *options) + _program(open_mpi.python(), "mpi"))


def forwarder() -> Pair:
    """A client and a daemon for each node, in C, that do nothing but pass a ping on."""
    program = ROOT / ".cache" / "forwarder"
    program.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-O2", "-o", program, Path(PROGRAM).with_name("forwarder.c")], check=True)
    return Pair([str(program), *map(str, cores())])


def zmq(transport: str) -> Pair:
    """`transport` is zmq or zmq-asyncio."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        address = f"tcp://127.0.0.1:{trial.getsockname()[1]}"
    return Pair(*(_program(sys.executable, transport, rank, address) for rank in (0, 1)))


Contenders = Mapping[str, tuple[Callable[[], Pair], list[Work]]]


def race(
    contenders: Contenders, repeats: int = 3, seconds: float = 0.2, statistic: str = "median"
) -> dict[Work, dict[str, float]]:
    """Seconds a message, by work and contender. Repeats are interleaved, so that drift touches all alike."""
    samples: dict[Work, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        for name, (start, works) in contenders.items():
            with start() as pair:
                for work in works:
                    samples[work][name].append(pair.time(work, seconds, statistic))
    return {
        work: {name: statistics.median(times) for name, times in by_name.items()}
        for work, by_name in samples.items()
    }


def express(work: Work, seconds: float) -> tuple[float, str]:
    """A message's time, as its kind of work is usually quoted."""
    if not work.window:
        return seconds * 1e6, "µs"
    return (1e-6 / seconds, "M/s") if work.size < 1024 else (work.size / seconds / 1e6, "MB/s")


def compare(
    report: Report, what: str, work: Work, ours: float, peer: tuple[str, float], **goal: float
) -> None:
    """Report our time for `work` beside a peer's."""
    report.figure(what, *express(work, ours), peer=(peer[0], express(work, peer[1])[0]), **goal)
