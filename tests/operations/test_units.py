"""What can be shown of the systemd units without booting systemd; tests/guest/systemd has the rest."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import nodefabric.sync
from fabric_core.control import pack
from harness.daemons import PATIENCE, until
from harness.streams import CheckedStream

UNITS = Path(__file__).parents[2] / "systemd"

pytestmark = pytest.mark.slow


def analyze(tool, *arguments, **env):
    command = [tool("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize("unit", ["fabricd.service", "fabricd.socket", "user/fabricd.service"])
def test_unit_verifies_cleanly(tool, folder, unit):
    scope = "--user" if unit.startswith("user") else "--system"
    done = analyze(tool, scope, "verify", "--recursive-errors=no", UNITS / unit, XDG_RUNTIME_DIR=str(folder))
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_service_exposure_is_at_most_three(tool):
    done = analyze(tool, "security", "--offline=true", "--threshold=30", UNITS / "fabricd.service")
    assert done.returncode == 0, done.stdout


def test_manager_hears_of_each_state_and_the_watchdog_is_fed(cluster, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(PATIENCE)

        def hear(word):
            while not manager.recv(4096).startswith(word):
                pass

        env = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "2000000"}
        daemon = cluster.make("a", env=env)[0].start(wait=False)
        hear(b"READY=1")
        assert daemon.status()["restarts"] == 0
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(daemon.socket)
            caller.sendall(pack({"op": "restart"}))
            for word in (b"RELOADING=1", b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"):
                hear(word)
        daemon.process.send_signal(signal.SIGTERM)
        hear(b"STOPPING=1")


# Takes the stored descriptor from its parent, and passes it on as systemd would.
PASS_STORED = """
import os, socket, sys
with socket.socket(socket.AF_UNIX) as manager:
    manager.connect(sys.argv[1])
    (stored,) = socket.recv_fds(manager, 1, 1)[1]
os.dup2(stored, 3), os.close(stored)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1", LISTEN_FDNAMES="handover")
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize("config", ["spin_us = 7\n", "spin_uss = 7\n"], ids=["good", "bad"])
def test_endpoints_and_a_stream_outlive_a_restart_through_the_store(cluster, folder, config):
    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind(str(folder / "notify"))
        manager.settimeout(PATIENCE)
        a, b = cluster.make("a", "b", peer_timeout=60, arena_size="8MiB")
        a.env = {"NOTIFY_SOCKET": manager.getsockname()}
        cluster.join([a, b])
        # They have more descriptors than one message takes.
        idle = [stack.enter_context(nodefabric.sync.open(socket=a.socket)) for _ in range(60)]
        stream = stack.enter_context(CheckedStream(a, b, window=4))
        stream.advance(10)

        a.configure(config + a.config_text)
        a.process.send_signal(signal.SIGUSR2)
        while not (stored := socket.recv_fds(manager, 4096, 1)[1]):
            pass
        assert a.process.wait(PATIENCE) == 0
        passer = stack.enter_context(socket.create_server(str(folder / "pass"), family=socket.AF_UNIX))
        a.prefix = [sys.executable, "-c", PASS_STORED, passer.getsockname()]
        a.start(wait=False)
        with passer.accept()[0] as successor:
            socket.send_fds(successor, [b"."], stored)
        os.close(*stored)

        stream.advance(20)
        idle[0].send(idle[-1].address, b"still open")
        assert bytes(idle[-1].recv(timeout=PATIENCE).data) == b"still open"
    assert a.status()["restarts"] == 1 and "is lost" not in b.log()
    assert ("kept the former config" in a.log()) == ("uss" in config)


def test_socket_unit_that_disagrees_with_the_config_is_one_line(tool, cluster, folder):
    (daemon,) = cluster.make("a")
    other = folder / "other.sock"
    daemon.prefix = [tool("systemd-socket-activate"), f"--listen={other}"]
    daemon.start(wait=False)
    with socket.socket(socket.AF_UNIX) as caller:
        until(lambda: caller.connect_ex(str(other)) == 0)
        assert daemon.process.wait(PATIENCE) == 1
    assert daemon.log().endswith(f"but the socket unit has {other}. Make them alike\n")


def test_service_can_see_its_clients():
    keys = {line.partition("=")[0] for line in (UNITS / "fabricd.service").read_text().splitlines()}
    assert not keys & {"PrivateUsers", "PrivatePIDs", "ProtectProc"}
