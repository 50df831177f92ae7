"""The longest stall while each of four rails is cut in turn, and throughput through a cut beside Open MPI."""

import subprocess
import time

from benchmarks import PROGRAMS
from benchmarks.kit import open_mpi
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.daemons import Daemon, until
from harness.namespaces import Rail, Testbed, links_of
from harness.streams import CheckedStream

RAILS = 4
SPEED = 250
STEP = 0.2
SIZE = 256 << 10
MARKS = {"black hole": 2.0, "repair": 4.0}
END = 8.0
CUTS = {
    "downed": lambda rail: rail.down("b"),
    "reset": lambda rail: rail.reset(),
    "black-holed": lambda rail: rail.black_hole(),
    "black-holed one way": lambda rail: rail.black_hole("a"),
}
WAYS = {"udp": ["downed", "black-holed"], "tcp": list(CUTS)}


def longest_stall(bed: Testbed, a: Daemon, b: Daemon, how: str) -> float:
    with CheckedStream(a, b) as stream:
        stream.advance()
        start = time.monotonic()
        for rail in bed.rails:
            CUTS[how](rail)
            time.sleep(0.7)
            rail.heal()
            until(lambda: len(links_of(a, state="up", suspect=False)) == RAILS)
            stream.advance()
    return float(stream.longest_stall(start))


def cut_and_repair(rail: Rail) -> float:
    """Returns when it began."""
    start = time.monotonic()
    for moment, act in zip((*MARKS.values(), END), (rail.black_hole, rail.heal, None), strict=True):
        time.sleep(start + moment - time.monotonic())
        if act:
            act()
    return start


def ours(bed: Testbed, a: Daemon, b: Daemon) -> list[float]:
    """When each message arrived."""
    with CheckedStream(a, b, sizes=[SIZE]) as stream:
        stream.advance()
        start = cut_and_repair(bed.rails[0])
    return [moment - start for moment, _ in stream.arrivals]


def theirs(transport: str) -> list[float]:
    with testbed() as bed:
        rails = [bed.add_rail("a", "b", mbit=SPEED) for _ in range(RAILS)]
        mpirun = open_mpi.across(bed, 2, transport, control=bed.add_rail("a", "b"))
        program = [open_mpi.python(), str(PROGRAMS / "mpi_stream.py"), str(SIZE)]
        log = bed.folder / "arrivals"
        with log.open("w") as output, subprocess.Popen(mpirun + program, stdout=output) as job:
            try:
                until(lambda: log.stat().st_size > 2000)
                start = cut_and_repair(rails[0])
                return [float(line) - start for line in log.read_text().split("\n")[:-1]]
            finally:
                job.terminate()  # its ranks may complain that each has lost the other


def mbit(arrivals: list[float], start: float, end: float) -> float:
    return sum(start <= moment < end for moment in arrivals) * SIZE / (end - start) / MBIT


def run(report: Report) -> None:
    for kind, hows in WAYS.items():
        with testbed() as bed:
            a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED, kind=kind, encryption="off")
            for how in hows:
                stall = longest_stall(bed, a, b, how)
                report.figure(f"longest stall, each {kind} rail {how}", stall, "s", at_most=0.5)
            if kind == "tcp":
                arrivals = {"nodefabric": ours(bed, a, b)}
    arrivals |= {"Open MPI ob1": theirs("ob1"), "Open MPI on UCX": theirs("ucx")}
    moments = [step * STEP for step in range(round(END / STEP))]
    lines = {name: [(at, mbit(times, at, at + STEP)) for at in moments] for name, times in arrivals.items()}
    report.plot("link-cut", "seconds", "Mbit/s", lines, marks=MARKS)
    for name, times in arrivals.items():
        rate = mbit(times, *MARKS.values())
        report.figure(
            f"rate during a cut, {name}", rate, "Mbit/s", peer=("the rails left", (RAILS - 1) * SPEED)
        )
