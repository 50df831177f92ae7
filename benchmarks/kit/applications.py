"""Real MPI programs from Debian's packages, each with its input, its own timer and a check of its result.

Each function writes a program's input, and returns what runs it: on the fabric, or on its library's own TCP.
"""

import re
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from benchmarks import PROGRAMS
from benchmarks.kit.full_nodes import FullNodes
from benchmarks.kit.report import Rounds, Unavailable

INPUTS: Final = PROGRAMS / "inputs"


class Outcome(NamedTuple):
    seconds: dict[str, float]  # by what was timed
    result: str = ""  # which must not depend on the transport. Empty if the program checks itself


Run = Callable[[bool], Outcome]


def race(run: Run, rounds: int) -> dict[str, tuple[Rounds, Rounds]]:
    """Our seconds and the library's own, by what was timed. The two transports take turns."""
    pairs = [(run(True), run(False)) for _ in range(rounds)]
    timed = pairs[0][0].seconds
    if len({outcome.result for pair in pairs for outcome in pair}) > 1:
        raise RuntimeError(f"the results of {', '.join(timed)} differ from run to run")
    return {
        what: ([ours.seconds[what] for ours, _ in pairs], [theirs.seconds[what] for _, theirs in pairs])
        for what in timed
    }


def _installed(program: str | Path, package: str) -> str:
    if not (Path(program).is_absolute() and Path(program).exists()) and not shutil.which(program):
        raise Unavailable(f"it needs Debian's package {package}")
    return str(program)


def _find(pattern: str, text: str) -> str:
    """The first group of the last match."""
    found: list[str] = re.findall(pattern, text, re.MULTILINE)
    if not found:
        raise RuntimeError(f"the output lacks {pattern!r}:\n{text[-3000:]}")
    return found[-1]


def lammps(nodes: FullNodes, *systems: tuple[str, str, int, int]) -> Run:
    """A system is a potential's name, its input, the lattice cells along an edge, and the steps."""
    program, folder = _installed("lmp", "lammps"), nodes.folder()
    if any(script != "lj" for _, script, _, _ in systems):
        _installed("/usr/share/lammps/potentials", "lammps-data")

    def run(ours: bool) -> Outcome:
        seconds, states = {}, ""
        for name, script, cells, steps in systems:
            options = "-log", "none", "-var", "cells", cells, "-var", "steps", steps
            said = nodes.open_mpi(ours, folder, program, *options, "-in", INPUTS / f"{script}.lammps")
            atoms = int(_find(r"steps with (\d+) atoms", said))
            seconds[f"LAMMPS, {name}, {atoms:,} atoms"] = float(_find(r"^Loop time of (\S+)", said))
            states += _find(r"^(.*\d.*)\nLoop time", said)  # the temperature, energies and pressure
        return Outcome(seconds, states)

    return run


def hpcc(nodes: FullNodes, order: int, block: int, grid: tuple[int, int]) -> Run:
    """HPCC sizes all of its tests from the order of HPL's matrix."""
    program, folder = _installed("hpcc", "hpcc"), nodes.folder()
    text = (INPUTS / "hpccinf.txt").read_text()
    (folder / "hpccinf.txt").write_text(text.format(order=order, block=block, rows=grid[0], columns=grid[1]))

    def run(ours: bool) -> Outcome:
        (results := folder / "hpccoutf.txt").unlink(missing_ok=True)
        nodes.open_mpi(ours, folder, program)
        got = dict(re.findall(r"^(\w+)=(\S+)$", results.read_text(), re.MULTILINE))
        if (got["Success"], got["MPIRandomAccess_Errors"]) != ("1", "0"):
            raise RuntimeError(f"HPCC's own checks have failed: {got}")
        points, side = int(got["MPIFFT_N"]), int(got["PTRANS_n"])
        seconds = {
            "HPL": float(got["HPL_time"]),
            "FFT": 5 * points * (points.bit_length() - 1) / float(got["MPIFFT_Gflops"]) / 1e9,
            "PTRANS": 8 * side**2 / float(got["PTRANS_GBs"]) / 1e9,
            # It makes fewer updates when they are slow, so this is the time that all of them would take.
            "RandomAccess": 4 * int(got["MPIRandomAccess_N"]) / float(got["MPIRandomAccess_GUPs"]) / 1e9,
        }
        return Outcome({f"HPCC {order}, {name}": value for name, value in seconds.items()})

    return run


def gromacs(nodes: FullNodes) -> Run:
    """A box of water, with particle-mesh Ewald."""
    program, tools, folder = _installed("gmx_mpi", "gromacs"), _installed("gmx", "gromacs"), nodes.folder()
    shutil.copy(INPUTS / "water.top", folder / "topol.top")
    nodes.alone(folder, tools, "solvate", "-box", 1.86206, "-p", "topol.top", "-o", "conf.gro")
    nodes.alone(folder, tools, "grompp", "-f", INPUTS / "water.mdp")

    def run(ours: bool) -> Outcome:
        said = nodes.open_mpi(ours, folder, program, "-nobackup", "mdrun", "-reprod", "-pin", "off")
        seconds = float(_find(r"^ +Time: +\S+ +(\S+)", said))
        return Outcome({"GROMACS, 216 molecules of water": seconds}, (folder / "confout.gro").read_text())

    return run


def espresso(nodes: FullNodes) -> Run:
    """The ground state of silicon, with a pseudopotential that the package itself generates."""
    program, folder = _installed("pw.x", "quantum-espresso"), nodes.folder()
    nodes.alone(folder, "ld1.x", feed=(INPUTS / "silicon.ld1").read_text())

    def run(ours: bool) -> Outcome:
        said = nodes.open_mpi(ours, folder, program, "-npool", 1, "-in", INPUTS / "silicon.pw")
        seconds = float(_find(r"^ +electrons +:.*CPU +(\S+)s WALL", said))
        energy = _find(r"^! +total energy += +(\S+)", said)  # it has the mark only once it has converged
        return Outcome({"Quantum ESPRESSO, silicon": seconds}, energy)

    return run


def scalapack(nodes: FullNodes) -> Run:
    """Its own test of LU factorization, which checks every residual."""
    tests = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "scalapack/openmpi-tests")
    program, folder = _installed(tests / "xdlu", "scalapack-mpi-test"), nodes.folder()
    shutil.copy(INPUTS / "LU.dat", folder)

    def run(ours: bool) -> Outcome:
        said = nodes.open_mpi(ours, folder, program)
        passed = re.findall(r"^WALL(?: +\d+){7} +(\S+) +(\S+) +\S+ PASSED", said, re.MULTILINE)
        if not passed or len(passed) != int(_find(r"Finished +(\d+) tests", said)):
            raise RuntimeError(f"ScaLAPACK's own checks have failed:\n{said[-3000:]}")
        return Outcome({"ScaLAPACK, LU": sum(float(factor) + float(solve) for factor, solve in passed)})

    return run
