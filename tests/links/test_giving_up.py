"""Cancels, time-outs, flushes and full buffers mean on a direct link what they mean through the daemon."""

import random

import pytest

import nodefabric
from harness.daemons import PATIENCE, until
from harness.links import Partner, bytes_received, link, ping_pong, sent_on_links, sever, stopped

KIB, MIB = 1 << 10, 1 << 20
LARGE = random.Random(0).randbytes(300 * KIB)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("severs", [False, True])
def test_a_cancelled_send_is_never_seen_and_a_matched_one_cannot_be_cancelled(nodes, pair, severs):
    one, other = pair
    for _ in range(3):
        link(nodes, one, other)
        with stopped(*nodes):
            sending = one.isend(other.address, LARGE, 1)
            assert other.probe(timeout=PATIENCE).size == len(LARGE)
        assert not severs or sever(nodes[0])
        assert sending.cancel()
        one.send(other.address, b"next", 2)
        assert other.recv(tag=2, timeout=PATIENCE).data == b"next" and other.probe(wait=False) is None
    sending = one.isend(other.address, LARGE)
    assert other.recv(timeout=PATIENCE).data == LARGE
    assert not sending.cancel() and sending.wait(PATIENCE) is None


def test_a_receive_that_had_matched_a_cancelled_send_gets_the_next_message(nodes, opener):
    ep = opener(nodes[0])
    code = """
    buffer = bytearray(300 << 10)
    posted = ep.irecv_into(buffer)
    say("posted")
    message = posted.wait()
    say(message.tag, message.size, any(buffer[4:]))
    """
    with Partner(nodes[1], code, ep, nodes[0]) as partner:
        assert partner.says() == "posted"
        before = sent_on_links(nodes[0])
        with stopped(partner):
            assert ep.isend(partner.address, LARGE, 1).cancel()
            ep.send(partner.address, b"next", 2)
        assert partner.says() == "2 4 False"
        assert sent_on_links(nodes[0]) == before + 1


def test_a_send_that_times_out_is_never_seen_and_a_receive_that_does_loses_nothing(nodes, pair):
    one, other = pair
    before = sent_on_links(nodes[0])
    with pytest.raises(TimeoutError):
        other.recv(timeout=0.01)
    one.send(other.address, b"", 1)
    with pytest.raises(TimeoutError):
        one.send(other.address, LARGE, 2, timeout=0.01)
    one.send(other.address, b"", 3)
    assert [other.recv(tag=tag, timeout=PATIENCE).tag for tag in (3, None)] == [3, 1]
    assert other.probe(wait=False) is None and sent_on_links(nodes[0]) == before + 2


@pytest.mark.parametrize("size", [100, len(LARGE)])
def test_a_message_that_does_not_fit_is_consumed_and_its_send_succeeds(nodes, pair, size):
    one, other = pair
    with stopped(*nodes):
        sending, buffer = one.isend(other.address, LARGE[:size]), bytearray(10)
        with pytest.raises(nodefabric.Truncated):
            other.recv_into(buffer, timeout=PATIENCE)
        assert sending.wait(PATIENCE) is None and not any(buffer)
        ping_pong(one, other)


def test_a_flush_returns_once_a_stopped_receiver_s_node_has_everything(nodes, opener):
    a, b = nodes
    ep = opener(a)
    with Partner(b, "    say([ep.recv().tag for _ in range(20)] == list(range(20)))", ep, a) as partner:
        before = sent_on_links(a)
        with stopped(partner):
            for tag in range(20):
                ep.send(partner.address, bytes(1000), tag)
            with stopped(b), pytest.raises(TimeoutError):
                ep.flush(timeout=0.05)
            ep.flush(timeout=PATIENCE)
            assert b.endpoint(partner.address[2:])["unexpected"] == 20
        assert partner.says() == "True" and sent_on_links(a) == before + 20


def test_a_flush_waits_for_a_large_send_on_the_links(nodes, pair):
    one, other = pair
    before, sending = bytes_received(nodes[1]), one.isend(other.address, LARGE)
    with pytest.raises(TimeoutError):
        one.flush(timeout=0.05)
    receiving = other.irecv()
    one.flush(timeout=PATIENCE)
    assert sending.done() and receiving.wait(PATIENCE).data == LARGE
    assert bytes_received(nodes[1]) - before > len(LARGE)


@pytest.mark.parametrize(("size", "count"), [(8, 30_000), (60 * KIB, 400), (65 * KIB, 400)])
@pytest.mark.parametrize("how", ["computes", "is stopped"])
def test_a_flood_past_the_log_and_the_window_arrives_in_order_and_the_pair_returns_to_its_links(
    nodes, opener, size, count, how
):
    a, b = nodes
    ep = opener(a)
    code = f"""
    input()
    say(all((m.tag, m.size) == (tag, {size}) for tag in range({count}) for m in [ep.recv()]))
    while True:
        ep.send(peer, ep.recv().data)
    """
    with Partner(b, code, ep, a) as partner:
        before, data = sent_on_links(a), bytes(size)
        with stopped(*[partner] * (how == "is stopped")):
            sends = [ep.isend(partner.address, data, tag) for tag in range(count)]
            if size <= 64 * KIB:
                ep.wait_all(sends[: MIB // max(size, 256)], PATIENCE)  # as many as the SDK promises to buffer
                until(lambda: 0 < sent_on_links(a) - before < count)
        partner.go_on()
        ep.wait_all(sends, PATIENCE)
        assert partner.says() == "True"
        partner.link()
