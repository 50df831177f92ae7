"""Encrypted links over loopback TCP, beside plain ones and pyzmq with CURVE. Each node has one core."""

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.report import Report

CURVE = "pyzmq with CURVE"


def run(report: Report) -> None:
    works = [LATENCY, RATE, BANDWIDTH]
    with pairs.nodes("a", "b", encryption="required") as sealed, pairs.nodes("c", "d") as plain:
        times = pairs.race(
            {
                "encrypted": (lambda: pairs.fabric(*sealed), works),
                "plain": (lambda: pairs.fabric(*plain), works),
                CURVE: (lambda: pairs.zmq("zmq-curve"), works),
            },
            rounds=7,
        )
    for what, work, peer, goal in (
        ("8 B latency", LATENCY, "plain", {"at_most": 1.2}),
        ("8 B message rate", RATE, "plain", {"at_least": 0.85}),
        ("1 MiB bandwidth", BANDWIDTH, "plain", {"at_least": 0.6}),
        ("8 B latency", LATENCY, CURVE, {"at_most": 1.0}),
        ("8 B message rate", RATE, CURVE, {"at_least": 1.0}),
        ("1 MiB bandwidth", BANDWIDTH, CURVE, {"at_least": 1.0}),
    ):
        report.compare(
            f"{what}, encrypted", work.unit, times[work]["encrypted"], {peer: times[work][peer]}, **goal
        )
