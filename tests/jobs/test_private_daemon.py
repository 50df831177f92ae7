"""Programs on a machine where nobody has set up a daemon. The fixture checks that none is left behind."""

import json
import os
import resource
import sys
from pathlib import Path

import pytest

from harness.ctl import FABRICCTL, ROOT, python
from harness.daemons import until
from nodefabric._daemon import on_demand

pytestmark = pytest.mark.slow

HELLO = ROOT / "examples/hello.py"
FOLDER = Path(on_demand.private_socket()).parent.name
# It says when it has joined, and uses the daemon again at the end of its input.
LINGER = """
import sys, nodefabric.sync
with nodefabric.sync.join() as ep:
    print("joined", flush=True)
    sys.stdin.read()
    ep.send(0, b"still there")
    print(bytes(ep.recv().data).decode())
"""


def linger(bare, *prefix, **env):
    program = bare.start(*prefix, *python(LINGER), **env)
    assert program.stdout.readline() == "joined\n", program.stderr.read()
    return program


def daemons(bare):
    return [each for each in bare.processes() if each.cmdline()[2:4] == ["-m", "fabricd"]]


def test_a_plain_mpi_program_runs_quietly(bare):
    done = bare.run(*python("from nodefabric import MPI; print(MPI.COMM_WORLD.allreduce(7))"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")


def test_ranks_that_start_at_once_share_one_daemon(bare):
    job = {"FABRIC_JOB": "j", "FABRIC_SIZE": "3"}
    ranks = [bare.start(sys.executable, HELLO, **job, FABRIC_RANK=str(rank)) for rank in range(3)]
    assert [rank.communicate()[0].split()[4] for rank in ranks] == ["2", "0", "1"]


def test_the_daemon_outlives_the_program_that_started_it_and_ends_with_a_killed_one(bare):
    first, second, third = (linger(bare) for _ in range(3))
    first.kill()
    first.wait()
    assert second.communicate()[0] == "still there\n"
    third.kill()
    bare.wait_until_clean()


def test_the_daemon_takes_no_settings_from_the_program_that_started_it(bare):
    pinned = "taskset", "-c", min(os.sched_getaffinity(0))
    linger(bare, "prlimit", "--cpu=100:", "--fsize=100000:", *pinned, SECRET="of the first program")
    linger(bare)
    (daemon,) = daemons(bare)
    for kind in (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE):
        assert daemon.rlimit(kind)[0] == resource.getrlimit(kind)[1]
    assert set(daemon.cpu_affinity()) >= os.sched_getaffinity(0)
    assert daemon.cwd() == "/" and "SECRET" not in daemon.environ()


def test_a_program_with_a_hard_limit_keeps_its_daemon_to_itself(bare):
    linger(bare, "prlimit", "--cpu=100")
    linger(bare)
    limits = {daemon.rlimit(resource.RLIMIT_CPU)[1] for daemon in daemons(bare)}
    assert limits == {100, resource.getrlimit(resource.RLIMIT_CPU)[1]}


def test_logins_share_a_daemon_and_any_other_cgroup_has_its_own(monkeypatch):
    def socket_in(cgroup, memory="max"):
        files = {"/proc/self/cgroup": f"0::{cgroup}\n", f"/sys/fs/cgroup{cgroup}/memory.max": f"{memory}\n"}
        monkeypatch.setattr(on_demand, "_text", files.get)
        return on_demand.private_socket()

    user = "/user.slice/user-7.slice"
    terminal = f"{user}/user@7.service/app.slice/terminal.scope"
    assert socket_in("/") == socket_in(f"{user}/session-1.scope") == socket_in(terminal)
    confined = "/system.slice/a.service", "/system.slice/b.service", f"{user}/user@7.service/c.service"
    assert len({socket_in("/"), socket_in(terminal, memory=1 << 30), *map(socket_in, confined)}) == 5


def test_tmpdir_serves_where_tmp_is_read_only(bare):
    script = 'mkdir /run/own && mount -o remount,bind,ro /tmp && exec "$@"'
    linger(bare, "unshare", "--mount", "sh", "-c", script, "sh", TMPDIR="/run/own")
    (daemon,) = daemons(bare)
    assert daemon.cmdline()[-1] == f"/run/own/{FOLDER}/fabricd.toml"


def test_a_notebook_joins_again_after_ctrl_c_and_after_the_daemon_is_killed(bare):
    source = """
import os, signal, time, nodefabric.sync
os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
ep = nodefabric.sync.join()
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    ep.send(0, b"")
    print(ep.recv().rank, flush=True)
input()
print(nodefabric.sync.join().size)
"""
    kernel = bare.start(*python(source))
    assert kernel.stdout.readline() == "0\n", kernel.stderr.read()
    (daemon,) = daemons(bare)
    daemon.kill()
    daemon.wait()
    assert kernel.communicate("\n") == ("1\n", "")


def test_what_needs_a_daemon_that_was_set_up_gets_no_private_one(bare):
    source = """
import os, nodefabric, nodefabric.sync as sync
def refusal(opening, **env):
    os.environ.update(env)
    try:
        opening()
    except nodefabric.DaemonUnavailable as error:
        print(str(error).split()[4])
    for name in env:
        del os.environ[name]
refusal(sync.open)
refusal(lambda: sync.join(socket="given.sock"))
refusal(sync.join, FABRIC_SOCKET="named.sock")
refusal(sync.join, RANK="1", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", MASTER_ADDR="elsewhere")
"""
    system = "/run/fabricd/fabricd.sock:"
    assert bare.succeed(*python(source)).split() == [system, "given.sock:", "named.sock:", system]


def test_a_folder_that_others_can_write_is_refused(bare):
    (shared := bare.folder / FOLDER).mkdir()
    shared.chmod(0o777)
    done = bare.run(sys.executable, HELLO, XDG_RUNTIME_DIR=str(bare.folder))
    assert f"cannot start in {shared}: it is not private to this user" in done.stderr


@pytest.mark.parametrize(
    "name", ["d" * 120, "caf\udce9", pytest.param('a "b" \\ [é]', marks=pytest.mark.long)], ids=ascii
)
def test_any_runtime_folder_will_do(bare, name):
    (odd := bare.folder / name).mkdir()
    env = {"XDG_RUNTIME_DIR": str(odd), "TMPDIR": str(odd)}
    jobs = [
        bare.start(*launcher, sys.executable, HELLO, **env) for launcher in [(), (*FABRICCTL, "run", "-n1")]
    ]
    assert [job.communicate()[0][:19] for job in jobs] == ["rank 0 heard rank 0"] * 2
    until(lambda: not list(odd.iterdir()))


def test_jobs_and_why_find_private_daemons_and_status_does_not(bare):
    program = linger(bare)
    asked = [bare.start(*FABRICCTL, command, "--json") for command in ("jobs", "why", "status")]
    jobs, why, _ = (command.communicate()[0] for command in asked)
    assert [job["socket"] for job in json.loads(jobs)["jobs"]] == [f"/tmp/{FOLDER}/fabricd.sock"]
    assert [endpoint["pid"] for endpoint in json.loads(why)["endpoints"]] == [program.pid]
    assert [command.returncode for command in asked] == [0, 0, 3]


@pytest.mark.long
def test_why_asks_which_of_several_private_daemons(bare):
    linger(bare)
    assert bare.start(*FABRICCTL, "run", "-n", 1, *python(LINGER)).stdout.readline() == "joined\n"
    assert "2 private daemons. Name one with --socket" in bare.run(*FABRICCTL, "why").stderr
    assert bare.succeed(*FABRICCTL, "jobs").count(".sock") == 2


@pytest.mark.long
def test_pytest_with_workers(bare):
    test = "async def test_{}():\n    async with nodefabric.join() as ep:\n        await ep.barrier()\n"
    (bare.folder / "test_it.py").write_text("import nodefabric\n" + "".join(map(test.format, "abcd")))
    assert "4 passed" in bare.succeed(
        sys.executable, "-m", "pytest", "-n2", "--asyncio-mode=auto", "test_it.py"
    )


@pytest.mark.long
def test_a_dask_local_cluster(bare):
    source = """
from distributed import Client, LocalCluster
options = {"n_workers": 2, "dashboard_address": "127.0.0.1:0"}
with LocalCluster(protocol="fabric://", **options) as cluster, Client(cluster) as client:
    print(sum(client.gather(client.map(abs, range(100)))), cluster.scheduler_address[:9])
"""
    assert bare.succeed(*python(source)) == "4950 fabric://\n"


@pytest.mark.long
@pytest.mark.parametrize("host", ["far", "198.18.9.9"])
def test_a_dask_client_of_another_machine_is_told_to_start_a_daemon(bare, host):
    done = bare.run(*python(f"from distributed import Client; Client('fabric://{host}:8786')"))
    assert f"a private one cannot reach '{host}'. Start `fabricd`" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "launcher",
    [
        (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        (*FABRICCTL, "run", "-n", 2, sys.executable),
    ],
    ids=["torchrun", "run"],
)
def test_a_torch_job(bare, launcher):
    assert bare.succeed(*launcher, ROOT / "examples/torch_ddp.py") == "2 ranks agree on y = 3.00 x + 2.00\n"
