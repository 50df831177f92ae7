"""Orders of events that once broke a promise, each forced by hand. `finish` does the judging."""

import pytest

from fabric_core.limits import KIB, MILLISECOND, SECOND
from fabric_core.ring.layout import COMPLETION_WORDS, HEAD, TAIL
from nodefabric._libnf.core import CLAIM, FLUSH, PROBE, SYNC
from simulation.cluster import Cluster
from simulation.world import Conditions, World


@pytest.fixture
def cluster():
    return Cluster(World(0, Conditions(eager_limit=200 * KIB, sloth=0)), 2)


@pytest.fixture
def pair(cluster):
    """Two programs that know each other."""
    sender, receiver = (cluster.open(machine, "e") for machine in cluster.machines)
    cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    return sender, receiver


def use_up_budget(cluster, sender, receiver):
    cluster.settle([sender.do(sender.send, receiver.address, 62 * KIB, 9) for _ in range(17)])


def test_send_that_is_buffered_while_it_is_pulled_outlives_its_sender(cluster, pair):
    sender, receiver = pair
    use_up_budget(cluster, sender, receiver)
    send = sender.do(sender.send, receiver.address, 1000, 1)
    cluster.settle()
    sender.stop()
    cluster.settle([receiver.do(receiver.receive, None, 9)])
    receive = receiver.do(receiver.receive, None, 1)
    cluster.settle()

    # It finds its budget free, and hands the payload over without having read the request for it.
    tail = sender.arena.exchange(COMPLETION_WORDS + TAIL, sender.arena.get(COMPLETION_WORDS + HEAD))
    sender.core.begin(SYNC)
    sender.arena.put(COMPLETION_WORDS + TAIL, tail)
    assert send.request.finished
    sender.kill()
    cluster.settle([receive])
    assert receive.succeeded()


def test_sender_killed_while_closing_loses_only_what_had_not_returned(cluster, pair):
    sender, receiver = pair
    use_up_budget(cluster, sender, receiver)
    sender.do(sender.send, receiver.address, 1000, 1)
    returned = sender.do(sender.send, receiver.address, 300 * KIB, 2)
    brief = receiver.do(receiver.receive, None, 2, 0, None, False, None, True)
    cluster.settle([returned])
    receiver.do(receiver.run, receiver.time_out(brief))
    sender.do(sender.run, sender.close())
    cluster.settle()
    sender.kill()
    cluster.finish()
    assert returned.taker.succeeded()


def test_receive_matched_while_its_dead_source_is_looked_up_keeps_its_message(cluster, pair):
    sender, receiver = pair
    cluster.settle([sender.do(sender.send, receiver.address, 199 * KIB) for _ in range(2)])
    sender.kill()
    cluster.world.run_for(MILLISECOND)
    first = receiver.do(receiver.receive, sender.address, 0, 0, None, False, None, True)
    receiver.do(receiver.receive, sender.address)
    third = receiver.do(receiver.receive, sender.address)
    receiver.do(receiver.run, receiver.time_out(first))
    cluster.finish()
    assert third.succeeded()


def test_send_that_times_out_half_in_the_ring_does_not_return_early(cluster, pair):
    sender, receiver = pair
    cluster.machines[0].restart(100 * MILLISECOND)
    sender.do(sender.send, receiver.address, 150 * KIB)
    send = sender.do(sender.send, receiver.address, 150 * KIB)
    sender.do(sender.run, sender.time_out(send))
    sender.do(sender.run, sender.die_after(send))
    cluster.settle([send])
    cluster.finish()
    assert send.taker.succeeded()


def test_lost_transfer_of_an_abandoned_receive_leaves_no_gap(cluster, pair):
    sender, receiver = pair
    world = cluster.world
    large = sender.do(sender.send, receiver.address, 201 * KIB)
    small = sender.do(sender.send, receiver.address, 1)
    cluster.settle()
    receive = receiver.do(receiver.receive)
    receiver.do(receiver.run, receiver.time_out(receive))
    world.cut("n0", "n1", 0, 3 * SECOND)
    cluster.ledger.may_lose("n0", "n1")
    world.run_for(3 * SECOND)
    cluster.finish()
    assert large.taker is None and small.taker is None


def test_receive_of_a_claimed_message_that_is_taken_back_fails_and_takes_no_other(cluster, pair):
    sender, receiver = pair
    claimed = sender.do(sender.send, receiver.address, 300 * KIB)
    other = sender.do(sender.send, receiver.address, 1)
    sender.stop()
    cluster.settle([receiver.do(receiver.begin, CLAIM)])
    cluster.world.run_for(5 * MILLISECOND)
    sender.run(sender.time_out(claimed))
    cluster.finish()
    assert "took the message back" in str(claimed.taker.request.error)
    assert other.taker.claim is None


def test_endpoint_that_has_closed_but_not_left_survives_a_restart(cluster):
    machine = cluster.machines[0]
    program = cluster.open(machine, "e")
    program.do(program.run, program.close())
    program.stop()
    cluster.settle()
    machine.restart(MILLISECOND)
    cluster.finish()


def test_flush_leaves_the_news_of_a_later_loss_for_a_later_flush(cluster, pair):
    sender, receiver = pair
    earlier = sender.do(sender.begin, FLUSH)
    sender.do(sender.send, receiver.address, 1)
    sender.stop()
    cluster.settle()
    receiver.kill()
    cluster.world.run_for(MILLISECOND)
    cluster.finish()
    assert earlier.succeeded()


def test_receives_with_short_time_outs_get_a_message_that_is_held_behind_a_stopped_sender(cluster, pair):
    sender, receiver = pair
    stalled = cluster.open(sender.machine, "stalled")
    stalled.do(stalled.send, receiver.address, 300 * KIB)
    cluster.settle()
    stalled.stop()
    receiver.do(receiver.receive)
    send = sender.do(sender.send, receiver.address, 7)
    for _ in range(5):
        receive = receiver.do(receiver.receive, sender.address)
        cluster.world.run_for(30 * MILLISECOND)
        receiver.do(receiver.run, receiver.time_out(receive))
    assert send.taker is not None
    cluster.finish()


def test_close_does_not_wait_for_a_send_that_was_interrupted_in_mid_transfer(cluster, pair):
    sender, receiver = pair
    send = sender.do(sender.send, receiver.address, 2000 * KIB, 0, 0, False, False, False)
    cluster.settle()
    receiver.do(receiver.receive)
    receiver.stop()
    cluster.settle()
    assert send.request.inspect()["matched"]
    sender.do(sender.run, sender.time_out(send))
    sender.do(sender.run, sender.close())
    cluster.world.run_for(10 * MILLISECOND)
    assert sender.gone
    cluster.finish()


def test_flushes_that_time_out_leave_one_in_the_daemon(cluster, pair):
    sender, receiver = pair
    sender.do(sender.send, receiver.address, 300 * KIB)
    for _ in range(10):
        sender.do(sender.run, sender.time_out(sender.do(sender.begin, FLUSH)))
        cluster.settle()
    assert len(sender.mailbox().outbox.flushes.batches) == 2
    last = sender.do(sender.begin, FLUSH)
    cluster.finish()
    assert last.succeeded()


def test_flush_whose_result_is_never_seen_leaves_its_news_for_the_next(cluster, pair):
    sender, receiver = pair
    sender.do(sender.send, receiver.address, 1)
    cluster.settle()
    receiver.kill()
    cluster.world.run_for(MILLISECOND)
    unseen = sender.do(sender.core.begin, FLUSH)
    cluster.settle()
    assert unseen.finished
    sender.core.retract(unseen)
    cluster.finish()


def test_look_up_that_crosses_a_short_life_is_forgotten(cluster, pair):
    sender, receiver = pair
    brief = cluster.open(receiver.machine, "brief")
    brief.do(brief.send, sender.address, 1)
    brief.kill()
    sender.do(sender.begin, PROBE, brief.address)
    cluster.finish()


def test_link_that_returns_in_time_but_is_usable_only_a_second_later_loses_nothing():
    cluster = Cluster(World(0, Conditions(peer_timeout=10 * SECOND)), 2)
    sender, receiver = (cluster.open(machine, "e") for machine in cluster.machines)
    cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    for one, other in ("n0", "n1"), ("n1", "n0"):
        cluster.world.cut(one, other, 0, 11 * SECOND - MILLISECOND)
    for machine in cluster.machines:
        machine.daemon.enter()
        machine.daemon.links()[0].fail("no carrier")
    send = sender.do(sender.send, receiver.address, 1)
    cluster.world.run_for(11 * SECOND)
    cluster.finish()
    assert send.taker.succeeded()
