"""A program takes turns with a daemon that has its core and is in another session, as a service is."""

import os

import pytest

from harness.daemons import PATIENCE
from harness.links import stopped
from harness.programs import Program
from nodefabric import sync

# After each message it waits for the test, sends twice, and says how often each send has slept.
ANSWERER = """
    import resource

    def sleeps_in_send():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        ep.send(message.source, b"answer")
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    os.setsid()
    os.sched_setaffinity(0, {int(os.environ["CORE"])})
    ep = nodefabric.sync.open("answerer")
    while True:
        message = ep.recv(tag=0)
        say("received")
        input()
        say(sleeps_in_send(), sleeps_in_send())
"""


@pytest.mark.parametrize("shared", [True, False])
def test_only_an_answer_waits_for_the_daemon_and_only_on_its_core(cluster, shared):
    cores = sorted(os.sched_getaffinity(0))
    if not shared and len(cores) == 1:
        pytest.skip("it needs two cores")
    (node,) = cluster.start("a", direct_rings=0)
    os.sched_setaffinity(node.pid, cores[:1])
    with (
        Program(node, ANSWERER, CORE=str(cores[0 if shared else 1])) as answerer,
        sync.open(socket=node.socket) as ep,
    ):
        ep.send("answerer", b"a message that stays in the queue", tag=1, timeout=PATIENCE)

        def sleeps():
            ep.send("answerer", b"question", timeout=PATIENCE)
            assert answerer.says() == "received"
            with stopped(node):  # so the daemon cannot have read the answer, and the sleep has to time out
                answerer.go_on()
                said = answerer.says()
            assert [bytes(ep.recv(timeout=PATIENCE).data) for _ in range(2)] == [b"answer"] * 2
            return said

        # A send may also sleep on a page fault, or on a lock that the background thread holds.
        rounds = [sleeps() for _ in range(9)]
        assert max(rounds, key=rounds.count) == ("1 0" if shared else "0 0")


SERVER = """
    import resource

    os.setsid()
    os.sched_setaffinity(0, {int(os.environ["CORE"])})
    ep = nodefabric.sync.open("server")
    ep.recv(tag=1)
    say("queued")
    input()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    for _ in range(200):
        ep.send(ep.recv().source, b"answer")
    say(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
    input()
"""


def test_a_server_with_a_backlog_does_not_wait_for_the_daemon_after_each_answer(cluster):
    core = min(os.sched_getaffinity(0))
    (node,) = cluster.start("a", direct_rings=0)
    os.sched_setaffinity(node.pid, {core})
    with Program(node, SERVER, CORE=str(core)) as server, sync.open(socket=node.socket) as ep:
        for tag in [0] * 200 + [1]:
            ep.send("server", b"question", tag=tag, timeout=PATIENCE)
        assert server.says() == "queued"
        with stopped(node):
            server.go_on()
            assert int(server.says()) < 50
