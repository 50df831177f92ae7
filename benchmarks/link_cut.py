"""The longest stall at a cut, on any route; and throughput through one, beside Open MPI."""

import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import nodefabric.sync
from benchmarks import PROGRAMS
from benchmarks.kit import open_mpi
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from harness.daemons import Daemon, until
from harness.links import drop_connection, lent, link, ping_pong
from harness.namespaces import Rail, Testbed, links_of
from harness.streams import CheckedStream

RAILS = 4
SPEED = 250
SIZE = 256 << 10
CUT_AT, REPAIR_AT = 2.0, 4.0  # seconds into a stream
CUTS = {
    "downed": lambda rail: rail.down("b"),
    "reset": lambda rail: rail.reset(),
    "black-holed": lambda rail: rail.black_hole(),
    "black-holed one way": lambda rail: rail.black_hole("a"),
}
WAYS = {"udp": ["downed", "black-holed"], "tcp": list(CUTS)}
LARGE = 4 << 20
# Each is given the rail, and the daemon at one end.
DIRECT_CUTS: dict[str, Callable[[Rail, Daemon], None]] = {
    "its rail downed": lambda rail, _: rail.down("b"),
    "its rail black-holed": lambda rail, _: rail.black_hole(),
    "its connection dropped": drop_connection,
}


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


def trunk_stalls(report: Report, label: str, encryption: str) -> None:
    for kind, hows in WAYS.items():
        with testbed() as bed:
            a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED, kind=kind, encryption=encryption)
            for how in hows:
                stall = longest_stall(bed, a, b, how)
                report.figure(f"{label}longest stall, each {kind} rail {how}", stall, "s", at_most=0.5)


def direct_stall(bed: Testbed, a: Daemon, b: Daemon, how: str, size: int) -> float:
    """The longest exchange of a pair whose busiest link is cut. They follow without a pause."""
    longest, going, data, buffer = 0.0, True, bytes(size), bytearray(size)

    def exchange() -> None:
        nonlocal longest
        while going:
            start, sending = time.monotonic(), one.isend(other.address, data)
            other.recv_into(buffer, timeout=30)
            sending.wait(30)
            ping_pong(other, one)
            longest = max(longest, time.monotonic() - start)

    def sent() -> dict[str, int]:
        return {each["rail"]: each["tx_bytes"] for each in links_of(a)}

    with nodefabric.sync.open(socket=a.socket) as one, nodefabric.sync.open(socket=b.socket) as other:
        link((a, b), one, other)
        assert lent(a) == RAILS
        with ThreadPoolExecutor(1) as pool:
            before, running = sent(), pool.submit(exchange)
            try:
                time.sleep(0.1)
                after = sent()
                rail = max(bed.rails, key=lambda rail: after[rail.name] - before[rail.name])
                DIRECT_CUTS[how](rail, a)
                time.sleep(0.5)
            finally:
                going = False
            running.result()
    rail.heal()
    until(
        lambda: (
            len(links_of(a, state="up", suspect=False) + links_of(b, state="up", suspect=False)) == 2 * RAILS
        )
    )
    return longest


def direct_stalls(report: Report) -> None:
    with testbed() as bed:
        a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED)
        for how in DIRECT_CUTS:
            for name, size in ("8 B messages", 8), ("a 4 MiB message", LARGE):
                stall = max(direct_stall(bed, a, b, how, size) for _ in range(3))
                report.figure(f"longest stall of a direct link amid {name}, {how}", stall, "s", at_most=0.3)


def cut_and_repair(rail: Rail) -> float:
    """Returns when it began."""
    start = time.monotonic()
    for moment, act in (CUT_AT, rail.black_hole), (REPAIR_AT, rail.heal):
        time.sleep(start + moment - time.monotonic())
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


def run(report: Report) -> None:
    direct_stalls(report)
    trunk_stalls(report, "", "off")
    with testbed() as bed:
        a, b = bed.start("a", "b", rails=RAILS, mbit=SPEED, encryption="off")
        arrivals = {"nodefabric": ours(bed, a, b)}
    arrivals |= {"Open MPI ob1": theirs("ob1"), "Open MPI on UCX": theirs("ucx")}
    for name, times in arrivals.items():
        rate = sum(CUT_AT <= moment < REPAIR_AT for moment in times) * SIZE / (REPAIR_AT - CUT_AT) / MBIT
        report.figure(
            f"rate during a cut, {name}", rate, "Mbit/s", peer=("the rails left", (RAILS - 1) * SPEED)
        )
