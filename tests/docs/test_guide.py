"""Each page of the guide starts with an example, which prints what the page shows."""

import contextlib
import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

from harness.bare import BareMachine
from harness.daemons import PATIENCE
from harness.manual import GUIDE, Example
from harness.mpi import Library
from harness.tools import need

pytestmark = [pytest.mark.netns, pytest.mark.slow]

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# What differs from run to run: times, sizes, process ids, the names of jobs, and versions.
VARYING = re.compile(r"\b[\d.]+ (?:[µm]?s|(?:Ki)?B)\b|pid \d+|job-[0-9a-f]{8}|\(\d+\.\d+\.\d+\S*\)")


def gist(output):
    """Its words, without what varies. The lines of ranks come in any order."""
    lines = output.splitlines()
    if all(line.startswith("rank ") for line in lines):
        lines.sort()
    return VARYING.sub("…", " ".join(lines)).split()


class Reader:
    """Types an example's commands on the machines that its prompts name. The first machine gets its files."""

    def __init__(self, machines, **env):
        self._machines = machines
        self._env = {"PATH": PATH} | env
        self._background = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._background:
            process.terminate()
        for process in self._background:
            process.communicate(timeout=PATIENCE)

    def follow(self, page):
        example = Example(page)
        example.save_files(next(iter(self._machines.values())).folder)
        starting = False
        for host, line, shown in example.commands:
            machine, words = self._machines[host], shlex.split(line)
            if words[-1] == "&":
                self._background.append(machine.start(*words[:-1], **self._env))
            elif words[0] == "scp":  # the machines have no sshd
                for name in words[2:-1]:
                    shutil.copy(machine.folder / name, self._machines[words[-1].removesuffix(":")].folder)
            elif starting:
                self._repeat_until_it_prints(shown, machine, words)
            else:
                printed = machine.succeed(*words, **self._env)
                assert not shown or gist(printed) == gist(shown)
            starting = words[-1] == "&"

    def _repeat_until_it_prints(self, shown, machine, words):
        """For a command that looks at a program which is still starting."""
        deadline = time.monotonic() + PATIENCE
        while gist((done := machine.run(*words, **self._env)).stdout) != gist(shown):
            assert time.monotonic() < deadline, done.stdout + done.stderr


@pytest.fixture
def machines(testbed, folder):
    """`a` and `b`, with no daemon, joined by the NICs eth0 and eth1."""
    rails = [testbed.add_rail("a", "b") for _ in range(2)]
    with contextlib.ExitStack() as stack:
        made = {}
        for name in "ab":
            host = testbed.host(name)
            host.sysctl("kernel.hostname", name)
            testbed.name_hosts(name, "127.0.0.1 localhost\n")
            for number, rail in enumerate(rails):
                host.ip(f"link set {rail.name} down", f"link set {rail.name} name eth{number} up")
            (folder / name).mkdir()
            made[name] = stack.enter_context(contextlib.closing(BareMachine(host, folder / name)))
        yield made


def test_every_page_of_the_guide_has_its_test():
    here = {"mpi", "python", "cluster", "operations", "hangs", "dask", "torch"}
    assert {page.stem for page in GUIDE.iterdir()} == here | {"slurm"}  # tests/jobs has a Slurm cluster


def test_an_mpi_program_compiles_and_runs(bare):
    need("micromamba")
    prefix = Library("mpich").prefix
    # conda's mpicc counts on conda's own compiler, which records where the library lies.
    compiler = {"MPICH_CC": "gcc", "LD_RUN_PATH": f"{prefix}/lib"}
    with Reader({"": bare}, PATH=f"{prefix}/bin:{PATH}", **compiler) as reader:
        reader.follow("mpi.md")


@pytest.mark.parametrize(
    "page",
    [
        "python.md",
        "hangs.md",
        pytest.param("dask.md", marks=pytest.mark.xdist_group("late")),
        pytest.param("torch.md", marks=pytest.mark.xdist_group("late")),
    ],
)
def test_a_python_program_runs_with_nothing_set_up(bare, page):
    with Reader({"": bare}) as reader:
        reader.follow(page)


def test_two_machines_become_a_cluster_and_are_maintained(machines):
    with Reader(machines) as reader:
        reader.follow("cluster.md")
        reader.follow("operations.md")
