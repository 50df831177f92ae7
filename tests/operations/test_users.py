"""Two users on one fabric, each a real process of its own uid."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.programs import as_user

pytestmark = [pytest.mark.slow, pytest.mark.netns]

# Runs each piece of code that it is given, and answers with its `result` or its error.
SHELL = """
import json, socket, sys
from fabric_core.limits import RING_VERSION
from nodefabric import *
from nodefabric._daemon.control import Connection, request
from nodefabric.sync import open
A, B = sys.argv[1:]
for line in sys.stdin:
    result = None
    try:
        exec(json.loads(line))
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    print(json.dumps(result), flush=True)
"""
ALICE, BOB = 61001, 61002


class User:
    def __init__(self, uid, a, b):
        command = [*as_user(uid), sys.executable, "-c", SHELL, a.socket, b.socket]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture
def nodes(cluster):
    daemons = cluster.make("a", "b", memory_per_user="256MiB")
    for daemon in daemons:
        daemon.prefix = ["prlimit", "--nofile=1500"]
        daemon.start(wait=False)
    return [daemon.wait_ready() for daemon in daemons]


@pytest.fixture
def users(nodes):
    made = [User(uid, *nodes) for uid in (ALICE, BOB)]
    yield made
    for user in made:
        user.process.kill()
        user.process.communicate()


def test_user_can_neither_reach_nor_list_the_endpoints_of_another(nodes, users, fabricctl):
    alice, bob = users
    alice("sink = open('sink', socket=A)")
    assert fabricctl(nodes[0], "restart", "--force").returncode == 0  # which must not mix them up
    for node in "AB":
        attempt = f"with open(socket={node}, connect_timeout=0.2) as ep: ep.send('a/sink', b'x'); ep.flush()"
        assert bob(attempt).startswith("PeerLost")
    assert bob("result = request('status', socket=A)['endpoints']") == []
    assert "sink" not in json.dumps(bob("result = request('examine', socket=A)"))

    assert bob("sink = open('sink', socket=A)") is None
    for user, name in ((bob, "bob"), (alice, "alice")):
        assert user(f"with open(socket=B) as ep: ep.send('a/sink', b'{name}')") is None
    for user, name, uid in ((alice, "alice", ALICE), (bob, "bob", BOB)):
        assert user("result = [str(sink.recv().data, 'ascii'), sink.probe(wait=False)]") == [name, None]
        assert user("result = [e['uid'] for e in request('status', socket=A)['endpoints']]") == [uid]
    assert {endpoint["uid"] for endpoint in nodes[0].status()["endpoints"]} == {ALICE, BOB}


def test_user_sees_the_traffic_of_no_job_but_their_own(nodes, users, fabricctl):
    for user, size in zip(users, (10, 20), strict=True):
        user("import os; os.environ['FABRIC_JOB'] = 'ocean'")
        user(
            f"with open(socket=A) as ep, open(socket=B) as to: ep.send(to.address, bytes({size})); to.recv()"
        )
    for uid, visible in ((BOB, [(BOB, 20)]), (0, [(BOB, 20), (ALICE, 10)])):
        listed = fabricctl(nodes[1], "jobs", "--finished", "--json", prefix=as_user(uid)).stdout
        assert [(job["uid"], job["tx_bytes"]) for job in json.loads(listed)["jobs"]] == visible


def test_only_root_and_the_daemons_own_user_may_change_it(cluster, folder, fabricctl):
    for path in (folder, cluster.key_file):
        os.chown(path, ALICE, ALICE)
    (daemon,) = cluster.make("a")
    daemon.prefix = as_user(ALICE)
    daemon.start()
    for change in (["restart"], ["rail", "drain", "r0"], ["rail", "resume", "r0"]):
        refused = fabricctl(daemon, *change, prefix=as_user(BOB))
        assert refused.returncode == 1 and "only root or the daemon's own user" in refused.stderr
    assert (daemon.status()["restarts"], daemon.status()["rails"][0]["drained"]) == (0, False)
    assert fabricctl(daemon, "restart", prefix=as_user(ALICE)).returncode == 0
    assert fabricctl(daemon, "rail", "drain", "r0").returncode == 0
    assert (daemon.status()["restarts"], daemon.status()["rails"][0]["drained"]) == (1, True)


GREED = {
    "memory_per_user": "held = []\nwhile True: held.append(ep.alloc(32 << 20))",
    "descriptors": "raw = Connection(A, 30)\n"
    "raw.ask({'op': 'open', 'name': None, 'ring_version': RING_VERSION, 'direct': False})\n"
    "while True: raw.ask({'op': 'region', 'size': 1})",
    "descriptors, and the rest": "idle = []\n"
    "while True: idle.append(Connection(A, 30)); idle[-1].ask({'op': 'status'})",
}


def test_user_who_takes_all_they_can_leaves_enough_for_another(users):
    alice, bob = users
    bob("import resource as r; r.setrlimit(r.RLIMIT_NOFILE, 2 * r.getrlimit(r.RLIMIT_NOFILE)[1:])")
    bob("ep, deaf = open(socket=A), open('deaf', socket=B); data = bytes(60_000)")
    assert bob("flood = [ep.isend('b/deaf', data) for _ in range(5000)]") is None
    for limit, code in GREED.items():
        refusal = bob(code)
        assert refusal.startswith("LimitExceeded") and limit in refusal

    exchange = """
x, y = open(socket=A), open(socket=B)
big = x.alloc(64 << 20)
for _ in range(10):
    x.send(y.address, bytes(60_000), timeout=30)
sent = x.isend(y.address, big)
result = [y.recv(timeout=30).size for _ in range(11)]
"""
    assert alice(exchange) == [60_000] * 10 + [64 << 20]


def test_many_busy_connections_give_a_user_no_more_turns(nodes, users):
    alice, bob = users
    daemon = nodes[0]
    for user, count in ((bob, 60), (alice, 1)):
        user(f"lines = [Connection(A, 30) for _ in range({count})]")
        user("for line in lines: line.ask({'op': 'status'})")
    request = "dict(op='open', name=None, ring_version=RING_VERSION, direct=False)"
    opening = "for line in lines[{}]: line.send(" + request + ")"
    daemon.process.send_signal(signal.SIGSTOP)
    for user, which in ((bob, ":30"), (alice, ":"), (bob, "30:")):
        user(opening.format(which))
    daemon.process.send_signal(signal.SIGCONT)
    for user in users:
        assert user("for line in lines: line.receive()") is None
    assert [endpoint["uid"] for endpoint in daemon.status()["endpoints"]].index(ALICE) < 5


ACQUAINT = """
x, y = open(socket=A), open(socket=A)
for _ in range(40):
    x.send(y.address, b"")
    y.recv()
"""


def mapped(user):
    """The inode and the path of all that a user's process shares."""
    lines = Path(f"/proc/{user.process.pid}/maps").read_text().splitlines()
    return {tuple(line.split()[4:6]) for line in lines if line.split()[1] == "rw-s"}


def test_users_with_direct_rings_share_no_memory_and_use_no_file(nodes, users):
    assert [user(ACQUAINT) for user in users] == [None, None]
    assert nodes[0].status()["direct"]["rings"] == 2
    hers, his = map(mapped, users)
    assert not hers & his
    for memory in (hers, his):
        assert {path for _, path in memory} == {"/memfd:nodefabric-arena", "/memfd:nodefabric-pool"}


def test_large_messages_arrive_from_a_process_that_may_not_be_traced(nodes, users):
    receiver, sender = users[0], User(ALICE, *nodes)
    users.append(sender)
    assert sender("import ctypes; result = ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)") == 0  # PR_SET_DUMPABLE
    receiver("ep = open('sink', socket=A)")
    sender("ep = open(socket=A); large = bytes(range(256)) * 4000")
    for _ in range(40):
        assert [sender("ep.send('sink', b'')"), receiver("ep.recv()")] == [None, None]
    sender("sending = ep.isend('sink', large)")
    assert receiver("result = ep.recv().data == bytes(range(256)) * 4000") is True
    assert sender("sending.wait()") is None and nodes[0].status()["direct"]["messages"]
