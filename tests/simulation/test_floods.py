"""Many messages at once: short ones share frames, and offers wait as rows. `finish` does the judging."""

import pytest

from fabric_core.limits import FREE_PAYLOAD, MIB, MILLISECOND, PROMISED_BYTES
from nodefabric._libnf.core import FLUSH
from simulation.cluster import Cluster
from simulation.world import Conditions, World

EAGER = 300


@pytest.fixture
def cluster():
    return Cluster(World(0, Conditions(eager_limit=EAGER, sloth=0)), 2)


@pytest.fixture
def programs(cluster):
    """A sender, and two receivers on the other node that it knows."""
    here, there = cluster.machines
    sender, *receivers = cluster.open(here, "e"), cluster.open(there, "one"), cluster.open(there, "two")
    for receiver in receivers:
        cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    return sender, *receivers


def frames_sent(cluster):
    return cluster.machines[0].daemon.node.peers["n1"].trunk.scheduler.ordered.next


def test_short_messages_that_queue_up_share_frames(cluster, programs):
    sender, receiver, _ = programs
    before = frames_sent(cluster)
    sends = [sender.do(sender.send, receiver.address, 8, tag, 2 * (tag % 2)) for tag in range(97)]
    cluster.settle(sends)
    assert frames_sent(cluster) - before == 1 + 3
    cluster.finish()


@pytest.mark.parametrize("size", [FREE_PAYLOAD, EAGER])
def test_a_backlog_past_the_budget_is_received_without_a_round_trip_for_each(cluster, programs, size):
    sender, receiver, _ = programs
    count = PROMISED_BYTES // size + 1000
    for tag in range(count):
        sender.do(sender.send, receiver.address, size, tag)
    cluster.world.run_for(100 * MILLISECOND)
    answers = cluster.machines[1].daemon.node.peers["n0"].trunk.scheduler.ordered
    before = answers.next
    for _ in range(count):
        call = receiver.do(receiver.receive)
        while not call.request.finished:
            cluster.world.run_for(10)
    assert answers.next - before < 200
    cluster.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("small", "every"), [(0, 16), (FREE_PAYLOAD - 7, 13)])
def test_receipts_that_find_the_ring_full_give_exactly_the_credit_back(small, every):
    """Only the larger messages take credit. The average of all lies below that limit, or above it."""
    cluster = Cluster(World(0, Conditions(arena_size=64 * MIB, sloth=0)), 2)
    sender, receiver = (cluster.open(machine, "rank") for machine in cluster.machines)
    cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    sizes = [500 if n % every == 0 else small + n % 7 for n in range(6000)]
    for size in sizes:  # past the ledger, which would make each size unique
        sender.do(sender.core.send, sender.core.contact(receiver.address), bytes(size), 0)
    cluster.settle()
    assert len(receiver.core.unexpected()) == len(sizes)
    for _ in sizes:  # the daemon has no turn in between
        receiver.do(receiver.core.receive, None, 0, 0)
    cluster.world.run_for(100 * MILLISECOND)
    (there,), (back,) = (program.mailbox().channels.values() for program in (sender, receiver))
    assert there.remote.credit == back.egress.grant.size
    cluster.finish()


def test_a_frame_takes_memory_in_proportion_to_its_messages(cluster, programs):
    sender, one, two = programs
    cluster.world.cut("n0", "n1", 0, 50 * MILLISECOND)
    for receiver in [one] * 2 + [two] * 3 + [one] * 9:
        sender.do(sender.send, receiver.address, 1)
    cluster.world.run_for(MILLISECOND)
    frames = cluster.machines[0].daemon.node.peers["n1"].trunk.scheduler.pending()
    assert [frame.size for frame in frames if frame.size and frame.length] == [1, 2, 8]
    assert all(frame.memory.size <= 4 * frame.length for frame in frames)
    cluster.finish()


def test_a_shared_frame_keeps_to_its_receiver_its_flush_and_its_place_through_a_restart(cluster, programs):
    sender, one, two = programs
    cluster.world.cut("n0", "n1", 0, 50 * MILLISECOND)
    for _ in range(2):
        for receiver in (one, two, one):
            for size in (0, 1, 256, 255, 257, 3, 3, EAGER + 1, 3, 3):
                sender.do(sender.send, receiver.address, size)
        sender.do(sender.begin, FLUSH)
        sender.do(sender.send, one.address, 5)
        cluster.world.run_for(MILLISECOND)
        cluster.machines[0].restart(MILLISECOND)
    cluster.finish()


@pytest.mark.parametrize("ending", ["received", "withdrawn", "sender dies", "receiver dies"])
def test_unanswered_offers_cost_no_object_and_any_can_be_matched(cluster, programs, ending):
    sender, one, two = programs
    sends = [
        sender.do(sender.send, receiver.address, EAGER + 1, tag, 0, tag % 3 == 1)
        for tag in range(100)
        for receiver in (one, two)
    ]
    cluster.settle()
    cluster.settle([one.do(one.receive, None, tag) for tag in (99, 50, 0)])
    for channel in (*sender.mailbox().channels.values(), *one.mailbox().channels.values()):
        assert not channel.sender.transfers and not channel.receiver.transfers
    assert (one.mailbox().unexpected(), two.mailbox().unexpected()) == (97, 100)
    if ending == "withdrawn":
        sender.do(sender.run, sender.time_out(sends[20]))
    elif ending != "received":
        (sender if ending == "sender dies" else one).kill()
    cluster.finish()
