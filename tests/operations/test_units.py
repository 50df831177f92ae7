"""What can be shown of the systemd units without booting systemd; tests/guest/systemd has the rest."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from fabric_core.control import pack
from harness.daemons import PATIENCE, until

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
