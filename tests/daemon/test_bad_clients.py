"""A client that breaks the rules is closed, with the cause, and nobody else notices."""

import contextlib
import mmap
import os
import resource
import socket
import struct

import pytest

import nodefabric
from fabric_core.control import Unpacker, pack
from fabric_core.limits import MAX_ENDPOINTS_PER_USER, RING_VERSION
from fabric_core.ring import layout, records
from harness.daemons import until
from nodefabric import sync
from nodefabric._daemon.control import Connection, request


def assert_healthy(daemon):
    with sync.open(socket=daemon.socket) as ep:
        ep.send(ep.address, b"fine")
        assert ep.recv().data == b"fine"


def record(kind, *, length=0, flags=0, handle=0, tag=0, message=0, size=0, shared_offset=0):
    return struct.pack(
        "<8q", kind | flags << 8 | length << 32, handle, 0, tag, message, size, 0, shared_offset
    )


class RawClient:
    def __init__(self, daemon):
        self.connection = Connection(daemon.socket, 30)
        self.name = self.connection.ask(
            {"op": "open", "name": None, "ring_version": RING_VERSION, "direct": False}
        )["name"]
        self.memfd, self.own_doorbell, self.doorbell, self.thread_doorbell = self.connection.fds
        self.arena = mmap.mmap(self.memfd, 0)

    def write(self, data, tail=None):
        self.arena[layout.SUBMISSION_RING : layout.SUBMISSION_RING + len(data)] = data
        struct.pack_into("<q", self.arena, layout.SUBMISSION_WORDS, len(data) if tail is None else tail)
        os.eventfd_write(self.doorbell, 1)

    def last_words(self):
        return self.connection.receive()["fatal"]


@pytest.fixture
def raw(shared_nodes):
    client = RawClient(shared_nodes[0])
    yield client
    client.connection.close()


@pytest.mark.parametrize(
    ("data", "tail", "cause"),
    [
        (record(200), None, "corrupt ring record of kind 200"),
        (record(records.SEND, length=1 << 20), None, "1048576 bytes of payload"),
        (record(records.SEND, length=500), None, "500 bytes of payload, of 64 written"),
        (record(records.ROOM), 1 << 40, "corrupt ring record"),
        (record(records.ROOM), -64, "corrupt ring record"),
        (record(records.OFFER, message=2, tag=-5), None, "negative field"),
        (
            record(records.OFFER, message=2, size=9, flags=records.SHARED, shared_offset=7 << 40),
            None,
            "lies outside",
        ),
        (record(records.OFFER, message=2, size=1 << 50), None, "corrupt offer"),
        (record(records.FILLED), None, "never made"),
        (record(records.DRAINED), None, "never delivered"),
        (record(records.BIND, length=8) + b"a/b/c/d!", None, "bad node name"),
    ],
)
def test_a_corrupt_ring_closes_only_its_endpoint(shared_nodes, raw, data, tail, cause):
    raw.write(data, tail)
    assert cause in raw.last_words()
    assert_healthy(shared_nodes[0])


def test_a_record_half_written_at_death_is_never_read(shared_nodes, raw):
    raw.write(record(200), tail=0)
    raw.connection.close()
    assert_healthy(shared_nodes[0])


def test_a_client_that_jams_its_doorbells_does_not_stop_the_daemon(shared_nodes, raw):
    for fd in (raw.own_doorbell, raw.thread_doorbell):
        with contextlib.suppress(BlockingIOError):
            while os.write(fd, b"x"):
                pass
        os.set_blocking(fd, True)
    asleep = layout.COMPLETION_WORDS + layout.ASLEEP
    raw.arena[asleep] = 1
    with sync.open(socket=shared_nodes[0].socket) as ep:
        ep.send(raw.name, b"wake up")
        until(lambda: not raw.arena[asleep])
        ep.flush(timeout=30)


def test_a_client_cannot_shrink_its_arena(raw):
    with pytest.raises(PermissionError):
        os.ftruncate(raw.memfd, 0)


@pytest.mark.parametrize(
    ("junk", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (b"\x03\0\0\0\xc1\xc1\xc1", "not a msgpack map"),
        (pack({"op": "dance"}), "no command 'dance'"),
        (pack({"op": ["open"]}), "no command"),
        (pack({"op": "open"}), "malformed `open` request"),
        (pack({"op": "open", "ring_version": 99}), "Install the same release"),
        (
            pack({"op": "open", "ring_version": RING_VERSION, "direct": False, "name": "a b"}),
            "bad endpoint name",
        ),
        (pack({"op": "region", "size": 1}), "needs an open endpoint"),
    ],
)
def test_junk_on_the_socket_is_answered_with_its_cause(shared_nodes, junk, cause):
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(shared_nodes[0].socket)
        caller.sendall(junk)
        replies = Unpacker(1 << 16)
        replies.feed(caller.recv(1 << 16))
    assert cause in replies.next()["message"]
    assert_healthy(shared_nodes[0])


@pytest.mark.slow
def test_endpoints_past_the_limit_are_refused_and_leave_nothing_behind(cluster):
    (daemon,) = cluster.start("a", arena_size="1MiB")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    before = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    clients = []
    for _ in range(MAX_ENDPOINTS_PER_USER):
        clients.append(RawClient(daemon).connection)
        while clients[-1].fds:
            os.close(clients[-1].fds.pop())
    with pytest.raises(nodefabric.LimitExceeded, match="limit of 1024 endpoints"):
        request("open", socket=daemon.socket, name=None, ring_version=RING_VERSION, direct=False)
    for client in clients:
        client.close()
    until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) <= before)
    assert_healthy(daemon)


def test_a_refusal_is_heard_though_the_daemon_hung_up_before_the_question(folder):
    with socket.create_server(path := str(folder / "curt.sock"), family=socket.AF_UNIX) as server:
        connection = Connection(path, 30)
        with server.accept()[0] as caller:
            caller.sendall(pack({"error": "LimitExceeded", "message": "too many connections"}))
    with pytest.raises(nodefabric.LimitExceeded, match="too many connections"):
        connection.ask({"op": "status"})
    connection.close()
