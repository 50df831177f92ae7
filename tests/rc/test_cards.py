"""Daemons that find their rails on model cards, which have real cards' quirks and can fail in any verb."""

import errno
import random
from types import SimpleNamespace

import pytest

import nodefabric.sync
from fabric_core.limits import KIB, MIB
from fabricctl.status_view import problems
from harness.daemons import Cluster, Daemon, toml, until
from harness.model_card import Card
from harness.namespaces import Host
from harness.rdma import counting, links, rails, share
from harness.streams import CheckedStream

pytestmark = [pytest.mark.slow, pytest.mark.netns]

UD, RC = "model0.1-ud", "model0.1-rc"
SIZES = (0, 8, 30, 60, 100, 200, 4096, 9000, 64 * KIB + 1, 300 * KIB)


class Rack:
    """Nodes with no rail in their config, in a namespace that has only loopback."""

    def __init__(self, folder):
        self.host, self.cluster = Host("rack"), Cluster(folder)

    def add(self, name, prefix=(), encryption="off", **traits):
        """Only a plain link registers and READs. With `encryption=None` it has the default."""
        number = len(self.cluster.daemons)
        card = Card(self.cluster.folder, number + 1, **traits)
        settings = {"key_file": str(self.cluster.key_file), "port": 7470 + number, "peer_timeout": 120}
        settings |= {"encryption": encryption} if encryption else {}
        text = toml(settings | {"arena_size": "8MiB", "spin_us": 0}) + '[peers]\na = "127.0.0.1:7470"\n'
        daemon = Daemon(self.cluster.folder, name, text, [*self.host.prefix, *prefix, *card.prefix])
        daemon.card = card
        self.cluster.daemons.append(daemon)
        return daemon

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.cluster.stop()
        finally:
            self.host.close()


@pytest.fixture
def pair(folder):
    """`a` is like a ConnectX. `b` has no shared receive queue, and grants less inline than is asked."""
    with Rack(folder) as rack:
        a, b = rack.cluster.join([rack.add("a"), rack.add("b", shares_receives=False, inline=48)])
        yield SimpleNamespace(a=a, b=b)


def carry_on_rc(stream, source, target):
    def moved():
        with counting(source, target) as carried:
            stream.advance(20)
        return share(carried, RC) > 0.9

    until(lambda: links(source, target).get(RC, {}).get("state") == "up")
    until(moved)


def test_found_rails_are_encrypted_by_default_and_still_join_a_node_that_has_them_plain(folder):
    with Rack(folder) as rack:
        a, *others = rack.add("a", encryption=None), rack.add("b", encryption=None), rack.add("c")
        for daemon in (a, *others):
            daemon.start()
        for other, encrypted in zip(others, (True, False), strict=True):
            with CheckedStream(a, other, SIZES) as stream:
                carry_on_rc(stream, a, other)
                assert [links(a, other)[rail]["encrypted"] for rail in (UD, RC)] == [encrypted] * 2


def test_rc_carries_both_ways_with_and_without_a_shared_receive_queue(pair):
    for source, target in (pair.a, pair.b), (pair.b, pair.a):
        with CheckedStream(source, target, SIZES) as stream:
            carry_on_rc(stream, source, target)
            stream.advance(100)
    assert [rails(each)[RC]["shared_receives"] for each in (pair.a, pair.b)] == [True, False]
    assert [rails(each)[UD]["inline"] for each in (pair.a, pair.b)] == [220, 48]
    assert "takes no" not in pair.a.log() + pair.b.log()


def test_alloc_memory_is_registered_whole_at_both_ends(pair):
    with CheckedStream(pair.a, pair.b, SIZES) as stream:
        carry_on_rc(stream, pair.a, pair.b)
    content = random.Random(0).randbytes(6 * MIB)
    with (
        nodefabric.sync.open(socket=pair.a.socket) as sender,
        nodefabric.sync.open(socket=pair.b.socket) as receiver,
    ):
        source, target = sender.alloc(len(content)), receiver.alloc(len(content))
        source[:] = content

        def whole():
            received = receiver.irecv_into(target)
            sender.send(receiver.address, source)
            received.wait()
            assert target == content
            return all(rails(each)[RC]["registered_bytes"] >= 16 * MIB for each in (pair.a, pair.b))

        until(whole)
    until(lambda: all(rails(each)[RC]["registered_bytes"] < 16 * MIB for each in (pair.a, pair.b)))


@pytest.mark.parametrize(
    ("victim", "verb"),
    [("a", "poll_cq"), ("a", "post_recv"), ("b", "post_recv"), ("b", "post_send"), ("b", "req_notify_cq")],
)
def test_any_failure_of_a_verb_costs_only_its_links(pair, victim, verb):
    victim = getattr(pair, victim)
    other = pair.a if victim is pair.b else pair.b
    with CheckedStream(other, victim, SIZES) as stream:
        carry_on_rc(stream, other, victim)
        victim.card.fail(verb), victim.card.fail("close"), victim.card.fail("modify_qp")
        until(lambda: f"a fault in {verb}" in victim.log())
        stream.advance(20)
        until(lambda: problems(victim.status()))
        victim.card.mend(verb), victim.card.mend("close"), victim.card.mend("modify_qp")
        carry_on_rc(stream, other, victim)


def test_a_port_that_goes_down_or_will_not_open_stays_in_status_with_its_fix(pair):
    b = pair.b

    def down_with(*words):
        until(lambda: all(word in rails(b)[name].get("reason", "") for word in words for name in (UD, RC)))
        assert f"rail {RC} is down" in problems(b.status())

    b.card.change(state="1: DOWN")
    b.card.report("IBV_EVENT_PORT_ERR")
    down_with("is down", "cable")
    b.card.fail("open", errno.EACCES)
    b.card.change(state="4: ACTIVE", link_layer="Ethernet", gids=[])
    down_with("Permission denied", "/dev/infiniband")
    b.card.mend("open")
    down_with("empty GID table", "IP address")
    b.card.change(link_layer="InfiniBand", gids=["fe80::1"])
    until(lambda: rails(b)[UD]["state"] == rails(b)[RC]["state"] == "up")


def test_a_daemon_starts_whatever_is_wrong_with_rdma_and_says_what(folder):
    short = ("setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={8 * MIB}")
    with Rack(folder) as rack:
        sick = {
            rack.add("a", import_error="raise ValueError('size changed')"): ("size changed", "build-pyverbs"),
            rack.add("b", state="2: INIT"): ("is init", "subnet manager"),
            (poor := rack.add("c", short)): ("create_cq", "may lock only 8192 KiB", "LimitMEMLOCK"),
        }
        poor.card.fail("create_cq", errno.ENOMEM)
        uncabled = rack.add("d", state="1: DOWN")
        for daemon in [each.start(wait=False) for each in rack.cluster.daemons]:
            daemon.wait_ready()
        for daemon, words in sick.items():
            assert all(word in rails(daemon)[name]["reason"] for word in words for name in (UD, RC))
            assert f"rail {UD} is down" in problems(daemon.status())
        until(lambda: not problems(uncabled.status()))

        poor.card.mend("create_cq")
        until(lambda: rails(poor)[RC]["state"] == "up")
        # The shared receives and their queue, 18 pairs with their send queues, and 3,872 completions.
        assert rails(poor)[RC]["memlock_needed"] == (1024 + 4 + 18 * (384 + 64) + 256) * KIB
