"""One stream over a UDP rail of 300 Mbit/s: clean, and losing 1% and 20% of its datagrams each way."""

import time

from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.streams import CheckedStream

SPEED = 300
SETTLE = 0.5
SECONDS = 4.0


def _rate(stream: CheckedStream) -> float:
    start = time.monotonic() + SETTLE
    time.sleep(SETTLE + SECONDS)
    return float(stream.rate(start, start + SECONDS) / MBIT)


def run(report: Report) -> None:
    with testbed() as bed:
        rail = bed.add_rail("a", "b", mbit=SPEED)
        rail.single_packets()
        a, b = bed.start("a", "b", kind="udp", encryption="off")
        with CheckedStream(a, b, sizes=[256 << 10]) as stream:
            clean = _rate(stream)
            report.figure("UDP, no loss", clean, "Mbit/s", peer=("the rail", SPEED), at_least=0.8)
            rail.lose(1)
            report.figure("UDP, 1% loss", _rate(stream), "Mbit/s", peer=("no loss", clean), at_least=0.6)
            rail.lose(20)
            report.figure("UDP, 20% loss", _rate(stream), "Mbit/s", peer=("no loss", clean))
            rail.heal()
