"""Whatever else comes to a rail's port, peers still get in and the log stays short."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

import nodefabric
import nodefabric.sync
from fabric_core.limits import MAX_PENDING_HANDSHAKES
from fabric_core.wire.handshake import MAGIC, PREFIX
from harness.daemons import KEY, until
from harness.streams import CheckedStream

pytestmark = pytest.mark.slow


def reply_to(address, data):
    with socket.create_connection(address, timeout=10) as sock, contextlib.suppress(ConnectionResetError):
        sock.sendall(data)
        return sock.recv(4096)
    return b""


def strays(daemon):
    return daemon.status()["rails"][0]["strays"]


def test_junk_is_counted_and_logged_at_a_bounded_rate(cluster):
    a, b = cluster.start("a", "b")
    before = strays(a)
    junk = [b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", PREFIX.pack(MAGIC, 1, 1, 3) + b"\xc1\xc1\xc1"]
    junk += [PREFIX.pack(MAGIC, 1, 1, (1 << 31) + n) for n in range(48)]
    with CheckedStream(a, b, count=50):
        for data in junk * 4:
            reply_to(cluster.address(0), data)
    assert strays(a) == before + 200
    assert a.log().count("does not speak the nodefabric protocol") == 1
    assert a.log().count("turned away") == 10


def test_a_health_check_that_only_connects_leaves_no_trace(cluster):
    (a,) = cluster.start("a")
    for _ in range(20):
        socket.create_connection(cluster.address(0)).close()
    reply_to(cluster.address(0), bytes(PREFIX.size))
    assert strays(a) == 1


def test_another_protocol_version_is_told_so(cluster):
    (a,) = cluster.start("a")
    assert b"no common protocol version" in reply_to(cluster.address(0), PREFIX.pack(MAGIC, 90, 99, 0))
    until(lambda: "one node speaks 90 to 99" in a.log())


@pytest.mark.parametrize("nofile", [4096, 64])
def test_silent_connections_lock_out_neither_peers_nor_clients(cluster, nofile):
    a, b = cluster.make("a", "b")
    a.prefix = ["prlimit", f"--nofile={nofile}"]
    a.configure(a.config_text.partition("[peers]")[0])  # so that "b" has to get in through the crowd
    a.start()
    with contextlib.ExitStack() as crowd:
        for _ in range(2 * MAX_PENDING_HANDSHAKES):
            crowd.enter_context(socket.create_connection(cluster.address(0)))
        until(lambda: strays(a) >= MAX_PENDING_HANDSHAKES)
        assert len(os.listdir(f"/proc/{a.pid}/fd")) < min(MAX_PENDING_HANDSHAKES + 40, nofile - 8)
        b.start()
        with CheckedStream(b, a, count=20):
            pass
    assert "cannot reach" not in b.log()


def test_the_wrong_key_is_named_at_both_ends_and_to_the_program(cluster):
    a, b = cluster.make("a", "b")
    a.start()
    cluster.key_file.write_text(KEY.upper())
    b.start()
    until(lambda: all("the cluster keys differ" in daemon.log() for daemon in (a, b)))
    with (
        nodefabric.sync.open(socket=b.socket, connect_timeout=0.3) as endpoint,
        pytest.raises(nodefabric.PeerLost, match="keys differ"),
    ):
        endpoint.recv(source="a/sink", timeout=10)
    assert b.peer("a")["state"] == "down"


def test_an_address_that_belongs_to_another_node_is_named(cluster):
    a, b = cluster.make("a", "b")
    a.configure(a.config_text.replace("\nb = ", "\nc = "))
    b.start()
    a.start()
    until(lambda: 'belongs to node "b"' in a.peer("c")["reason"])


def test_a_silent_peer_does_not_hang_status_and_joins_once_it_speaks(cluster):
    a, b = cluster.make("a", "b")
    b.start().process.send_signal(signal.SIGSTOP)
    a.start()
    until(lambda: "no answer" in a.peer("b")["reason"])
    b.process.send_signal(signal.SIGCONT)
    until(lambda: a.peer("b")["state"] == "up")


def test_a_taken_port_is_one_line_and_a_failure(cluster):
    (a,) = cluster.make("a", rails=2)
    with socket.create_server(cluster.address(0, rail=1)):
        command = [sys.executable, "-m", "fabricd", "--config", a.config]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    (line,) = done.stderr.splitlines()
    assert done.returncode and f":{cluster.port + 1} is already in use" in line
