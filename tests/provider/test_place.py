"""A C program finds the place that a Python program would, under every launcher's variables."""

import contextlib
import json
import re
import subprocess

import pytest

from fabricctl.provider import VARIABLES
from harness.ctl import fabricctl
from harness.libnf import STRICT
from harness.mpi import PROGRAMS
from harness.tools import succeeds
from nodefabric import sync
from nodefabric._job.place import RANK_VARIABLES, find_place

pytestmark = pytest.mark.slow

SRUN = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "2", "SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"}
SRUN |= {"SLURM_STEP_NODELIST": "n[1-4]"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-gpu-07-4242@1"}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"RANK": "6", "WORLD_SIZE": "7", "MASTER_ADDR": "n1", "MASTER_PORT": "29500"}
SRUN_PMIX = SRUN | {"SLURM_STEP_ID": "3", "PMIX_RANK": "5", "PMIX_NAMESPACE": "slurm.pmix.41.3"}
COMPLETE = [SRUN, SRUN_PMIX, SRUN | MPIRUN, SRUN | HYDRA, TORCHRUN]
PARTIAL = [
    {"FABRIC_RANK": "4"},
    {"PMI_RANK": "1", "PMI_SIZE": "3"},
    {"PMI_ID": "2", "MPI_LOCALNRANKS": "2"},
    {"MV2_COMM_WORLD_RANK": "3", "MV2_COMM_WORLD_SIZE": "4"},
    {"JSM_NAMESPACE_RANK": "4", "JSM_NAMESPACE_SIZE": "5"},
    SRUN | {"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "6"},
    {"PMIX_RANK": "6"},
    {"PALS_RANKID": "7"},
    {"ALPS_APP_PE": "8"},
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("place") / "place"
    succeeds("gcc", *STRICT, PROGRAMS / "place.c", "-lfabric", "-o", path)
    return path


@pytest.fixture
def places(program, shared_nodes):
    """Starts the program once for each set of variables, and gives each one's job, rank and job size."""
    socket = shared_nodes[0].socket
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def places(*launches):
        envs = [VARIABLES | env | {"FABRIC_SOCKET": socket} for env in launches]
        ranks = [running.enter_context(subprocess.Popen([program], env=env, **pipes)) for env in envs]
        names = [re.fullmatch(r"a/(.+)\.(\d+)\n", rank.stdout.readline()) for rank in ranks]
        jobs = json.loads(fabricctl("jobs", "--json", "--socket", socket).stdout)["jobs"]
        sizes = {job["job"]: job["size"] for job in jobs}
        return [(name[1], int(name[2]), sizes[name[1]]) for name in names]

    with contextlib.ExitStack() as running:
        yield places


def test_c_and_python_find_the_same_job_rank_and_size(places):
    told = {"FABRIC_SIZE": "9", "FABRIC_ROOT": "a"}
    launches = [env | told | {"FABRIC_JOB": f"job {n}"} for n, env in enumerate(COMPLETE + PARTIAL)]
    assert set(RANK_VARIABLES) <= {name for env in launches for name in env}
    assert places(*launches) == [find_place(env)[:3] for env in launches]


def test_a_job_that_the_launcher_names_leaves_that_name_free_for_a_join(places, shared_nodes):
    for env, (job, rank, size) in zip(COMPLETE, places(*COMPLETE), strict=True):
        place = find_place(env)
        assert (job[:-7], rank, size) == (place.job[:16], place.rank, place.size)
        sync.open(place.name, socket=shared_nodes[0].socket).close()


def test_a_rank_alone_is_enough_for_a_library_that_meets_by_itself(places):
    assert [place[1:] for place in places({"PMIX_RANK": "6"}, {"PALS_RANKID": "7"})] == [(6, None), (7, None)]


def test_the_rank_is_the_mpi_launchers_though_that_was_started_by_a_rank_of_ours_or_of_torch(places):
    ours = {"FABRIC_RANK": "0", "FABRIC_SIZE": "1"}
    assert [place[1:] for place in places(ours | HYDRA, TORCHRUN | MPIRUN)] == [(3, 4), (1, 2)]
