"""mpi4py's own Python modules, on our `MPI`."""

import subprocess
import sys

import pytest

from harness.jobs import SHIM, endings, succeed

pytestmark = pytest.mark.slow

POOLS = """
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor, get_comm_workers
from mpi4py.util.pool import Pool

def rank_times(factor):
    return MPI.COMM_WORLD.rank * factor, get_comm_workers().size

if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        assert pool.num_workers == 2
        assert set(pool.map(rank_times, [10] * 20)) == {(10, 2), (20, 2)}
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    with MPIPoolExecutor(use_pkl5=True) as pool:
        assert pool.submit(len, bytes(1 << 22)).result() == 1 << 22
    with Pool() as pool:
        print(sum(pool.map(abs, range(-100, 0))))
"""
ON_A_COMMUNICATOR = """
import mpi4py.typing
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from mpi4py.util.sync import Sequential

with Sequential(MPI.COMM_WORLD), open("turns", "a") as turns:
    turns.write(str(MPI.COMM_WORLD.rank))
with MPICommExecutor(root=1) as pool:
    assert (pool is not None) == (MPI.COMM_WORLD.rank == 1)
    assert pool is None or list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
"""


def test_pools_take_the_other_ranks_for_workers(shared_nodes, tmp_path):
    (program := tmp_path / "pools.py").write_text(POOLS)
    assert succeed(shared_nodes, 3, "-m", "mpi4py.futures", program) == "5050\n"


def test_ranks_take_turns_and_then_serve_an_executor(shared_nodes, tmp_path):
    succeed(shared_nodes, 3, "-c", ON_A_COMMUNICATOR, cwd=tmp_path)
    assert (tmp_path / "turns").read_text() == "012"


def test_a_pool_that_would_spawn_ends_the_job_with_the_command_that_works(shared_nodes):
    program = "from mpi4py.futures import MPIPoolExecutor; MPIPoolExecutor().submit(abs, 1).result()"
    ((status, output),) = endings(shared_nodes, 1, "-c", program, timeout=30)
    assert status == 1 and "python -m mpi4py.futures PROGRAM" in output


def test_the_runner_takes_its_options_and_runs_a_benchmark(shared_nodes):
    benchmark = ["-m", "mpi4py.bench", "ringtest"]
    assert "time for 1 loops" in succeed(shared_nodes, 2, "-m", "mpi4py", "-rc", "threads=False", *benchmark)
    assert succeed(shared_nodes, 1, "-m", "mpi4py", "--mpi-lib-version").startswith("nodefabric ")
    assert "nodefabric/_libnf/core." in succeed(shared_nodes, 1, "-m", "mpi4py.run", "--mpi-library")


@pytest.mark.parametrize("module", ["futures", "run"])
def test_without_mpi4py_its_modules_say_what_to_install(module):
    command = [sys.executable, "-IS", "-c", f"import sys; sys.path[:0] = [{SHIM!r}]; import mpi4py.{module}"]
    assert (
        "pip install 'nodefabric[mpi4py]'" in subprocess.run(command, capture_output=True, text=True).stderr
    )
