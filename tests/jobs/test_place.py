import zlib

import pytest

from fabric_core.addresses import is_name
from nodefabric._job.place import Place, find_place, needs_other_nodes

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "2",
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NODELIST": "rack[1-2]n[07,09-12],login",
}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "fd00::1", "MASTER_PORT": "29500"}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "PMIX_NAMESPACE": "prterun-gpu-07-4242@1",
}
# Slurm's task is Hydra's proxy, whose PMI_JOBID the ranks inherit.
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2", "PMI_JOBID": "41.2"}
INTEL = HYDRA | {"I_MPI_HYDRA_UUID": "82700000-7c3e-6b84-2064-06005a42f163", "FABRIC_ROOT": "a"}
TOLD = {"FABRIC_SIZE": "4", "FABRIC_JOB": "j", "FABRIC_ROOT": "a"}


def test_a_lone_process_is_rank_0_of_a_job_of_its_own():
    first, second = find_place({}), find_place({"RANK": "7"})
    assert (first.rank, first.size, second.rank, second.size) == (0, 1, 0, 1)
    assert first.name != second.name


def test_our_variables_come_before_any_launchers():
    ours = {"FABRIC_JOB": "j", "FABRIC_RANK": "1", "FABRIC_SIZE": "3", "FABRIC_ROOT": "a"}
    assert find_place(SRUN | TORCHRUN | ours) == Place("j", 1, 3, "a")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (SRUN, (5, 8, "rack1n07")),
        (SRUN | {"SLURM_NODEID": "0"}, (5, 8, "")),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8", "PMI_JOBID": "41.2"}, (5, 8, "rack1n07")),
        (SRUN | {"PMIX_RANK": "5", "PMIX_NAMESPACE": "slurm.pmix.41.2"}, (5, 8, "rack1n07")),
        (SRUN | HYDRA, (3, 4, "rack1n07")),
        (SRUN | HYDRA | {"MPI_LOCALNRANKS": "4"}, (3, 4, "")),
        (SRUN | HYDRA | TOLD | {"PMI_ID": "1"}, (1, 4, "a")),
        (TOLD | {"PMIX_RANK": "3"}, (3, 4, "a")),
        (TOLD | {"PMI_ID": "2"}, (2, 4, "a")),
        (SRUN | TORCHRUN, (3, 4, "fd00::1")),
        (INTEL, (3, 4, "a")),
        (MPIRUN, (1, 2, "gpu-07")),
        (SRUN | MPIRUN | {"SLURM_JOB_NODELIST": "n[3-4]"}, (1, 2, "n3")),
        (MPIRUN | {"FABRIC_ROOT": "b"}, (1, 2, "b")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, (1, 2, "")),
    ],
)
def test_the_innermost_launcher_gives_the_place(env, expected):
    place = find_place(env)
    assert (place.rank, place.size, place.root) == expected
    assert is_name(place.name)


@pytest.mark.parametrize("step", [{"ENVIRONMENT": "BATCH"}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_slurm_script_or_shell_waits_for_no_other_task(step):
    assert find_place({"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"} | step).size == 1


def test_different_jobs_get_different_names():
    jobs = [SRUN, SRUN | {"SLURM_STEP_ID": "3"}, TORCHRUN, TORCHRUN | {"MASTER_PORT": "29501"}]
    jobs += [INTEL, INTEL | {"I_MPI_HYDRA_UUID": "a0700000-f4e7-6d84-2064-060066c4d962"}]
    jobs += [SRUN | {"FABRIC_JOB": job} for job in ("a b", "a/b", "x" * 200, "x" * 201)]
    names = {find_place(env).name_of(10**9) for env in jobs}
    assert len(names) == len(jobs)
    assert all(map(is_name, names))


def test_an_unfit_name_is_mended_as_every_release_mends_it():
    assert find_place(TORCHRUN).job == f"torch-fd00--1-29500-{zlib.crc32(b'torch-fd00::1-29500'):08x}"


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"FABRIC_RANK": "2", "FABRIC_SIZE": "2"}, "FABRIC_RANK='2' and FABRIC_SIZE='2'"),
        ({"FABRIC_RANK": "0"}, "FABRIC_SIZE=''"),
        ({"FABRIC_RANK": "0", "FABRIC_SIZE": "2"}, "FABRIC_JOB"),
        (SRUN | {"FABRIC_ROOT": "a/b"}, "FABRIC_ROOT"),
        ({"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, "FABRIC_ROOT"),
        ({"PMIX_RANK": "0", "PMIX_NAMESPACE": "job7"}, "PMIX_RANK='0', but does not say how many"),
        ({"PMI_ID": "0", "PMI_PORT": "a:4000"}, "PMI_ID='0', but does not say how many"),
        ({"PMI_ID": "1", "MPI_LOCALNRANKS": "2"}, "FABRIC_SIZE"),
        (SRUN | {"PMIX_RANK": "5", "PMIX_NAMESPACE": "prterun-a-7@1"}, "FABRIC_SIZE"),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "4"}, "FABRIC_ROOT"),
        ({"PALS_RANKID": "1"}, "PALS_RANKID"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "FABRIC_ROOT"),
    ],
)
def test_an_incomplete_place_is_refused_with_its_cause(env, cause):
    with pytest.raises(ValueError, match=cause):
        find_place(env)


def test_only_a_job_that_spans_machines_needs_other_nodes():
    assert all(map(needs_other_nodes, [SRUN, TORCHRUN, MPIRUN, SRUN | HYDRA, TOLD]))
    one_machine = [TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}]
    one_machine += [{}, SRUN | {"SLURM_NODEID": "0", "SLURM_STEP_NUM_NODES": "1"}]
    assert not any(map(needs_other_nodes, one_machine))
