"""Drains, restarts, changes of key and upgrades work under direct links."""

import json
import os
import re
from pathlib import Path

import pytest

from fabric_core.crypto.keyring import fingerprint
from harness import releases
from harness.ctl import fabricctl
from harness.daemons import PATIENCE, until
from harness.links import Partner, advance_on_links, lent, link, ping_pong, sent_on_links, stopped
from harness.namespaces import links_of
from harness.streams import CheckedStream
from nodefabric._daemon.control import request

SIZES = 0, 8, 8, 1000, 8193, 70_000, 300_000

pytestmark = pytest.mark.slow


def restart(daemon):
    done = fabricctl("restart", "--socket", daemon.socket)
    assert done.returncode == 0, done.stderr


@pytest.mark.netns
@pytest.mark.parametrize("drainer", [0, 1])
def test_links_leave_a_drained_rail_and_return_when_it_is_resumed(testbed, drainer):
    # On loopback one link can carry the whole stream, and then the pair has no use for the other.
    a, b = daemons = testbed.start("a", "b", rails=2, mbit=400)

    def sent_on_r0():
        before = links_of(a, rail="r0")[0]["tx_bytes"]
        stream.advance(100)
        return links_of(a, rail="r0")[0]["tx_bytes"] - before

    with CheckedStream(a, b, SIZES, window=4) as stream:
        advance_on_links(stream, a, 2)
        request("drain", socket=daemons[drainer].socket, rail="r0", on=True)
        advance_on_links(stream, a, 1)
        assert sent_on_r0() < 20_000
        request("drain", socket=daemons[drainer].socket, rail="r0", on=False)
        advance_on_links(stream, a, 2)
        until(lambda: sent_on_r0() > 200_000)


def test_an_endpoint_whose_pairs_have_ended_gets_the_higher_cap_that_a_restart_brings(cluster, opener):
    a, b = daemons = cluster.start("a", "b", direct_links=1)
    hub, first = opener(a), opener(b)
    link(daemons, hub, first)
    assert a.endpoint(hub.address[2:])["linked_to"] == [first.address]
    first.close()
    until(lambda: not hub._core.poll() and "nodefabric-logs" not in Path(f"/proc/{a.pid}/maps").read_text())
    for daemon in daemons:
        daemon.configure(daemon.config_text.replace("direct_links = 1", "direct_links = 64"))
        restart(daemon)
    others = [opener(b) for _ in range(3)]
    until(lambda: [ping_pong(hub, other, 10) for other in others] and lent(a) == lent(b) == 3)


def test_each_node_is_restarted_with_a_new_key_under_a_stream_and_lends_links_again(cluster, folder):
    a, b = cluster.start("a", "b", encryption="required", peer_timeout=60)
    old, new = str(cluster.key_file), folder / "new"
    new.touch(0o600)
    new.write_text(os.urandom(32).hex())
    steps = (a, [old, new]), (b, [new, old]), (a, [new]), (b, [new])
    with CheckedStream(a, b, SIZES, window=4) as stream:
        for daemon, keys in steps:
            advance_on_links(stream, a, 1)
            line = f"key_file = {json.dumps(keys, default=str)}"
            daemon.configure(re.sub(r"^key_file = .*", line, daemon.config_text, flags=re.M))
            restart(daemon)
        advance_on_links(stream, a, 1)
    assert a.status()["keys"] == b.status()["keys"] == [fingerprint(new.read_bytes())]
    assert "is lost" not in a.log() + b.log()


def test_what_lies_in_the_log_of_a_stopped_sender_survives_a_restart_of_both_nodes(cluster, opener):
    a, b = cluster.start("a", "b", peer_timeout=60)
    code = """
    input()
    large = ep.isend(peer, b"\\7" * (1 << 20), 100)
    for tag in range(100):
        ep.send(peer, bytes([tag]) * 3000, tag)
    say("sent")
    large.wait()
    while True:
        ep.send(peer, ep.recv().data)
    """
    ep = opener(b)
    with Partner(a, code, ep, b) as partner:
        before = sent_on_links(a)
        partner.go_on()
        assert partner.says() == "sent"
        with stopped(partner):
            restart(a)
            restart(b)
            assert [ep.recv(tag=tag, timeout=PATIENCE).data[-1] for tag in range(100)] == list(range(100))
            assert sent_on_links(a) == before + 100
        assert bytes(ep.recv(timeout=PATIENCE).data) == b"\7" * (1 << 20)
        partner.link()


@pytest.mark.parametrize("old", ["a", "b"])
def test_no_link_is_lent_to_or_by_the_release_until_its_node_is_upgraded(cluster, folder, opener, old):
    if lack := releases.history_lacks():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {lack}")
    releases.build()
    daemons = cluster.make("a", "b", peer_timeout=60)
    before, today = daemons if old == "a" else daemons[::-1]
    (installed := folder / "installed").symlink_to(releases.FOLDER)
    before.env = {"PYTHONPATH": str(installed)}
    cluster.join(daemons)
    assert releases.release_of(before.pid) == releases.OLD
    attached, other = opener(before), opener(today)
    ping_pong(attached, other, 200)
    installed.unlink()
    restart(before)
    ping_pong(attached, other, 200)  # the release gave it nothing to borrow by
    assert [(lent(daemon), sent_on_links(daemon)) for daemon in daemons] == [(0, 0)] * 2
    link(daemons, opener(before), other)
    assert not re.search("is lost|took back|unknown kind", before.log() + today.log())
