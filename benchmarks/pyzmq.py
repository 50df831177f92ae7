"""The asyncio and blocking SDKs over loopback TCP, beside pyzmq. Each node has one core."""

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.report import Report


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b):
        times = pairs.race(
            {
                "asyncio": (lambda: pairs.fabric(a, b, "asyncio"), [LATENCY, RATE]),
                "pyzmq on asyncio": (lambda: pairs.zmq("zmq-asyncio"), [LATENCY, RATE]),
                "blocking": (lambda: pairs.fabric(a, b), [LATENCY, RATE, BANDWIDTH]),
                "pyzmq": (lambda: pairs.zmq("zmq"), [LATENCY, RATE, BANDWIDTH]),
            }
        )
    for what, work, api, peer, goal in (
        ("8 B latency", LATENCY, "asyncio", "pyzmq on asyncio", {"at_most": 0.3}),
        ("8 B message rate", RATE, "asyncio", "pyzmq on asyncio", {"at_least": 15}),
        ("8 B latency", LATENCY, "blocking", "pyzmq", {}),
        ("8 B message rate", RATE, "blocking", "pyzmq", {}),
        ("1 MiB bandwidth", BANDWIDTH, "blocking", "pyzmq", {}),
    ):
        report.compare(f"{what}, {api}", work.unit, times[work][api], {peer: times[work][peer]}, **goal)
