"""One stream over TCP rails of 1000, 500, 250 and 100 Mbit/s, and again after their speeds are reversed."""

import time

from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.streams import CheckedStream

SPEEDS = [1000, 500, 250, 100]
SETTLE = 1.0
SECONDS = 2.0


def shares(report: Report, label: str, encryption: str) -> None:
    with testbed() as bed:
        a, b = bed.start("a", "b", rails=len(SPEEDS), mbit=SPEEDS, encryption=encryption)
        with CheckedStream(a, b, sizes=[1 << 20]) as stream:
            for what, speeds in (("unequal rails", SPEEDS), ("1 s after their speeds change", SPEEDS[::-1])):
                for rail, mbit in zip(bed.rails, speeds, strict=True):
                    rail.shape(mbit)
                start = time.monotonic() + SETTLE
                time.sleep(SETTLE + SECONDS)
                rate = stream.rate(start, start + SECONDS) / MBIT
                report.figure(label + what, rate, "Mbit/s", peer=("their sum", sum(SPEEDS)), at_least=0.85)


def run(report: Report) -> None:
    shares(report, "", "off")
    with testbed() as bed:
        a, b = bed.start("a", "b", rails=2, mbit=[1000, 10], encryption="off")
        with CheckedStream(a, b) as stream:
            start = time.monotonic() + SETTLE
            time.sleep(SETTLE + SECONDS)
        rate = stream.rate(start, start + SECONDS) / MBIT
        report.figure("mixed sizes on 1000 and 10 Mbit/s", rate, "Mbit/s", peer=("the faster", 1000))
