"""Jobs under a real Slurm whose MpiDefault is none, from a login node that has no daemon."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from fabricctl.provider import PROVIDER
from harness.ctl import ROOT
from harness.daemons import until
from harness.manual import Example
from harness.mpi import CACHE, MODEST, Library, carried
from harness.namespaces import Testbed
from harness.slurm import Slurm
from harness.tools import need

pytestmark = [pytest.mark.netns, pytest.mark.slow]

HELLO = "python", ROOT / "examples/hello.py"
RING = ROOT / "examples/ring.c"
HEARD = [f"rank {rank} of 4 heard from {(rank - 1) % 4}" for rank in range(4)]
WHERE = "sh", "-c", "echo rank $FABRIC_RANK on $(hostname) of $SLURM_NTASKS_PER_NODE"

# What a rootless container runtime does: a root of its own with only the given paths bound in, and then every
# namespace, as a user with no privilege. The image has neither Python nor nodefabric.
CONTAINER = """
root=$(mktemp -d /run/scratch/image-XXXXXX) && mount -t tmpfs -o mode=755 tmpfs $root || exit
for path in /usr /lib /lib64 /etc /dev /sys /proc $BOUND; do
    [ -e $path ] && mkdir -p $root$path && mount --rbind $path $root$path
done
mkdir -p $root/tmp && chmod 1777 $root/tmp && mount -t tmpfs tmpfs $root/dev/shm
exec setpriv --reuid=61001 --regid=61001 --clear-groups \\
    unshare --user --map-root-user --mount --pid --fork --ipc --uts --net --root=$root --mount-proc "$@"
"""


@pytest.fixture(scope="module")
def slurm():
    for program in ("slurmctld", "slurmd", "munged", "micromamba"):
        need(program)
    with tempfile.TemporaryDirectory(prefix="nf-") as folder, Testbed(Path(folder)) as testbed:
        cluster = Slurm(testbed)
        try:
            cluster.boot()
            yield cluster
        finally:
            cluster.close()


def ranks_said(output):
    return sorted(line for line in output.splitlines() if line.startswith("rank "))


def homes(output):
    """The node of each rank of `hello.py`, by what the next rank heard."""
    heard = {int(line.split()[4]): line.split()[-1].partition("/")[0] for line in ranks_said(output)}
    return "".join(heard[rank] for rank in sorted(heard))


def test_the_sdk_finds_its_place_under_srun(slurm):
    assert homes(slurm.succeed("srun", "-N2", "-n4", *HELLO)) == "aabb"


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_the_sdk_finds_its_place_under_hydra_whose_proxies_are_slurms_tasks(slurm, plugin):
    mpiexec = Library("mpich").prefix / "bin/mpiexec"
    said = slurm.succeed("salloc", "-N2", "-n4", mpiexec, "-n", 4, *HELLO, SLURM_MPI_TYPE=plugin)
    assert homes(said) == "aabb"


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_the_guides_recipe_works_as_typed(slurm, library):
    (recipe,) = Example("slurm.md").commands
    shutil.copy(Library(library).build(RING), slurm.folder / "ring")
    before = carried(slurm.daemons["host1"])
    assert ranks_said(slurm.succeed("sh", "-c", recipe.line, **MODEST)) == recipe.output.splitlines()
    assert carried(slurm.daemons["host1"]) > before


def test_a_node_without_a_daemon_ends_the_job_and_is_named(slurm):
    assert re.search(r"KillOnBadExit += 0", slurm.succeed("scontrol", "show", "config"))
    with slurm.without_daemon("host2"):
        status, said = slurm.run("fabricctl", "exec", "srun", "-N2", "-n2", Library("mpich").build(RING))
    assert status and "on host2, no daemon answers at /run/fabricd/fabricd.sock" in said
    assert "fabricctl exec" not in said
    slurm.wait_until_idle()


def test_exec_gives_srun_no_private_socket_and_keeps_the_users_choices(slurm):
    show = "sh", "-c", "echo [$FABRIC_SOCKET] $SLURM_KILL_BAD_EXIT"
    assert slurm.succeed("fabricctl", "exec", "srun", *show, SLURM_KILL_BAD_EXIT="0").endswith("[] 0\n")


def test_ranks_pass_over_the_private_socket_of_a_script_on_the_login_node(slurm):
    script = shlex.join(["srun", "-N2", "-n2", *map(str, HELLO)])
    assert homes(slurm.succeed("fabricctl", "exec", "sh", "-c", script, TMPDIR="/run/scratch")) == "ab"


def test_run_uses_the_allocation_for_an_mpi_program(slurm):
    before = carried(slurm.daemons["host2"])
    said = slurm.succeed("salloc", "-N2", "fabricctl", "run", "-n", 4, Library("mpich").build(RING))
    assert ranks_said(said) == HEARD and carried(slurm.daemons["host2"]) > before


def test_run_in_a_batch_script_starts_a_rank_for_each_task(slurm):
    script = shlex.join(["fabricctl", "run", *WHERE]) + " && touch done"
    batch = "sbatch", "-N2", "--ntasks-per-node=2", "--output=batch.out", "--wrap", script
    slurm.succeed(*batch, SLURM_LABELIO="1")
    until(lambda: not slurm.succeed("squeue", "--noheader"))
    said = (slurm.folder / "batch.out").read_text()
    assert ranks_said(said) == [f"rank {rank} on host{1 + rank // 2} of 2" for rank in range(4)], said
    assert (slurm.folder / "done").exists()


def test_run_in_an_allocation_passes_bytes_untouched_and_the_status_back(slurm):
    data = bytes(range(256)) * 2000
    (slurm.folder / "in").write_bytes(data)
    script = "fabricctl run -n 1 sh -c 'cat; exit 7' <in >out"
    status, said = slurm.run("salloc", "-N1", "sh", "-c", script)
    assert status == 7 and (slurm.folder / "out").read_bytes() == data, said


def test_run_names_an_allocated_node_that_has_no_daemon(slurm):
    with slurm.without_daemon("host2"):
        status, said = slurm.run("salloc", "-N2", "fabricctl", "run", "-n", 4, *WHERE)
    assert status == 3 and "host2: no daemon answers" in said and not ranks_said(said), said


def test_why_and_jobs_take_slurms_id_also_from_the_login_node(slurm):
    program = "import nodefabric.sync as s; ep = s.join(); ep.recv(1 - ep.rank)"
    number = slurm.succeed("sbatch", "--parsable", "-N2", "--wrap", f"srun python -c '{program}'").split()[-1]

    def listed(*options):
        return json.loads(slurm.succeed("fabricctl", "jobs", "--json", *options, host="host1"))["jobs"]

    try:
        until(lambda: [job["states"] for job in listed("--job", f"{number}.0")] == [{"waiting": 2}])
        assert not listed("--job", f"{number}0")
        inside = "srun", f"--jobid={number}", "--overlap", "-N1", "-n1"
        status, said = slurm.run(*inside, "fabricctl", "why", "--job", number, "--interval", 0.1)
        assert status == 1 and "DEADLOCK" in said, said
    finally:
        slurm.succeed("scancel", number)
    (job,) = until(lambda: listed("--finished", "--job", number))
    assert (job["job"], job["scheduler_id"], job["ranks"]) == (f"slurm-{number}-0", number, 2)
    until(lambda: f"ended: scheduler_id={number} " in slurm.daemons["host2"].log())


def test_ranks_in_rootless_containers_need_only_the_socket_and_the_provider(slurm):
    mpich, before = Library("mpich"), carried(slurm.daemons["host1"])
    program = mpich.build("messages.c")
    container = "unshare", "--mount", "sh", "-c", CONTAINER, "-"
    srun = "fabricctl", "exec", "srun", "-N2", "-n4", "--mpi=pmi2"
    env = {"BOUND": f"/run/fabricd {PROVIDER.parent} {CACHE}", "LD_LIBRARY_PATH": f"{mpich.prefix}/lib"}
    said = slurm.succeed(*srun, *container, program, "sizes=1000000", **env, MPIR_CVAR_NOLOCAL="1")
    assert "passed on 4 ranks" in said and carried(slurm.daemons["host1"]) > before + 1_000_000
    job = json.loads(slurm.succeed("fabricctl", "jobs", "--finished", "--json", host="host1"))["jobs"][0]
    assert (job["uid"], job["ranks"]) == (61001, 4) and job["tx_bytes"] > 4_000_000


def test_the_health_check_drains_a_node_without_a_daemon_and_resumes_only_its_own_drain(slurm):
    def state():
        return slurm.succeed("sinfo", "--noheader", "--Node", "--nodes=host2", "--format=%t: %E").strip()

    check = slurm.etc / "fabricd-health"
    check.unlink()
    shutil.copy(ROOT / "deploy/slurm/fabricd-health", check)
    try:
        with slurm.installed("host2"):
            with slurm.without_daemon("host2"):
                slurm.restart_slurmd("host2")  # it runs the check as it starts
                until(lambda: state() == "drain: fabricd does not answer")
            slurm.succeed(check, host="host2")
            until(lambda: state() == "idle: none")
            slurm.succeed("scontrol", "update", "NodeName=host2", "State=DRAIN", "Reason=a new disk")
            slurm.succeed(check, host="host2")
            assert state() == "drain: a new disk"
    finally:
        check.unlink()
        check.symlink_to("/bin/true")
        slurm.run("scontrol", "update", "NodeName=host2", "State=RESUME")


def test_no_job_gets_the_core_that_is_kept_for_the_daemon(slurm):
    assert slurm.run("srun", "--test-only", "-N1", "-n2", "true")[0] == 0
    assert slurm.run("srun", "--test-only", "-N1", "-n3", "true")[0] != 0


def test_the_module_sets_the_variables_of_env_and_takes_them_back(slurm):
    def variables(*steps):
        script = "; ".join([". /usr/share/modules/init/bash", "set -e", *steps, "env -0"])
        listed = slurm.succeed("bash", "-c", script, MODULEPATH=str(ROOT / "deploy/modulefiles")).split("\0")
        return {line for line in listed if not re.match(r"_|LOADEDMODULES|PATH=", line)}

    need("modulecmd")
    with slurm.installed("login"):
        loaded = variables("PATH=/usr/bin", "module load nodefabric", "type fabricctl >/dev/null")
        assert "FI_PROVIDER=nodefabric" in loaded and loaded == variables('eval "$(fabricctl env)"')
        assert variables("module load nodefabric", "module unload nodefabric") == variables()
