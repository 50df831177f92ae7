"""The sockets and memory of 96 ranks, all to all on two encrypted nodes, by the cap on direct links."""

import re
import time
from typing import Final

import psutil

from benchmarks import PROGRAMS
from benchmarks.kit.engines import Jobs
from benchmarks.kit.full_nodes import full_nodes
from benchmarks.kit.report import MIB, Report
from harness import jobs
from harness.daemons import until

RANKS: Final = 96
DEFAULT_CAP: Final = 64
CAPS: Final = {"cap-0": 0, "cap-8": 8, "default": None}


def measure(report: Report, cap: int | None) -> None:
    with full_nodes(direct_links=cap) as (bed, daemons), Jobs(bed) as job:
        began = time.monotonic()
        for rank in range(RANKS):
            place = jobs.environment(daemons, "all-to-all", rank, RANKS)
            job.start(daemons[2 * rank // RANKS].name, PROGRAMS / "all_to_all.py", **place)
        until(lambda: time.sleep(0.2) or job.log().count("done") == RANKS or "Traceback" in job.log(), 300)
        if "Traceback" in job.log():
            raise RuntimeError(f"the job has failed:\n{job.log()[:3000]}")
        seconds = time.monotonic() - began
        statuses = [daemon.status() for daemon in daemons]
        ranks = [psutil.Process(each["pid"]) for status in statuses for each in status["endpoints"]]
        # Each process has its share of the pages that it maps, so a page counts once.
        of_ranks = sum(rank.memory_full_info().pss for rank in ranks)
        of_daemons = sum(psutil.Process(daemon.pid).memory_full_info().pss for daemon in daemons)
        sockets = [bed.hosts[name].run("ss", "-Htnm", "state", "established") for name in "ab"]
    queued = sum(map(int, re.findall(r"[(,][rwf](\d+)", "".join(sockets))))
    most = RANKS // 2 * (DEFAULT_CAP if cap is None else cap)
    links = max(status["direct"]["links"] for status in statuses)
    report.figure("direct links on a node", links, "", at_most=most)
    report.figure(
        "TCP connections on a node, the trunk's too", max(each.count("skmem") for each in sockets), ""
    )
    report.figure("memory of all ranks", of_ranks / MIB, "MiB")
    report.figure("memory of both daemons", of_daemons / MIB, "MiB")
    report.figure("the kernel's buffers of all connections", queued / MIB, "MiB")
    report.figure("from the first rank's start to the last barrier", seconds, "s")


def run(report: Report) -> None:
    (names,) = report.choose(CAPS)
    for name in names:
        with report.section(name):
            measure(report, CAPS[name])
