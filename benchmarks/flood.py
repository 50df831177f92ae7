"""A sender floods a receiver that never receives: what the daemons grow by, and what bystanders feel."""

import contextlib

import psutil

import nodefabric.sync
from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY
from benchmarks.kit.report import KIB, MIB, Report, Rounds, size_text
from harness.daemons import Daemon

FLOODS = ((200_000, 8), (200_000, 64 * KIB), (1_000_000, 64 * KIB))  # how many messages, and their size
ALLOWED = (64 + 4) * MIB  # the default arena_size, and a receiver's credit for one node


def resident(*daemons: Daemon) -> int:
    return sum(psutil.Process(daemon.pid).memory_info().rss for daemon in daemons)


def flood(report: Report, count: int, size: int) -> None:
    with pairs.nodes("a", "b") as (a, b), pairs.fabric(a, b) as bystanders:

        def times() -> list[Rounds]:
            return [[bystanders.time(work) for _ in range(3)] for work in (LATENCY, BANDWIDTH)]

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
    what += ": bystanders'"
    report.compare(f"{what} latency", LATENCY.unit, flooded[0], {"before": calm[0]}, at_most=1.2)
    report.compare(f"{what} bandwidth", BANDWIDTH.unit, flooded[1], {"before": calm[1]}, at_least=0.8)


def run(report: Report) -> None:
    for count, size in FLOODS:
        flood(report, count, size)
