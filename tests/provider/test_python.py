"""The real mpi4py, h5py and petsc4py. CI has time to install them for one library."""

import re

import pytest

from harness.ctl import fabricctl
from harness.mpi import MODEST, PROGRAMS, carried
from harness.mpi4py_suite import fetch_suite

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OWN_TRANSPORT = {
    "OMPI_MCA_pml": "ob1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
REVOKING = {f"test_ulfm.TestULFM{kind}.testRevoke" for kind in ("Self", "World", "Inter")}


@pytest.fixture(scope="module", params=["openmpi", pytest.param("mpich", marks=pytest.mark.long)])
def mpi(install, request):
    return install(request.param, python=True)


@pytest.mark.long
def test_a_job_that_lacks_the_mpi4py_option_works_or_names_it(mpi):
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
    done = fabricctl("run", "-n", 2, "--nodes", 1, mpi.python, "-c", source, env=MODEST)
    assert (done.returncode, done.stdout) == ((0, "2\n2\n") if mpi.name == "mpich" else (1, ""))
    assert ("Add --mpi4py" in done.stderr) == (mpi.name == "openmpi")


def test_mpi4py_carries_objects_arrays_and_a_window(mpi, two_nodes):
    assert "agreed on 4 ranks" in mpi.run(two_nodes, 4, mpi.python, PROGRAMS / "bindings.py")
    assert min(map(carried, two_nodes)) > 2_000_000


def test_parallel_h5py_writes_and_reads_one_file(mpi, two_nodes, tmp_path):
    assert "read back on 4 ranks" in mpi.run(
        two_nodes, 4, mpi.python, PROGRAMS / "hdf5.py", tmp_path / "f.h5"
    )
    assert sum(map(carried, two_nodes)) > 1_000_000


def test_petsc4py_gets_the_serial_answer(mpi, two_nodes):
    assert "the serial answer on 4 ranks" in mpi.run(two_nodes, 4, mpi.python, PROGRAMS / "poisson.py")
    assert min(map(carried, two_nodes)) > 10_000


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_mpi4pys_whole_suite_fails_nothing_that_passes_on_the_librarys_own_transport(mpi, two_nodes):
    def failures(*arguments, **options):
        with mpi.started(two_nodes, 2, mpi.python, *arguments, cwd=fetch_suite(), **options) as job:
            job.wait(3000)
            assert len(re.findall(r"^Ran \d+ tests?", job.output(), re.M)) == 2, job.output()[-5000:]
            assert "nodefabric:" not in job.output()
            print(job.output()[-1000:])
            return set(re.findall(r"^(?:ERROR|FAIL): \w+ \(([\w.]+)\)", job.output(), re.M))

    ours = failures("main.py")
    assert min(map(carried, two_nodes)) > 10_000_000
    ours_alone = ours and ours - failures("-m", "unittest", *ours, env=OWN_TRANSPORT)
    if mpi.name == "openmpi" and ours_alone == REVOKING:
        pytest.xfail("Open MPI does not implement MPIX_Comm_revoke for any provider's tagged messages")
    assert not ours_alone
