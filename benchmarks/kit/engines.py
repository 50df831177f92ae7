"""Runs Dask and PyTorch jobs on two nodes in namespaces, started as their users would start them."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import PROGRAMS
from benchmarks.kit.testbed import testbed
from harness.daemons import Daemon
from harness.namespaces import Testbed

_ports = itertools.count(8786)


class Result(NamedTuple):
    seconds: float
    digest: Any


def start_nodes(bed: Testbed, **options: Any) -> list[Daemon]:
    """Nodes "a" and "b", whose names resolve to their addresses on the first rail."""
    daemons: list[Daemon] = bed.start("a", "b", encryption="off", **options)
    hosts = bed.folder / "hosts"
    names = "".join(f"{address} {name}\n" for name, address in bed.rails[0].addresses.items())
    hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{names}")
    for name in "ab":
        bed.hosts[name].mount(hosts, "/etc/hosts")
    return daemons


@contextlib.contextmanager
def two_nodes(**options: Any) -> Iterator[Testbed]:
    """With a core each."""
    with testbed(pinned=True) as bed:
        start_nodes(bed, **options)
        yield bed


class Jobs:
    """An engine's processes. Those that take orders read a line of JSON for each, and the first answers."""

    def __init__(self, bed: Testbed) -> None:
        self._bed = bed
        self.logs = Path(tempfile.mkdtemp(dir=bed.folder))
        self._processes: list[subprocess.Popen[str]] = []
        self._takers: list[Any] = []

    def start(self, node: str, *arguments: object, takes_orders: bool = False, **variables: str) -> None:
        env = os.environ | {
            **variables,
            "FABRIC_SOCKET": str(self._bed.folder / f"{node}.sock"),
            "GLOO_SOCKET_IFNAME": self._bed.rails[0].name,
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self._bed.folder),
        }
        command = [*self._bed.hosts[node].prefix, sys.executable, *map(str, arguments)]
        with (self.logs / "jobs.log").open("a") as log:
            stdout = subprocess.PIPE if takes_orders else log
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=stdout, stderr=log, text=True, env=env
            )
        self._processes.append(process)
        self._takers += [process] * takes_orders

    def log(self) -> str:
        return "".join(path.read_text() for path in self.logs.rglob("*.log"))

    def order(self, job: str, **arguments: object) -> None:
        for process in self._takers:
            print(json.dumps([job, arguments]), file=process.stdin, flush=True)

    def result(self) -> Result:
        if not (line := self._takers[0].stdout.readline()):
            raise RuntimeError(f"the job has ended:\n{self.log()}")
        return Result(*json.loads(line))

    def run(self, job: str, **arguments: object) -> Result:
        self.order(job, **arguments)
        return self.result()

    def seconds(self, job: str, **arguments: object) -> float:
        return self.run(job, **arguments).seconds

    def finish(self) -> None:
        """Let those that take orders end by themselves, which they must do cleanly."""
        for process in self._takers:
            process.stdin.close()
        if any(process.wait(60) for process in self._takers):
            raise RuntimeError(f"the job has failed:\n{self.log()}")

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            with process:
                if process.poll() is None:
                    for member in (process, *psutil.Process(process.pid).children(recursive=True)):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.kill()


def dask(bed: Testbed, protocol: str, nannies: bool = False) -> Jobs:
    """A scheduler and a client on node "a", and a worker on each node."""
    jobs, port = Jobs(bed), next(_ports)
    address = f"{protocol}://{bed.rails[0].addresses['a']}:{port}"
    quiet = ("--no-dashboard", "--dashboard-address", "localhost:0")
    jobs.start("a", "-m", "dask", "scheduler", "--protocol", protocol, "--host", "a", "--port", port, *quiet)
    for node in "ab":
        options = ("--name", node, "--nthreads", 1, "--nanny" if nannies else "--no-nanny")
        jobs.start(node, "-m", "dask", "worker", address, *options, *quiet)
    jobs.start("a", PROGRAMS / "dask_jobs.py", address, takes_orders=True)
    return jobs


def torchrun(bed: Testbed) -> Jobs:
    """A rank on each node. Each writes its errors to a `stderr.log` of its own, apart from torchrun's."""
    jobs, port = Jobs(bed), next(_ports)
    launcher = ("-m", "torch.distributed.run", "--redirects", 2, "--log-dir", jobs.logs)
    for number, node in enumerate("ab"):
        place = ("--nnodes", 2, "--node-rank", number, "--master-addr", "a", "--master-port", port)
        jobs.start(node, *launcher, *place, PROGRAMS / "torch_jobs.py", takes_orders=True)
    return jobs


def ranks(bed: Testbed) -> Jobs:
    """The same without torchrun, whose ranks get sessions, and so shares of the CPU, of their own."""
    jobs = Jobs(bed)
    place = {"MASTER_ADDR": "a", "MASTER_PORT": str(next(_ports)), "WORLD_SIZE": "2"}
    for number, node in enumerate("ab"):
        jobs.start(node, PROGRAMS / "torch_jobs.py", takes_orders=True, RANK=str(number), **place)
    return jobs
