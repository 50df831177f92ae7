"""The shipped units under real systemd. The tests run in order, on one service, since a start is slow."""

import os
import pwd
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path

import pytest

import nodefabric.sync
from harness.daemons import KEY, PATIENCE, until
from nodefabric import DaemonUnavailable
from nodefabric._daemon.control import request

ROOT = Path(__file__).parents[3]
UNITS = Path("/run/systemd/system")
PREFIX = Path("/opt/nodefabric")
CONFIG = Path("/etc/fabricd/fabricd.toml")
SOCKET = "/run/fabricd/fabricd.sock"
RAILS = """
key_file = "/etc/fabricd/key"
[[rail]]
name = "ip"
address = "10.10.0.1"
[[rail]]
name = "rdma"
kind = "ud"
device = "rxe_a0"
"""

pytestmark = pytest.mark.timeout(600)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + journal()
    return done.stdout.strip()


def journal(*options):
    command = ["journalctl", "--unit=fabricd", "--output=cat", *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def show(name):
    return run("systemctl", "show", "--value", f"--property={name}", "fabricd")


def ask(op):
    return request(op, socket=SOCKET, timeout=PATIENCE)


def install_program():
    """This checkout and its Python may be under a home directory, which the service cannot see."""
    libraries = [ROOT / "fabric", ROOT / "daemon", ROOT / "client", ROOT, Path("/run/python")]
    libraries += [Path(entry) for entry in sys.path if entry.endswith("-packages") and Path(entry).is_dir()]
    packages = Path(site.getsitepackages([str(PREFIX)])[0])
    packages.mkdir(parents=True)
    for number, library in enumerate(libraries):
        (PREFIX / str(number)).mkdir()
        run("mount", "--bind", library, PREFIX / str(number))
    (packages / "paths.pth").write_text("".join(f"{PREFIX}/{number}\n" for number in range(len(libraries))))
    (PREFIX / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (PREFIX / "bin").mkdir()
    (PREFIX / "bin/python").symlink_to("/usr/bin/python3")
    for name, module in (("fabricd", "fabricd.entry"), ("fabricctl", "fabricctl.main")):
        (PREFIX / "bin" / name).write_text(f"#!{PREFIX}/bin/python\nfrom {module} import main\nmain()\n")
        (PREFIX / "bin" / name).chmod(0o755)


@pytest.fixture(scope="module", autouse=True)
def installed():
    install_program()
    run("systemd-sysusers", ROOT / "systemd/fabricd.sysusers")
    CONFIG.parent.mkdir()
    CONFIG.write_text(RAILS)
    key = CONFIG.with_name("key")
    key.touch(0o640)
    key.write_text(KEY)
    shutil.chown(key, group="fabricd")
    for device in Path("/dev/infiniband").glob("uverbs*"):
        device.chmod(0o666)  # as udev would, which the guest lacks
    for unit in ("fabricd.service", "fabricd.socket"):
        shutil.copy(ROOT / "systemd" / unit, UNITS)
    run("systemctl", "daemon-reload")
    yield
    assert "Traceback" not in journal(), journal()


def test_first_client_starts_the_service_which_reports_ready():
    run("systemctl", "start", "fabricd.socket")
    assert show("ActiveState") == "inactive"
    status = ask("status")
    until(lambda: show("ActiveState") == "active")
    assert status["pid"] == int(show("MainPID"))
    assert show("StatusText") == f'node "{status["node"]}" is ready at {SOCKET}'


def test_service_is_unprivileged_and_still_opens_its_rdma_device():
    facts = ask("examine")
    assert facts["uid"] == pwd.getpwnam("fabricd").pw_uid != 0
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{show('MainPID')}/status").read_text()
    assert {rail["name"]: rail.get("reason") for rail in facts["status"]["rails"]} == {
        "ip": None,
        "rdma": None,
    }
    assert (facts["memlock"], facts["rdma_devices"][0]) == (None, "rxe_a0")


def test_reload_keeps_the_process_and_its_clients():
    pid = show("MainPID")
    with nodefabric.sync.open("x", socket=SOCKET) as x, nodefabric.sync.open("y", socket=SOCKET) as y:
        x.send("y", b"before")
        run("systemctl", "reload", "fabricd")
        x.send("y", b"after")
        assert [bytes(y.recv().data) for _ in range(2)] == [b"before", b"after"]
    status = ask("status")
    assert (show("MainPID"), show("SubState"), status["restarts"]) == (pid, "running", 1)
    assert [rail["state"] for rail in status["rails"]] == ["up", "up"]


def test_reload_of_a_bad_config_fails_and_the_journal_says_why():
    CONFIG.write_text("spin_uss = 0\n" + RAILS)
    reload = subprocess.run(["systemctl", "reload", "fabricd"], capture_output=True)
    CONFIG.write_text(RAILS)
    assert reload.returncode != 0
    assert (show("SubState"), ask("status")["restarts"]) == ("running", 1)
    until(lambda: "refused to restart" in journal("--priority=warning"))
    warnings = journal("--priority=warning")
    assert "spin_uss" in warnings and "is ready" not in warnings


def test_restart_keeps_the_clients_in_a_new_process_each_time():
    with nodefabric.sync.open("x", socket=SOCKET) as x, nodefabric.sync.open("y", socket=SOCKET) as y:
        for units in (["fabricd"], ["fabricd.socket", "fabricd.service"]):
            pid = ask("status")["pid"]
            x.send("y", b"before")
            run("systemctl", "restart", *units)
            x.send("y", b"after")
            assert [bytes(y.recv(timeout=PATIENCE).data) for _ in range(2)] == [b"before", b"after"]
            assert pid != ask("status")["pid"] == int(show("MainPID"))
    assert show("NFileDescriptorStore") == "0"
    assert [rail["state"] for rail in ask("status")["rails"]] == ["up", "up"]


def test_watchdog_replaces_a_stopped_daemon():
    fed = show("WatchdogTimestampMonotonic")
    until(lambda: show("WatchdogTimestampMonotonic") != fed)
    assert show("NRestarts") == "0"
    stopped = int(show("MainPID"))
    with nodefabric.sync.open(socket=SOCKET) as endpoint:
        os.kill(stopped, signal.SIGSTOP)
        with pytest.raises(DaemonUnavailable):
            endpoint.recv(timeout=PATIENCE)
    assert ask("status")["pid"] != stopped
    assert show("NRestarts") == "1"
    until(lambda: "Watchdog timeout" in journal())


def test_stop_ends_the_clients_and_leaves_the_socket_to_systemd():
    with nodefabric.sync.open(socket=SOCKET) as endpoint:
        run("systemctl", "stop", "fabricd.service")
        with pytest.raises(DaemonUnavailable):
            endpoint.recv(timeout=PATIENCE)
    assert (show("Result"), show("ExecMainStatus")) == ("success", "0")
    assert Path(SOCKET).is_socket()
