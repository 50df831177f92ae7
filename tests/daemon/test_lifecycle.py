"""Starting and stopping."""

import socket

import pytest

from harness.daemons import Daemon

pytestmark = pytest.mark.slow


def failure_of(daemon):
    """The one line with which it refuses to start."""
    daemon.start(wait=False)
    assert daemon.process.wait() != 0
    (line,) = daemon.log().splitlines()
    return line


def test_a_bad_config_is_one_line(folder):
    assert "eager_limit" in failure_of(Daemon(folder, "a", "eager_limt = 5\n"))


def test_a_taken_port_is_one_line(cluster):
    (daemon,) = cluster.make("a")
    with socket.create_server(cluster.address(0)):
        assert str(cluster.port) in failure_of(daemon)


def test_a_live_daemon_keeps_its_socket(cluster, folder):
    (first,) = cluster.start("a")
    second = Daemon(folder, "b")
    second.socket = first.socket
    second.configure("")
    assert "already running" in failure_of(second)
    assert first.status()["node"] == "a"


def test_a_stale_socket_is_replaced_and_a_clean_stop_leaves_no_file(cluster, folder):
    (daemon,) = cluster.start("a")
    daemon.kill()
    assert daemon.start().status()["compiled"]
    daemon.stop()
    assert not list(folder.glob("a.sock*"))


def test_a_file_that_is_no_socket_is_left_alone(cluster, folder):
    (daemon,) = cluster.make("a")
    (folder / "a.sock").write_text("precious")
    assert "is not a socket" in failure_of(daemon)
    assert (folder / "a.sock").read_text() == "precious"
