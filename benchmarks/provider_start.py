"""32 ranks of MPICH on two nodes: the time to the first barrier, and the sockets once all have talked."""

import subprocess
import time

import psutil

from benchmarks.kit import pairs
from benchmarks.kit.real_mpi import FABRIC, TCP, command
from benchmarks.kit.report import Report
from harness.daemons import Daemon

RANKS = 32
ROUNDS = 3


def start(variables: dict[str, str], daemons: list[Daemon]) -> tuple[float, float]:
    """The seconds, and the TCP sockets that the ranks hold."""
    words = command("mpich", variables, daemons, RANKS, "start.c")
    began = time.monotonic()
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout and job.stdout.readline() == "started\n"
        seconds = time.monotonic() - began
        assert job.stdout.readline() == "connected\n"
        below = psutil.Process(job.pid).children(recursive=True)
        sockets = tcp_sockets({process.pid for process in below if process.name().startswith("start.c")})
        job.communicate("\n")
    return seconds, sockets


def tcp_sockets(pids: set[int]) -> int:
    return sum(socket.pid in pids for socket in psutil.net_connections("tcp"))


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as daemons:
        ours, theirs = zip(
            *((start(FABRIC, daemons), start(TCP, daemons)) for _ in range(ROUNDS)), strict=True
        )
        links = tcp_sockets({daemon.pid for daemon in daemons})
    peer = "the tcp provider"
    report.figure(
        "to the first barrier", [each[0] for each in ours], "s", peer=(peer, [each[0] for each in theirs])
    )
    report.figure("TCP sockets, with the daemons'", ours[0][1] + links, "", peer=(peer, theirs[0][1]))
