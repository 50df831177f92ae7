"""Starting and stopping."""

import socket
import subprocess

import pytest

from harness.daemons import Daemon

# As for a Python that has OpenSSL built in, on a machine that has no other.
NO_LIBCRYPTO = b"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
void *dlopen(const char *name, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return name && strstr(name, "libcrypto") ? NULL : real(name, flags);
}
"""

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


def test_only_a_daemon_that_may_encrypt_needs_libcrypto(cluster, folder):
    shim = folder / "shim.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=NO_LIBCRYPTO, check=True)
    env = {"LD_PRELOAD": str(shim)}
    (sealed,) = cluster.make("a", encryption="preferred", env=env)
    assert "cannot encrypt links: OpenSSL's libcrypto" in failure_of(sealed)
    (plain,) = cluster.start("b", env=env)
    assert [rail["encryption"] for rail in plain.status()["rails"]] == ["off"]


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
