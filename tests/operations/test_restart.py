import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import nodefabric.sync
from fabric_core.control import pack
from fabricctl.speed import dismiss
from harness.daemons import PATIENCE, Daemon, until
from harness.streams import CheckedStream
from nodefabric import FabricError, PeerLost
from nodefabric._daemon.control import Connection, request, unwrap

pytestmark = pytest.mark.slow


def restart(*daemons, force=True):
    """All at the same time. It is forced so that the speed of this machine decides nothing."""
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(request, "restart", socket=d.socket, timeout=120, force=force) for d in daemons]
    return [each.result() for each in asked]


def reply_on(connection):
    return unwrap(connection.receive())


@pytest.fixture
def node(cluster):
    return cluster.start("a")[0]


@pytest.fixture
def upgradable(cluster, folder):
    """A daemon, and a function that installs code for its successors to run before their own."""
    hook = folder / "hook" / "sitecustomize.py"
    hook.parent.mkdir()
    env = {"PYTHONPATH": str(hook.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    return cluster.start("a", "b", env=env, peer_timeout=3)[0], hook.write_text


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "who", ["both", *(pytest.param(one, marks=pytest.mark.long) for one in ("sender", "receiver"))]
)
def test_stream_survives_twenty_restarts(cluster, who):
    a, b = cluster.start("a", "b", rails=2, peer_timeout=60)
    restarted = {"sender": [a], "receiver": [b], "both": [a, b]}[who]
    with CheckedStream(a, b) as stream:
        for _ in range(20):
            stream.advance(50)
            restart(*restarted)
        stream.advance(50)
    assert [daemon.status()["restarts"] for daemon in restarted] == [20] * len(restarted)
    assert "is lost" not in a.log() + b.log()


def test_stream_over_udp_survives_restarts(cluster):
    a, b = cluster.start("a", "b", kind="udp", peer_timeout=60)
    with CheckedStream(a, b) as stream:
        for daemons in ([a], [b], [a, b]):
            stream.advance(50)
            assert not any(answer["late_peers"] for answer in restart(*daemons))
        stream.advance(50)


def test_clients_keep_their_requests_messages_and_memory(two_nodes):
    a, b = two_nodes
    with nodefabric.sync.open("x", socket=a.socket) as x, nodefabric.sync.open("y", socket=b.socket) as y:
        source, target = x.alloc(3 << 20), y.alloc(3 << 20)
        source[:] = os.urandom(len(source))
        posted = y.irecv_into(target, tag=1)
        unmatched = x.isend("b/y", source, tag=2)
        early = x.isend("b/later", b"for one that is not open yet")
        x.send("b/y", b"queued", tag=3)
        with nodefabric.sync.open("gone", socket=a.socket) as gone:
            gone.send("b/y", b"last words", tag=4)

        restart(a, b)

        x.send("b/y", source, tag=1)
        assert posted.wait().size == len(source) and target == source
        assert y.recv(tag=2).data == source
        unmatched.wait()
        assert [bytes(y.recv(tag=tag).data) for tag in (3, 4)] == [b"queued", b"last words"]
        with nodefabric.sync.open("later", socket=b.socket) as later:
            assert later.recv().data == b"for one that is not open yet"
        early.wait()
        assert len(x.alloc(100 << 20)) == 100 << 20


def test_client_that_was_inherited_is_still_seen_to_die(node):
    program = "import sys, nodefabric.sync as s; ep = s.open('doomed', socket=sys.argv[1]); sys.stdin.read()"
    with (
        subprocess.Popen([sys.executable, "-c", program, node.socket], stdin=subprocess.PIPE) as doomed,
        nodefabric.sync.open(socket=node.socket) as watcher,
    ):
        watcher.send("doomed", b"hello")
        restart(node)
        doomed.kill()
        with pytest.raises(PeerLost):
            watcher.recv(source="doomed", timeout=PATIENCE)


def test_half_sent_request_and_unread_replies_carry_over(node):
    question = pack({"op": "status"})
    with (
        contextlib.closing(Connection(node.socket, PATIENCE)) as halting,
        contextlib.closing(Connection(node.socket, PATIENCE)) as deaf,
    ):
        os.write(halting.fileno(), question[:6])
        os.write(deaf.fileno(), question * 2000)  # far more answers than its socket holds
        restart(node)
        os.write(halting.fileno(), question[6:])
        assert reply_on(halting)["restarts"] == 1
        answered_by = [reply_on(deaf)["restarts"] for _ in range(2000)]
    assert answered_by == sorted(answered_by) and set(answered_by) == {0, 1}


def test_restarts_asked_for_at_once_all_happen_and_leak_nothing(node):
    def descriptors():
        return len(os.listdir(f"/proc/{node.pid}/fd"))

    with nodefabric.sync.open(socket=node.socket) as endpoint:
        memory = endpoint.alloc(1 << 20)
        restart(node)
        before = descriptors()
        restart(node, node, node)
        assert node.status()["restarts"] == 4
        until(lambda: descriptors() <= before)
        del memory


def test_new_config_takes_effect_and_a_drain_is_kept(cluster, fabricctl):
    a, _ = cluster.start("a", "b", rails=2)
    assert fabricctl(a, "rail", "drain", "r1").returncode == 0
    address, port = cluster.address(0, 2)
    a.configure(a.config_text + f'[[rail]]\nname = "new"\naddress = "{address}"\nport = {port}\n')
    done = fabricctl(a, "restart")
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.startswith("Restarted a")
    status = a.status()
    assert {rail["name"]: rail["drained"] for rail in status["rails"]} == {
        "r0": False,
        "r1": True,
        "new": False,
    }
    assert (status["pid"], status["peers"][0]["state"]) == (a.pid, "up")


def test_unlisted_peer_is_found_again_when_both_restart(cluster):
    a, b = cluster.start("a", "b")
    for daemon in (a, b):
        daemon.configure(daemon.config_text.partition("[peers]")[0])
    with CheckedStream(a, b) as stream:
        stream.advance()
        restart(a, b)
        stream.advance()


def test_bad_config_is_refused_and_nothing_changes(cluster, fabricctl):
    a, b = cluster.start("a", "b")
    good = a.config.read_text()
    address, port = cluster.address(0, 5)
    mistakes = {
        'did you mean "spin_us"': "spin_uss = 3\n" + good,
        '`node` would change from "a" to "c"': good.replace('node = "a"', 'node = "c"'),
        "`socket` would change": good.replace("a.sock", "c.sock"),
        "does not exist": good.replace(str(cluster.key_file), f"{cluster.key_file}.gone"),
        "is already in use": good.replace(f"port = {cluster.port}", f"port = {port}"),
        "cannot serve metrics": f'metrics = "{address}:{port}"\n' + good,
    }
    with socket.create_server((address, port)), CheckedStream(a, b) as stream:
        for cause, text in mistakes.items():
            a.config.write_text(text)
            with pytest.raises(FabricError, match=f"(?i)has not restarted.*{cause}"):
                restart(a)
        a.config.unlink()
        refused = fabricctl(a, "restart")
        stream.advance()
    assert refused.returncode == 1 and "cannot read" in refused.stderr and refused.stderr.count("\n") == 1
    assert a.status()["restarts"] == 0
    assert [link["losses"] for link in a.peer("b")["links"]] == [0]


def test_code_that_cannot_take_over_is_refused(upgradable):
    daemon, install = upgradable
    limits = "import fabric_core.limits as limits\n"
    releases = {
        "does not load: ModuleNotFoundError": "import sys; sys.modules['fabricd.rails.tcp'] = None",
        "does not load: it ended with status -9": "import os; os.kill(os.getpid(), 9)",
        "reads formats 99 to 99": limits + "limits.OLDEST_STATE_VERSION = limits.STATE_VERSION = 99",
        "uses format 99": limits + "limits.RING_VERSION = 99",
        "does not speak version": limits + "limits.OLDEST_WIRE_VERSION = limits.WIRE_VERSION = 99",
        "its peers would give it up": "import time; time.sleep(3)",
    }
    with nodefabric.sync.open(socket=daemon.socket):
        for cause, code in releases.items():
            install(code)
            with pytest.raises(FabricError, match=cause):
                restart(daemon, force=False)
    assert daemon.status()["restarts"] == 0


def test_echo_of_a_benchmark_outlives_a_restart_and_is_then_reaped(node):
    with nodefabric.sync.open("caller", socket=node.socket) as caller:
        request("bench", socket=node.socket, node="a", name="caller", echo="echo")
        until(lambda: len(node.status()["endpoints"]) == 2)
        restart(node)
        dismiss(caller, "echo")
        caller.flush()
        until(lambda: not psutil.Process(node.pid).children())


def test_config_that_is_spoilt_after_the_check_does_no_harm(upgradable):
    daemon, install = upgradable
    spoil = f"open({str(daemon.config)!r}, 'w').write('nonsense')"
    install(f"import os\nif 'FABRICD_HANDOVER' in os.environ: {spoil}")
    restart(daemon)
    assert daemon.config.read_text() == "nonsense" and daemon.status()["restarts"] == 1


def test_daemon_carries_on_if_its_program_vanishes_after_the_check(cluster, folder):
    a, b = cluster.make("a", "b")
    script = folder / "fabricd"
    script.write_text(
        f"#!{sys.executable}\nimport os, sys\nfrom fabricd.entry import main\n"
        "if '--check-takeover' in sys.argv: os.unlink(__file__)\nmain()\n"
    )
    script.chmod(0o755)
    a.prefix = ["sh", "-c", f'exec {script} --config "{a.config}"']
    with CheckedStream(a.start(), b.start()) as stream:
        stream.advance()
        with pytest.raises(FabricError, match=r"has not restarted.*No such file"):
            restart(a)
        stream.advance()


def test_sigterm_in_the_pause_is_a_clean_stop(upgradable):
    daemon, install = upgradable
    install(f"import os\nif 'FABRICD_HANDOVER' in os.environ: os.kill(os.getpid(), {signal.SIGTERM.value})")
    with contextlib.suppress(FabricError):
        restart(daemon)
    assert daemon.process.wait(PATIENCE) == 0
    assert not Path(daemon.socket).exists()


def test_second_daemon_is_still_kept_out(node, folder):
    restart(node)
    (folder / "rival").mkdir()
    rival = Daemon(folder / "rival", "a")
    rival.config.write_text(node.config.read_text())
    assert rival.start(wait=False).process.wait(PATIENCE) == 1
    assert "already running" in rival.log()


def test_config_that_takes_one_port_twice_is_refused(cluster):
    (node,) = cluster.start("a")
    good = node.config_text
    address, port = cluster.address(0)
    rail = '[[rail]]\nname = "new"\n{}\nport = {}\n'.format
    mistakes = {
        "would both use": good.replace(address, "127.0.0.1") + rail('subnet = "127.0.0.0/8"', port),
        "already in use": f'metrics = "{address}:{port + 1}"\n{good}'
        + rail(f'address = "{address}"', port + 1),
    }
    for cause, text in mistakes.items():
        node.configure(text)
        with pytest.raises(FabricError, match=f"has not restarted.*{cause}"):
            restart(node)
