"""200 daemons in namespaces, whose config is one seed address: the time to join, memory, and idle CPU."""

import os
import signal
import statistics
import time

import nodefabric.sync
from benchmarks.kit.daemons import cpu_seconds, need_neighbours, private_memory
from benchmarks.kit.report import MIB, Report
from benchmarks.kit.testbed import testbed
from harness.daemons import Daemon, until
from harness.namespaces import problems_of, start_all

NODES = 200
AT_ONCE = 8  # interpreters that start together
IDLE_SECONDS = 10.0


def first_message(source: Daemon, target: Daemon) -> float:
    """Seconds, between two nodes that have only heard of each other."""
    with (
        nodefabric.sync.open(socket=source.socket) as one,
        nodefabric.sync.open(socket=target.socket) as other,
    ):
        start = time.monotonic()
        one.send(other.address, b"hello")
        other.recv(timeout=30)
        return time.monotonic() - start


def run(report: Report) -> None:
    with testbed() as bed:
        need_neighbours(16 * NODES)
        names = [f"n{number:03}" for number in range(NODES)]
        rail = bed.add_rail(*names)
        for name in names:
            bed.name_hosts(name, "")
        seed, *others = daemons = [
            bed.daemon(name, peers={names[0]: [rail.addresses[names[0]]]}) for name in names
        ]
        # They wait for the seed, frozen, so that starting 200 interpreters is no part of the time to join.
        for first in range(0, len(others), AT_ONCE):
            for daemon in start_all(*others[first : first + AT_ONCE]):
                os.kill(daemon.pid, signal.SIGSTOP)
        seed.start()

        groups = {"the seed": [seed], "each other daemon": others}
        before = {name: cpu_seconds(group) for name, group in groups.items()}
        start = time.monotonic()
        for daemon in others:
            os.kill(daemon.pid, signal.SIGCONT)
        for daemon in daemons[::-1]:
            until(lambda daemon=daemon: daemon.status()["known_nodes"] == NODES - 1, timeout=60)
        report.figure(
            f"encrypted: until each of {NODES} nodes knows the others", time.monotonic() - start, "s"
        )
        for name, group in groups.items():
            report.figure(f"{name}, CPU for that", (cpu_seconds(group) - before[name]) * 1e3, "ms")

        time.sleep(2)
        before = {name: cpu_seconds(group) for name, group in groups.items()}
        time.sleep(IDLE_SECONDS)
        idle = {name: (cpu_seconds(group) - before[name]) / IDLE_SECONDS for name, group in groups.items()}
        for name, group in groups.items():
            report.figure(f"{name}, idle", 100 * idle[name], "% CPU", at_most=None if seed in group else 1)
            report.figure(f"{name}, private memory", private_memory(group) / MIB, "MiB")

        times = [first_message(*pair) for pair in zip(others[::2], others[1::2], strict=False)]
        report.figure(f"a first message, median of {len(times)} pairs", statistics.median(times) * 1e3, "ms")
        assert not any(map(problems_of, daemons))
