"""A peer is given up for want of a route only once `peer_timeout` has passed without one."""

import errno

import pytest

import nodefabric.sync
from fabricd.network.dead_ends import DeadEnds
from fabricd.rails.base import UNROUTED
from harness.daemons import until
from harness.namespaces import start_all

NO_ROUTE, REFUSED = UNROUTED[errno.ENETUNREACH], "connection refused"


def first_verdict(dials):
    """The time at which the peer is given up, of dials that are a second apart as a rule."""
    dead_ends = DeadEnds(peer_timeout=10)
    return next((now for now, reasons in dials.items() if dead_ends.persist(reasons, 1, now)), None)


def test_a_peer_with_no_route_is_given_up_after_the_timeout_and_two_more_dials():
    assert first_verdict({now: [NO_ROUTE] for now in range(60)}) == 13


@pytest.mark.parametrize("reasons", [[], [NO_ROUTE, ""], [NO_ROUTE, REFUSED], [f"{NO_ROUTE}; {REFUSED}"]])
def test_any_dial_that_may_have_a_route_starts_the_time_again(reasons):
    assert first_verdict({now: [NO_ROUTE] for now in range(60)} | {12: reasons}) == 26


def test_two_short_outages_with_no_dial_between_them_do_not_add_up():
    assert first_verdict({now: [NO_ROUTE] for now in (*range(8), *range(100, 108))}) is None


@pytest.mark.slow
def test_a_program_that_opened_its_own_endpoint_waits_all_of_its_connect_timeout_for_a_route(testbed):
    testbed.add_rail("a", "b", addresses=["198.18.0.1/24", "198.19.0.2/24"])
    a, b = start_all(testbed.daemon("a", peers={"b": ["198.19.0.2"]}, peer_timeout=0.1), testbed.daemon("b"))
    with (
        nodefabric.sync.open(socket=a.socket) as sender,
        nodefabric.sync.open("sink", socket=b.socket) as sink,
    ):
        with pytest.raises(TimeoutError):
            sender.probe("b/sink", timeout=3.5)
        sender.isend("b/sink", b"late")
        until(lambda: "there is no route to that address" in a.peer("b")["reason"])
        for name in "ba":
            testbed.host(name).ip("route add default dev r0")
        assert sink.recv(timeout=30).data == b"late"
