"""The longest stall of a checked stream while each of four TCP rails is cut in turn, and its throughput."""

import time

from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.daemons import until
from harness.namespaces import links_of
from harness.streams import CheckedStream

RAILS = 4
SPEED = 250
STEP = 0.1
CUTS = {
    "downed": lambda rail: rail.down("b"),
    "reset": lambda rail: rail.reset(),
    "black-holed": lambda rail: rail.black_hole(),
    "black-holed one way": lambda rail: rail.black_hole("a"),
}


def run(report: Report) -> None:
    with testbed() as bed:
        a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED)
        for how, cut in CUTS.items():
            with CheckedStream(a, b) as stream:
                stream.advance()
                start = time.monotonic()
                for rail in bed.rails:
                    cut(rail)
                    time.sleep(0.7)
                    rail.heal()
                    until(lambda: len(links_of(a, state="up", suspect=False)) == RAILS)
                    stream.advance()
            report.figure(f"longest stall, each rail {how}", stream.longest_stall(start), "s", at_most=0.5)

        with CheckedStream(a, b, sizes=[256 << 10]) as stream:
            stream.advance()
            start = time.monotonic()
            marks = {}
            for event, act in (("black hole", bed.rails[0].black_hole), ("repair", bed.rails[0].heal)):
                time.sleep(2)
                act()
                marks[event] = time.monotonic() - start
            time.sleep(3)
        moments = [step * STEP for step in range(int(7 / STEP))]
        series = [(moment, stream.rate(start + moment, start + moment + STEP) / MBIT) for moment in moments]
        report.plot("link-cut", "seconds", "Mbit/s", {"nodefabric": series}, marks=marks)
        rate = stream.rate(start + marks["black hole"], start + marks["repair"]) / MBIT
        report.figure("rate during a cut", rate, "Mbit/s", peer=("the rails left", (RAILS - 1) * SPEED))
