"""The control socket is plain msgpack: this client needs only that package and docs/internals/formats.md."""

import contextlib
import mmap
import os
import socket
import struct

import msgpack
import pytest

from harness.daemons import PATIENCE, until
from harness.links import stopped

RING_VERSION = 1
ARENA_MAGIC = 0x4E464152


class Client:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(path)
        self.fds = []

    def send(self, *bodies):
        self.socket.sendall(b"".join(struct.pack("<I", len(b)) + b for b in map(msgpack.packb, bodies)))

    def receive(self):
        (length,) = struct.unpack("<I", self._read(4))
        return msgpack.unpackb(self._read(length), ext_hook=lambda *_: pytest.fail("an extension type"))

    def ask(self, op, **arguments):
        self.send({"op": op, **arguments})
        return self.receive()

    def _read(self, count):
        data = b""
        while len(data) < count:
            part, fds, _, _ = socket.recv_fds(self.socket, count - len(data), 8)
            assert part, "the daemon hung up"
            data += part
            self.fds += fds
        return data

    def close(self):
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())


@pytest.fixture
def connect(shared_nodes):
    clients = []

    def connect():
        clients.append(Client(shared_nodes[0].socket))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


def test_status_is_a_map_of_plain_values(connect, shared_nodes):
    status = connect().ask("status")["ok"]
    assert (status["schema"], status["node"], status["pid"]) == (1, "a", shared_nodes[0].pid)
    assert [rail["name"] for rail in status["rails"]] == ["r0", "r1"]
    assert [(peer["node"], len(peer["links"])) for peer in status["peers"]] == [("b", 2)]


def test_requests_sent_together_are_answered_in_order(connect):
    client = connect()
    client.send({"op": "locate", "host": "b"}, {"op": "locate", "host": "a"})
    assert [client.receive(), client.receive()] == [{"ok": {"node": "b"}}, {"ok": {"node": "a"}}]


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ({"op": "dance"}, "FabricError", "no command 'dance'"),
        ({}, "FabricError", "no command None"),
        ({"op": "ping", "node": 7}, "FabricError", "a malformed `ping` request"),
        (
            {"op": "open", "name": "a/b", "ring_version": RING_VERSION, "direct": False},
            "FabricError",
            "bad endpoint name",
        ),
        ({"op": "open", "name": "x", "ring_version": 99}, "DaemonUnavailable", "format is 99"),
        (
            {"op": "open", "name": "x", "ring_version": RING_VERSION},
            "DaemonUnavailable",
            "before direct rings",
        ),
        ({"op": "region", "size": 4096}, "FabricError", "needs an open endpoint"),
    ],
)
def test_an_error_is_named_and_leaves_the_connection_usable(connect, body, error, words):
    client = connect()
    client.send(body)
    reply = client.receive()
    assert (reply.keys(), reply["error"]) == ({"error", "message"}, error)
    assert words in reply["message"]
    assert client.ask("status")["ok"]["node"] == "a"
    assert client.fds == []


def test_a_message_that_is_no_map_ends_the_connection(connect):
    client = connect()
    client.send(["status"])
    assert "not a msgpack map" in client.receive()["message"]
    assert client.socket.recv(1) == b""


def test_open_brings_an_arena_a_socket_pair_and_an_eventfd(connect):
    client = connect()
    welcome = client.ask("open", name="plain", ring_version=RING_VERSION, direct=False)["ok"]
    assert (welcome["node"], welcome["name"], welcome["eager_limit"]) == ("a", "plain", 64 << 10)
    arena, first, doorbell, second = client.fds
    with mmap.mmap(arena, 0) as memory:
        assert len(memory) == 64 << 20
        assert struct.unpack_from("<II", memory) == (RING_VERSION, ARENA_MAGIC)
    assert os.readlink(f"/proc/self/fd/{doorbell}") == "anon_inode:[eventfd]"
    os.write(first, b"!")
    assert os.read(second, 1) == b"!"

    assert client.ask("region", size=8192) == {"ok": {"number": 1}}
    assert os.fstat(client.fds[4]).st_size == 8192


def test_an_endpoint_lasts_as_long_as_its_connection(connect):
    owner, other = connect(), connect()

    def holders():
        return [each["pid"] for each in other.ask("status")["ok"]["endpoints"] if each["name"] == "held"]

    assert "ok" in owner.ask("open", name="held", ring_version=RING_VERSION, direct=False)
    assert holders() == [os.getpid()]
    assert other.ask("open", name="held", ring_version=RING_VERSION, direct=False)["error"] == "NameInUse"
    owner.close()
    until(lambda: not holders())


@pytest.mark.parametrize("way", ["control socket", "doorbell"])
def test_a_lingering_socket_that_a_client_sends_does_not_hold_the_daemon(connect, shared_nodes, way):
    client, daemon = connect(), shared_nodes[0]
    assert "ok" in client.ask("open", name="careless", ring_version=RING_VERSION, direct=False)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        with stopped(daemon), socket.create_connection(deaf.getsockname()) as lingering:
            lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            with contextlib.suppress(BlockingIOError):
                while True:
                    lingering.send(bytes(1 << 20), socket.MSG_DONTWAIT)
            fd = client.fds[1] if way == "doorbell" else client.socket.fileno()
            with socket.socket(fileno=os.dup(fd)) as carrier:
                socket.send_fds(carrier, [b"\0"], [lingering.fileno()])
            lingering.close()  # first, so that the last close is the daemon's
            client.close()
        until(lambda: daemon.endpoint("careless") is None)
