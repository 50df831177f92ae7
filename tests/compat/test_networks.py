"""Daemons of the release join today's beyond loopback, where handshakes are padded and addresses spread."""

import pytest

from harness.daemons import until
from harness.namespaces import problems_of, start_all
from harness.releases import NEW, OLD, release_of
from harness.streams import exchange

pytestmark = pytest.mark.slow


def start(testbed, releases, peers):
    daemons = [testbed.daemon(name, peers=peers) for name in releases]
    for daemon in daemons:
        testbed.name_hosts(daemon.name, "")
        daemon.env = releases[daemon.name].env
    assert [release_of(daemon.pid) for daemon in start_all(*daemons)] == list(releases.values())
    return daemons


def test_an_old_node_joins_a_new_seed_and_new_nodes_learn_where_it_is(testbed):
    testbed.add_rail("head", "old", "new")
    head, old, new = start(testbed, {"head": NEW, "old": OLD, "new": NEW}, {"head": ["198.18.0.1"]})
    until(lambda: new.status()["known_nodes"] == 2)
    exchange(new, old, 4)
    assert problems_of(head) == problems_of(old) == problems_of(new) == ""
    assert old.peer("head")["strays"] == old.peer("new")["strays"] == 0


@pytest.mark.long
def test_an_old_node_and_a_new_one_get_through_a_path_that_loses_large_packets(testbed):
    rail = testbed.add_rail("a", "b")
    rail.single_packets()
    rail.filter("meta length gt 1400 drop")
    peers = {name: [address] for name, address in rail.addresses.items()}
    a, b = start(testbed, {"a": OLD, "b": NEW}, peers)
    until(lambda: a.peer("b")["state"] == "up")
    exchange(a, b, 4, [1 << 20])
