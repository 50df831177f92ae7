"""What doing nothing costs: CPU of a daemon and of a waiting client, and 96 idle clients."""

import contextlib
import time
from collections.abc import Iterator

import psutil

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.pairs import LATENCY, RATE
from benchmarks.kit.report import KIB, Report
from harness.daemons import Daemon

CLIENTS = 96


@contextlib.contextmanager
def idle_clients(*daemons: Daemon) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for daemon in daemons:
            for _ in range(CLIENTS):
                stack.enter_context(nodefabric.sync.open(socket=daemon.socket)).irecv()
        yield


def measure_cpu(report: Report, a: Daemon, b: Daemon) -> None:
    with pairs.fabric(a, b) as blocking, pairs.fabric(a, b, "asyncio") as awaiting:
        watched = {
            "idle daemon": psutil.Process(b.pid),
            "client waiting in recv()": psutil.Process(blocking.processes[1].pid),
            "client awaiting recv()": psutil.Process(awaiting.processes[1].pid),
        }
        for process in watched.values():
            process.cpu_percent()
        time.sleep(5)
        for what, process in watched.items():
            report.figure(f"CPU of the {what}", process.cpu_percent(), "%", at_most=1)


def measure_memory(report: Report, daemon: Daemon) -> None:
    process = psutil.Process(daemon.pid)
    before = process.memory_info().rss
    with idle_clients(daemon):
        grown = process.memory_info().rss - before
    report.figure("daemon's memory for each idle client", grown / CLIENTS / KIB, "KiB", at_most=1024)


def measure_slowdown(report: Report, a: Daemon, b: Daemon) -> None:
    alone, crowded = [], []
    with pairs.fabric(a, b) as pair:
        for _ in range(5):
            alone.append((pair.time(LATENCY), pair.time(RATE)))
            with idle_clients(a, b):
                crowded.append((pair.time(LATENCY), pair.time(RATE)))
    for index, (what, work, goal) in enumerate(
        [("8 B latency", LATENCY, {"at_most": 1.2}), ("8 B message rate", RATE, {"at_least": 1 / 1.2})]
    ):
        without, among = ([times[index] for times in run] for run in (alone, crowded))
        what += f" among {CLIENTS} idle clients a node"
        report.compare(what, work.unit, among, {"alone": without}, **goal)


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b):
        measure_cpu(report, a, b)
        measure_memory(report, a)
        measure_slowdown(report, a, b)
