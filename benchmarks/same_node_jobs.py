"""Whole jobs on one node: the memory of all to all, heat.py and LAMMPS beside Open MPI, DDP beside gloo."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import PROGRAMS, ROOT
from benchmarks.kit import applications, engines, open_mpi, pairs
from benchmarks.kit.full_nodes import OneNode, full_nodes
from benchmarks.kit.report import MIB, MILLISECONDS, SECONDS, Report, size_text
from benchmarks.kit.testbed import cores, testbed
from benchmarks.kit.turns import take_turns
from harness import ctl, jobs
from harness.daemons import until

HEAT = str(ROOT / "examples" / "heat.py")


def memory(report: Report, ranks: int) -> None:
    with (
        pairs.nodes("a") as (daemon,),
        jobs.started([daemon], ranks, PROGRAMS / "all_to_all.py") as running,
    ):
        until(lambda: all(os.pread(output.fileno(), 4, 0) == b"done" for _, output in running), 120)
        descriptors = Path(f"/proc/{daemon.pid}/fd").iterdir()
        pool = next(path for path in descriptors if "nodefabric-pool" in os.readlink(path))
        rings, size = daemon.status()["direct"]["rings"], pool.stat().st_blocks * 512
        # Each process has its share of the pages that it maps, so a page counts once.
        shared = sum(
            mapping.pss
            for pid in (daemon.pid, *(process.pid for process, _ in running))
            for mapping in psutil.Process(pid).memory_maps()
            if "nodefabric-" in mapping.path
        )
    report.figure(f"{ranks} ranks, all to all: {rings} direct rings", size / MIB, "MiB")
    report.figure("... all shared memory in use, with the arenas", shared / MIB, "MiB")


def seconds_of(*command: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, env=ctl.environment(), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def heat(report: Report, ranks: int) -> None:
    """Ours includes starting and stopping a private daemon."""
    mpirun = open_mpi.mpirun(ranks, "default", *open_mpi.yielding(ranks > len(cores())))
    ours = (*ctl.FABRICCTL, "run", "-n", str(ranks), "--mpi4py", sys.executable)
    runs = {
        "ours": partial(seconds_of, *ours, HEAT),
        "Open MPI": partial(seconds_of, *mpirun, open_mpi.python(), HEAT),
    }
    times = take_turns(runs, 3)
    report.compare(f"heat.py on {ranks} ranks, start to exit", SECONDS, times.pop("ours"), times)


def lammps(report: Report) -> None:
    with full_nodes() as (bed, daemons):
        systems = ("Lennard-Jones", "lj", 5, 8000), ("Lennard-Jones", "lj", 10, 1000)
        times = applications.race(applications.lammps(OneNode(bed, daemons), *systems), rounds=5)
    for what, (ours, theirs) in times.items():
        report.compare(what, MILLISECONDS, ours, {"Open MPI's shared memory": theirs}, at_most=1.05)


def training(report: Report) -> None:
    works = [("DDP step, 16 MiB of gradients", "train", {"width": 1024, "batch": 64, "steps": 8})]
    for size, count in ((4, 200), (MIB, 50), (32 * MIB, 4)):
        works.append((f"all_reduce of {size_text(size)}", "all_reduce", {"size": size, "count": count}))
    with testbed() as bed:
        engines.start_nodes(bed, rails=1)
        with engines.Jobs(bed) as ranks:
            place = {"MASTER_ADDR": "a", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
            for rank in "01":
                ranks.start("a", PROGRAMS / "torch_jobs.py", takes_orders=True, RANK=rank, **place)
            for what, job, arguments in works:
                run = partial(ranks.seconds, job, **arguments)
                times = take_turns({name: partial(run, backend=name) for name in ("fabric", "gloo")}, 5)
                report.compare(what, MILLISECONDS, times.pop("fabric"), times)


def run(report: Report) -> None:
    for ranks in (48, 96):
        memory(report, ranks)
    for ranks in (2, 16):
        heat(report, ranks)
    training(report)
    lammps(report)
