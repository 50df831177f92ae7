"""Ranks on other hosts, through a real sshd in each host's network namespace."""

import json
import subprocess

import psutil
import pytest

from harness.ctl import FABRICCTL, ROOT, environment, fabricctl, is_gone, python
from harness.daemons import until
from harness.mpi import Library, carried
from harness.tools import need

pytestmark = [pytest.mark.netns, pytest.mark.slow]


class Login:
    """Nodes a and b, which ssh knows as alpha and beta, and a login host that runs no daemon."""

    def __init__(self, testbed, folder):
        rail = testbed.add_rail("a", "b", "login")
        self.daemons = testbed.start("a", "b")
        self.prefix = testbed.host("login").prefix
        self.servers = []
        key = folder / "id"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (folder / "known").write_text("* " + key.with_suffix(".pub").read_text())
        aliases = f"Host alpha\nHostName {rail.addresses['a']}\n"
        aliases += f"Host beta Beta-Box\nHostName {rail.addresses['b']}\n"
        aliases += f"Host closed\nHostName {rail.addresses['login']}\n"
        (folder / "ssh").write_text(f"IdentityFile {key}\nUserKnownHostsFile {folder}/known\n{aliases}")
        self.options = ("run", "--ssh", f"ssh -F {folder}/ssh")
        # Like many a login script, it talks.
        (folder / "rc").write_text('echo "Welcome"; exec sh -c "$SSH_ORIGINAL_COMMAND"\n')
        for name, daemon in zip("ab", self.daemons, strict=True):
            settings = f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
            settings += f"ForceCommand sh {folder}/rc\nSetEnv HOME={folder} FABRIC_SOCKET={daemon.socket}\n"
            (folder / f"sshd-{name}").write_text(settings)
            host = testbed.host(name)
            host.run("sh", "-c", "mount -t tmpfs tmpfs /run && mkdir -m 755 /run/sshd")
            self.servers.append(
                subprocess.Popen([*host.prefix, "/usr/sbin/sshd", "-Df", folder / f"sshd-{name}"])
            )
            until(lambda host=host: ":22 " in host.run("ss", "-ltn"))

    def run(self, *arguments, **options):
        return fabricctl(*self.options, *arguments, prefix=self.prefix, **options)

    def remote_processes(self):
        return [
            child for server in self.servers for child in psutil.Process(server.pid).children(recursive=True)
        ]


@pytest.fixture
def login(testbed, tmp_path):
    made = Login(testbed, tmp_path)
    yield made
    for server in made.servers:
        server.kill()
        server.wait()


def test_hostfile_places_ranks_that_then_find_each_other(login, tmp_path):
    (tmp_path / "hosts").write_bytes(b"# two hosts\r\nbeta slots=2\r\n\r\nalpha:1\r\n")
    done = login.run("--hostfile", tmp_path / "hosts", "python", ROOT / "examples/hello.py")
    assert done.returncode == 0, done.stderr
    assert [line.rpartition("/")[0] for line in sorted(done.stdout.splitlines())] == [
        "rank 0 heard rank 2 say: hello from a",
        "rank 1 heard rank 0 say: hello from b",
        "rank 2 heard rank 1 say: hello from b",
    ]


def test_an_alias_keeps_its_case_and_this_machines_address_needs_no_ssh(login, testbed):
    a, _ = login.daemons
    hosts = f"{testbed.rails[0].addresses['a']},Beta-Box"
    script = "echo $RANK $MASTER_ADDR ${SSH_CONNECTION:+ssh} $FABRIC_APPNUM"
    command = ("-H", hosts, "-n", 1, "sh", "-c", script, ":", "-n", 1, "sh", "-c", script)
    done = fabricctl(
        *login.options, *command, prefix=a.prefix, env={"FABRIC_SOCKET": a.socket, "SSH_CONNECTION": ""}
    )
    master = a.status()["rails"][0]["address"].partition(":")[0]
    assert sorted(done.stdout.splitlines()) == [f"0 {master} 0", f"1 {master} ssh 1"], done.stderr


def test_words_variables_folder_and_input_arrive_as_typed(login, tmp_path):
    words = ["two words", "$HOME", "`id`;'\"", "*", "", "line\nbreak", "\udcff"]
    (folder := tmp_path / "it's a folder").mkdir()
    source = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['V'], os.getcwd(), input()]))"
    done = login.run("-H", "beta", "-x", "V=$(id) 'x'", *python(source), *words, cwd=folder, input="typed\n")
    assert json.loads(done.stdout) == [words, "$(id) 'x'", str(folder), "typed"]


def test_failure_on_one_host_ends_the_ranks_on_the_other(login):
    script = '[ "$FABRIC_RANK" = 3 ] && exit 6; sleep 600'
    done = login.run("--hosts", "alpha,beta", "--ppn", 2, "sh", "-c", script)
    assert (done.returncode, done.stderr) == (6, "fabricctl: rank 3 on b exited with status 6\n")
    until(lambda: not login.remote_processes())


def test_killed_launcher_leaves_no_orphan_on_any_host(login):
    script = "trap '' HUP TERM; setsid sh -c 'echo up; exec sleep 600' & sleep 600"
    command = [*login.prefix, *FABRICCTL, *login.options, "--hosts", "alpha,beta", "sh", "-c", script]
    with subprocess.Popen(
        command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
        family = login.remote_processes() + psutil.Process(launcher.pid).children()
        launcher.kill()
    until(lambda: all(map(is_gone, family)))


def test_no_rank_starts_unless_every_host_is_ready(login):
    done = login.run("--hosts", "alpha,closed", "echo", "started")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Connection refused" in done.stderr
    assert "cannot start ranks on closed" in done.stderr
    login.daemons[1].stop()
    done = login.run("--hosts", "alpha,beta", "echo", "started")
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.startswith("fabricctl: beta: ")


def test_mpich_ranks_on_several_hosts_trade_addresses_through_the_launcher(login):
    need("micromamba")
    done = login.run("--hosts", "alpha:2,beta:2", Library("mpich").build("messages.c"), "sizes=1000000")
    assert done.returncode == 0 and "sizes passed on 4 ranks" in done.stdout, done.stderr
    assert min(map(carried, login.daemons)) > 2_000_000
