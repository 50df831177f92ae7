"""`fabricctl restart` takes a node from the release to today's code, under a running job."""

import json
import os
import signal

import pytest

from harness.ctl import fabricctl
from harness.daemons import until
from harness.jobs import environment
from harness.releases import FOLDER, NEW, OLD, release_of
from harness.streams import CheckedStream

RANKS = 3

pytestmark = pytest.mark.slow


def advance(rank):
    """Wait for rounds that begin after this call."""
    os.set_blocking(rank.stdout.fileno(), False)
    rank.stdout.buffer.read()
    os.set_blocking(rank.stdout.fileno(), True)
    assert [rank.stdout.buffer.readline() for _ in range(2)] == [b"round\n"] * 2


@pytest.mark.parametrize(("kind", "first"), [("tcp", "a"), ("udp", "b")])
def test_nodes_are_upgraded_one_by_one_and_their_old_clients_lose_nothing(
    cluster, folder, client, kind, first
):
    a, b = daemons = cluster.make("a", "b", kind=kind, rails=2, peer_timeout=60)
    for daemon in daemons:
        (folder / daemon.name).symlink_to(FOLDER)
        daemon.env = {"PYTHONPATH": str(folder / daemon.name)}
    cluster.join(daemons)

    sender, receiver = (
        client(OLD, a, "halfway", "sender", "b/receiver"),
        client(OLD, b, "halfway", "receiver", "a/sender"),
    )
    os.waitid(os.P_PID, sender.pid, os.WSTOPPED)
    print(file=receiver.stdin, flush=True)
    assert receiver.stdout.readline() == "matched\n"
    ranks = [
        client(OLD, home, "job", **environment(daemons, "job", rank, RANKS))
        for rank, home in enumerate([a, a, b])
    ]
    advance(ranks[0])

    for daemon in daemons if first == "a" else reversed(daemons):
        assert release_of(daemon.pid) == OLD
        (folder / daemon.name).unlink()  # which leaves today's code as the one installed
        done = fabricctl("restart", "--json", "--socket", daemon.socket)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["endpoints"] == (5 if daemon is a else 3)
        assert release_of(daemon.pid) == NEW
        advance(ranks[0])

    assert {release_of(each.pid).name for each in (sender, receiver, *ranks)} == {"old"}
    sender.send_signal(signal.SIGCONT)
    ranks[0].stdin.close()
    assert [each.wait() for each in (sender, receiver, *ranks)] == [0] * (2 + RANKS)
    assert "is lost" not in a.log() + b.log()


def test_encrypted_links_carry_a_stream_between_the_release_and_today_s_code(testbed, folder):
    rails = [testbed.add_rail("a", "b") for _ in range(2)]
    tables = [
        {"name": rail.name, "interface": rail.name, "kind": kind}
        for rail, kind in zip(rails, ("tcp", "udp"), strict=True)
    ]
    peers = {name: [address] for name, address in rails[0].addresses.items()}
    a, b = daemons = [testbed.daemon(name, tables, peers, peer_timeout=60) for name in "ab"]
    for daemon in daemons:
        (folder / daemon.name).symlink_to(FOLDER)
        daemon.env = {"PYTHONPATH": str(folder / daemon.name)}
        daemon.start()
    with CheckedStream(a, b, window=4) as stream:
        for daemon in daemons:
            stream.advance(10)
            assert release_of(daemon.pid) == OLD
            (folder / daemon.name).unlink()
            assert fabricctl("restart", "--socket", daemon.socket).returncode == 0
            until(lambda: a.peer("b")["state"] == "up")
            assert [link["encrypted"] for link in a.peer("b")["links"]] == [True] * 2
        stream.advance(10)
