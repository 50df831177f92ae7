"""What a crowd of daemons costs."""

import statistics
from pathlib import Path

import psutil

from benchmarks.kit.report import Unavailable
from harness.daemons import Daemon


def need_neighbours(count: int) -> None:
    """All namespaces share one ARP table."""
    if int(Path("/proc/sys/net/ipv4/neigh/default/gc_thresh3").read_text()) < count:
        raise Unavailable(f"needs sysctl net.ipv4.neigh.default.gc_thresh3={count}")


def private_memory(daemons: list[Daemon]) -> float:
    """The mean, in bytes."""
    return statistics.mean(psutil.Process(daemon.pid).memory_full_info().uss for daemon in daemons)


def cpu_seconds(daemons: list[Daemon]) -> float:
    """The mean so far."""
    times = (Path(f"/proc/{daemon.pid}/schedstat").read_text().split()[0] for daemon in daemons)
    return statistics.mean(map(int, times)) / 1e9
