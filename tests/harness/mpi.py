"""MPICH and Open MPI from conda-forge, Intel MPI from PyPI, and their jobs on given daemons."""

import contextlib
import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile

from fabricctl.provider import VARIABLES
from harness.ctl import ROOT, environment, fabricctl
from harness.daemons import until

CACHE = ROOT / ".cache/mpi"
PROGRAMS = ROOT / "tests/provider/programs"
LOCAL_SSH = ROOT / "tests/harness/local_ssh"
INTEL_MPI = "impi-devel==2021.18.1"  # the headers, which depend on the library, impi-rt
# Open MPI keeps its own transports on loopback, and may start more ranks than there are cores.
MODEST = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# The call in which each rank stays in the case `deadlock` of mistakes.c.
DEADLOCK_CALLS = dict(enumerate(["MPI_Recv"] * 2 + ["MPI_Ssend"] * 2 + ["MPI_Probe", "MPI_Barrier"]))


class Missing(Exception):
    pass


class Library:
    """`name` is mpich, openmpi or intel. With `python`, it has mpi4py, h5py and petsc4py too."""

    def __init__(self, name, python=False):
        self.name = name
        self.prefix = CACHE / (name + "-python" * python)
        self.one_host = python  # mpi4py's suite spawns, which MPICH cannot do on make-believe hosts
        self.python = self.prefix / "bin/python"
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(f"{self.prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (self.prefix / "bin/mpiexec").exists():
                subprocess.run(self._from_pypi() if name == "intel" else self._from_conda(python), check=True)

    def _from_conda(self, python):
        if not shutil.which("micromamba"):
            raise Missing("micromamba, to install MPICH and Open MPI")
        packages = [f"{self.name}=5.0"]
        if python:
            packages = [self.name, "python=3.11", "mpi4py=4.1", "petsc4py", f"h5py=*=mpi_{self.name}*"]
        return ["micromamba", "create", "-qy", "-p", self.prefix, "-c", "conda-forge", *packages]

    def _from_pypi(self):
        if platform.machine() != "x86_64":
            raise Missing("an x86-64 machine, for Intel MPI")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--ignore-installed"]
        return [*pip, "--prefix", self.prefix, INTEL_MPI]

    def build(self, source, *flags):
        """With the system's compilers, in place of conda's."""
        source = PROGRAMS / source
        program = CACHE / f"{source.name}{''.join(flags)}-{self.name}"
        newest = max(path.stat().st_mtime for path in (source, *PROGRAMS.glob("*.h")))
        if not program.exists() or program.stat().st_mtime < newest:
            compiler, libraries = ["gcc", "-Wall", "-Wextra", "-pthread"], ["-lmpi"]
            if source.suffix == ".f90":
                compiler = ["gfortran"]
                libraries.insert(0, "-lmpi_mpifh" if self.name == "openmpi" else "-lmpifort")
            lib, fresh = self.prefix / "lib", f"{program}.{os.getpid()}"
            places = [f"-I{self.prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib},--allow-shlib-undefined"]
            subprocess.run([*compiler, "-O2", *flags, source, *places, *libraries, "-o", fresh], check=True)
            os.replace(fresh, program)
        return program

    def mpiexec(self, *counts):
        """For that many ranks on each node. Hydra takes the nodes for hosts, which share no memory."""
        if self.name == "openmpi":
            return [self.prefix / "bin/mpiexec", "--bind-to", "none"]
        if self.name == "intel":
            hosts = ",".join(f"127.0.0.{node}" for node in range(1, len(counts) + 1))
            return [
                *(self.prefix / "bin/mpiexec", "-bootstrap", "ssh", "-bootstrap-exec", LOCAL_SSH),
                *("-iface", "lo", "-hosts", hosts, "-ppn", str(counts[0]), "-genv", "I_MPI_PIN", "0"),
                *("-genv", "LD_LIBRARY_PATH", self.prefix / "lib"),  # where it looks for its own libfabric
            ]
        if self.one_host:
            return [self.prefix / "bin/mpiexec", "-hosts", "127.0.0.1", "-genv", "MPIR_CVAR_NOLOCAL", "1"]
        hosts = ",".join(f"127.0.0.{node}:{count}" for node, count in enumerate(counts, 1))
        return [self.prefix / "bin/mpiexec", "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", hosts]

    def command(self, daemons, ranks, *program, cores=None):
        """The ranks fill node after node. `cores` has one for each node."""
        counts = [len(range(node, ranks, len(daemons))) for node in range(len(daemons))]
        words = self.mpiexec(*counts)
        for node, (daemon, count) in enumerate(zip(daemons, counts, strict=True)):
            pin = ["taskset", "--cpu-list", cores[node]] if cores else []
            words += ["-n", count, *pin, "env", f"FABRIC_SOCKET={daemon.socket}", *program, ":"]
        return [str(word) for word in words[:-1]]

    @contextlib.contextmanager
    def started(self, daemons, ranks, *program, env=VARIABLES, cwd=None, cores=None):
        with tempfile.TemporaryFile() as output:
            pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            command = self.command(daemons, ranks, *program, cores=cores)
            env = environment(**MODEST | env, FABRIC_SOCKET=daemons[0].socket)  # for ranks that are spawned
            with subprocess.Popen(command, env=env, cwd=cwd, **pipes) as process:
                try:
                    yield Job(process, output)
                finally:
                    process.terminate()

    def run(self, daemons, ranks, *program, timeout=150, **options):
        """The output of a job that succeeds."""
        with self.started(daemons, ranks, *program, **options) as job:
            assert job.wait(timeout) == 0, job.output()[-5000:]
            return job.output()


class Job:
    def __init__(self, process, output):
        self.process = process
        self._output = output

    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def has_said(self, text):
        ended = self.process.poll() is not None
        assert text in self.output() or not ended, self.output()
        return text in self.output()

    def streams_on(self, rail, size):
        """Waits until the running job has sent so many more bytes from node "a" on that rail."""
        goal = rail.sent_bytes("a") + size
        until(
            lambda: self.has_said("streaming") and self.process.poll() is None and rail.sent_bytes("a") > goal
        )

    def end_input(self):
        """Only for a job that waits for it: Hydra dies of SIGPIPE if its input ends just as its ranks do."""
        self.process.stdin.close()

    def wait(self, timeout=150):
        """The status is None if the job outlasts the time-out."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout)


def carried(daemon):
    """The bytes that it has sent on all of its links."""
    return sum(link["tx_bytes"] for peer in daemon.status()["peers"] for link in peer["links"])


def why(daemon, *options, once_in=None):
    """The status and the report of `fabricctl why`, once the ranks in `once_in` have reached those calls."""

    def ask():
        done = fabricctl("why", "--json", "--interval", 0.5, "--socket", daemon.socket, *options)
        report = json.loads(done.stdout)
        calls = {each["rank"]: each["call"] for each in report["endpoints"]}
        print(calls)  # for a time-out to show
        return (once_in or {}).items() <= calls.items() and (done.returncode, report)

    return until(ask)
