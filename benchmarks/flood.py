"""A sender floods a receiver that never receives: what the daemons grow by, and what bystanders feel."""

import contextlib
import statistics

import psutil

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, compare
from benchmarks.kit.report import Report, size_text
from fabric_core.config import Config
from fabric_core.limits import KIB, MIB
from fabric_core.node.credits import MAX_GRANT
from harness.daemons import Daemon

FLOODS = ((200_000, 8), (200_000, 64 * KIB), (1_000_000, 64 * KIB))  # how many messages, and their size
ALLOWED = Config().arena_size + MAX_GRANT


def resident(*daemons: Daemon) -> int:
    return sum(psutil.Process(daemon.pid).memory_info().rss for daemon in daemons)


def flood(report: Report, count: int, size: int) -> None:
    with pairs.nodes("a", "b") as (a, b), pairs.fabric(a, b) as bystanders:

        def times() -> list[float]:
            return [
                statistics.median(bystanders.time(work) for _ in range(3)) for work in (LATENCY, BANDWIDTH)
            ]

        calm, before = times(), resident(a, b)
        with nodefabric.sync.open(socket=a.socket) as sender, nodefabric.sync.open(socket=b.socket) as deaf:
            data = bytes(size)
            sends = [sender.isend(deaf.address, data, tag=tag) for tag in range(count)]
            deaf.probe(tag=count - 1, timeout=30)
            grown, flooded = resident(a, b) - before, times()
            deaf.close()
            with contextlib.suppress(nodefabric.PeerLost):
                sender.wait_all(sends)
    what = f"{count:,} of {size_text(size)}"
    report.figure(
        f"{what}: daemons grow by", grown / MIB, "MiB", peer=("arena and credit", ALLOWED / MIB), at_most=1
    )
    compare(report, f"{what}: bystanders' latency", LATENCY, flooded[0], ("before", calm[0]), at_most=1.2)
    compare(
        report, f"{what}: bystanders' bandwidth", BANDWIDTH, flooded[1], ("before", calm[1]), at_least=0.8
    )


def run(report: Report) -> None:
    for count, size in FLOODS:
        flood(report, count, size)
