"""Latency, rate and bandwidth over a loopback UDP rail, beside the daemons' TCP. Each node has one core."""

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.report import Report

WORKS = {"8 B latency": LATENCY, "8 B message rate": RATE, "1 MiB bandwidth": BANDWIDTH}


def run(report: Report) -> None:
    works = list(WORKS.values())
    with pairs.nodes("a", "b", kind="udp") as udp, pairs.nodes("c", "d", kind="tcp", direct_links=0) as tcp:
        times = pairs.race(
            {"UDP": (lambda: pairs.fabric(*udp), works), "TCP": (lambda: pairs.fabric(*tcp), works)},
            rounds=7,
        )
    for what, work in WORKS.items():
        goal = {"at_most": 1.0} if work == LATENCY else {}
        report.compare(f"UDP, {what}", work.unit, times[work].pop("UDP"), times[work], **goal)
