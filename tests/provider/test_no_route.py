"""Ranks whose nodes have no route to each other."""

import pytest

from harness.ctl import ROOT
from harness.daemons import until
from harness.namespaces import start_all

pytestmark = pytest.mark.slow

RING = ROOT / "examples/ring.c"


def nodes_apart(testbed, kind, **keys):
    """On one cable, but in different subnets."""
    testbed.add_rail("a", "b", addresses=["198.18.0.1/24", "198.19.0.2/24"])
    rails = [{"name": "r0", "interface": "r0", "kind": kind}]
    peers = {"a": ["198.18.0.1"], "b": ["198.19.0.2"]}
    return start_all(*(testbed.daemon(name, rails, peers, **keys) for name in "ab"))


@pytest.mark.parametrize("kind", ["tcp", pytest.param("udp", marks=pytest.mark.long)])
def test_the_job_fails_after_peer_timeout_and_asks_for_a_route(mpich, testbed, kind):
    with mpich.started(nodes_apart(testbed, kind, peer_timeout=0.1), 2, mpich.build(RING)) as job:
        assert job.wait(30) and "there is no route to that address. Add one" in job.output()
        assert "same name" not in job.output()


def test_a_route_that_comes_within_peer_timeout_loses_nothing(mpich, testbed):
    a, b = nodes_apart(testbed, "tcp", peer_timeout=60)
    with mpich.started([a, b], 2, mpich.build(RING)) as job:
        until(lambda: a.status()["endpoints"] and b.status()["endpoints"])
        until(lambda: "no route" in (a.peer("b")["reason"] or ""))
        for name in "ab":
            testbed.host(name).ip("route add default dev r0")
        assert job.wait() == 0 and "rank 0 of 2 heard from 1" in job.output()
