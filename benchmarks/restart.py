"""How long a checked stream of mixed sizes stands still while its daemons restart in place."""

import compileall
import statistics
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import ROOT
from benchmarks.kit import pairs
from benchmarks.kit.report import Report
from harness.daemons import Daemon
from harness.streams import CheckedStream

ROUNDS = 5
FABRICCTL = f"{sysconfig.get_path('scripts')}/fabricctl"


def _restart(daemon: Daemon) -> None:
    subprocess.run([FABRICCTL, "restart", "--socket", daemon.socket], check=True, stdout=subprocess.DEVNULL)


def _pause(stream: CheckedStream, daemons: list[Daemon]) -> float:
    stream.advance(200)
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(_restart, daemons))
    stream.advance(200)
    return stream.longest_stall(began)


def run(report: Report) -> None:
    for root in ("fabric", "daemon", "client"):
        compileall.compile_dir(ROOT / root, quiet=1)  # as installing a wheel does
    with pairs.nodes("a", "b", rails=2) as (a, b), CheckedStream(a, b) as stream:
        for who, daemons in (("the sender's daemon", [a]), ("the receiver's", [b]), ("both", [a, b])):
            pauses = [_pause(stream, daemons) for _ in range(ROUNDS)]
            report.figure(f"restart of {who}: median pause", statistics.median(pauses), "s")
            report.figure(f"restart of {who}: longest of {ROUNDS}", max(pauses), "s", at_most=1.0)
