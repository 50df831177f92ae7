"""What a program has started goes on while it makes no call."""

import contextlib

import pytest

import nodefabric.sync
from fabric_core.limits import KIB
from harness.daemons import PATIENCE, until
from harness.links import ping_pong, stopped
from harness.programs import Program

pytestmark = pytest.mark.slow

BUDGET = 16  # messages of 64 KiB


@pytest.mark.parametrize("size", [0, 64 * KIB])
def test_a_send_that_found_its_budget_late_arrives_though_its_receiver_had_just_asked_for_it(cluster, size):
    """The daemon has asked the sender for the payload, which has no request left and so reads nothing."""
    a, b = cluster.start("a", "b", arena_size="8MiB", direct_links=0, peer_timeout=60)
    code = f"""
    ep = nodefabric.sync.open()
    for _ in range({BUDGET}):
        ep.send("b/sink", bytes({64 * KIB}))
    last = ep.isend("b/sink", b"!" * {size}, tag=1)
    say(last.done())
    last.wait()
    say("returned")
    hang()
    """
    with (
        nodefabric.sync.open("sink", socket=b.socket) as sink,
        nodefabric.sync.open(socket=a.socket) as bystander,
        Program(a, code) as sender,
    ):
        assert sender.says() == "False"
        sink.probe(tag=1, timeout=PATIENCE)
        with contextlib.ExitStack() as daemon_stopped:
            with stopped(sender):
                for _ in range(BUDGET):
                    sink.recv(tag=0, timeout=PATIENCE)
                ping_pong(sink, bystander)  # behind the refunds
                daemon_stopped.enter_context(stopped(a))
                last = sink.irecv(tag=1)
                until(lambda: b.endpoint("sink")["unexpected"] == 0)
            assert sender.says() == "returned"
        assert last.wait(PATIENCE).data == b"!" * size
