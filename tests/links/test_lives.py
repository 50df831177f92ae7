"""One end of a direct link dies, stops or computes, and the other gets what it was promised."""

import pytest

import nodefabric
from harness.daemons import PATIENCE, until
from harness.links import Partner, bytes_received, is_stopped, lent, link, ping_pong, sent_on_links, stopped

KIB, MIB = 1 << 10, 1 << 20
BURST = """
    input()
    for tag in range(200):
        ep.send(peer, bytes([tag]) * 100, tag)
"""
ENDINGS = {
    "is killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "exits": "sys.exit()",
    "closes": "ep.close()",
}

pytestmark = pytest.mark.slow


def receive_burst(ep):
    for tag in range(200):
        message = ep.recv(timeout=PATIENCE)
        assert (message.tag, message.data) == (tag, bytes([tag]) * 100)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_returned_sends_of_a_sender_that_ends_arrive(nodes, opener, ending):
    a, b = nodes
    ep = opener(b)
    with Partner(a, f"{BURST}    {ENDINGS[ending]}", ep, b) as partner:
        before = sent_on_links(a)
        partner.go_on()
        ep.lost(partner.address, PATIENCE)
    receive_burst(ep)
    with pytest.raises(nodefabric.PeerLost):
        ep.recv(partner.address, timeout=PATIENCE)
    assert sent_on_links(a) == before + 200


def test_a_killed_sender_s_large_send_fails_its_receive_or_is_never_seen(nodes, opener):
    a, b = nodes
    ep = opener(b)
    code = """
    input()
    sends = [ep.isend(peer, bytes(1 << 20), tag) for tag in (1, 2)]
    ep.send(peer, b"returned", 3)
    hang()
    """
    with Partner(a, code, ep, b) as partner:
        with stopped(*nodes):
            partner.go_on()
            ep.probe(tag=3, timeout=PATIENCE)
        with stopped(partner):
            matched = ep.irecv(tag=1)
            partner.kill()
        with pytest.raises(nodefabric.PeerLost):
            matched.wait(PATIENCE)
        ep.lost(partner.address, PATIENCE)
    assert ep.recv(timeout=PATIENCE).tag == 3 and ep.probe(wait=False) is None


def test_the_returned_sends_of_a_sender_that_is_stopped_right_after_a_burst_arrive(nodes, opener):
    a, b = nodes
    ep = opener(b)
    with Partner(a, BURST + "    os.kill(os.getpid(), signal.SIGSTOP)", ep, b) as partner:
        before = sent_on_links(a)
        partner.go_on()
        until(lambda: is_stopped(partner))
        receive_burst(ep)
        assert sent_on_links(a) == before + 200


@pytest.mark.parametrize("count", [2, 3, 50])
def test_sends_leave_while_their_program_computes_with_no_help_from_a_daemon(nodes, opener, count):
    a, b = nodes
    ep = opener(b)
    code = f"""
    import ctypes
    input()
    for tag in range({count}):
        ep.send(peer, b"", tag)
    ctypes.PyDLL(None).sleep(600)  # with the GIL
    """
    with Partner(a, code, ep, b) as partner, stopped(*nodes):
        partner.go_on()
        assert [ep.recv(timeout=PATIENCE).tag for _ in range(count)] == list(range(count))


@pytest.mark.parametrize("between", ["pass", "ep.send(peer, b'', 1)"], ids=["silently", "and send"])
def test_started_transfers_advance_both_ways_while_both_programs_compute(nodes, opener, between):
    a, b = nodes
    ep, size = opener(b), 8 * MIB
    code = f"""
    buffer = bytearray({size})
    input()
    requests = ep.irecv_into(buffer), ep.isend(peer, b"\\1" * {size})
    while buffer.count(2, {size} - 100) < 100 or buffer.count(2) < {size}:
        time.sleep(0.002)
        {between}
    say("whole")
    hang()
    """
    with Partner(a, code, ep, b) as partner, stopped(*nodes):
        buffer = bytearray(size)
        requests = ep.irecv_into(buffer, tag=0), ep.isend(partner.address, b"\2" * size)
        partner.go_on()
        assert partner.says() == "whole"
        until(lambda: buffer.count(1) == size)
        ep.wait_all(requests, PATIENCE)


def test_a_receiver_that_is_stopped_in_mid_message_stalls_nobody_else_and_keeps_its_links(nodes, pair):
    a, b = nodes
    ep, other = pair
    code = """
    posted = ep.irecv()
    ep.probe(tag=2)
    os.kill(os.getpid(), signal.SIGSTOP)
    say(posted.wait().size)
    hang()
    """
    with Partner(b, code, ep, a) as partner:
        links, sending = lent(a), ep.isend(partner.address, bytes(64 * MIB))
        ep.send(partner.address, b"", 2)
        until(lambda: is_stopped(partner))
        with stopped(partner):
            before = bytes_received(b)
            with pytest.raises(TimeoutError):
                sending.wait(0.4)  # longer than a stall is borne
            ping_pong(ep, other, 50)
            beside = ep.isend(other.address, bytes(MIB))
            assert other.recv(timeout=PATIENCE).size == MIB and beside.wait(PATIENCE) is None
            assert bytes_received(b) - before > MIB and lent(a) == links
        sending.wait(PATIENCE)
        assert partner.says() == str(64 * MIB) and lent(a) == links


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_send_succeeds_though_its_receiver_ends_the_moment_that_it_has_the_message(nodes, opener, ending):
    a, b = nodes
    ep = opener(a)
    with Partner(b, f"    ep.recv(), ep.recv()\n    {ENDINGS[ending]}", ep, a) as partner:
        with stopped(*nodes):
            ep.send(partner.address, b"short")
            sending = ep.isend(partner.address, bytes(3 * MIB))
            if ending == "is killed":
                partner.wait(PATIENCE)
        assert sending.wait(PATIENCE) is None
        ep.lost(partner.address, PATIENCE)
    ep.flush(PATIENCE)  # nothing was discarded


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("received", [4, 5])
def test_discarded_sends_are_reported_and_only_those(nodes, opener, ending, received):
    a, b = nodes
    ep = opener(a)
    code = f"    input()\n    [ep.recv() for _ in range({received})]\n    {ENDINGS[ending]}"
    with Partner(b, code, ep, a) as partner:
        before = sent_on_links(a)
        for _ in range(5):
            ep.send(partner.address, b"short")
        assert sent_on_links(a) == before + 5
        partner.go_on()
        ep.lost(partner.address, PATIENCE)
    if received < 5:
        with pytest.raises(nodefabric.PeerLost, match="were discarded"):
            ep.flush(PATIENCE)
    ep.flush(PATIENCE)


def test_a_new_life_under_the_same_name_gets_no_message_of_the_old_and_links_of_its_own(nodes, opener):
    a, b = nodes
    ep, old = opener(a), opener(b, "again")
    link(nodes, ep, old)
    ep.send(old.address, b"for the old")
    unmatched = ep.isend(old.address, bytes(MIB))
    old.close()
    with pytest.raises(nodefabric.PeerLost):
        unmatched.wait(PATIENCE)
    with pytest.raises(nodefabric.PeerLost, match="were discarded"):
        ep.flush(PATIENCE)
    new = opener(b, "again")
    new.send(ep.address, b"here")
    ep.recv(timeout=PATIENCE)
    link(nodes, ep, new)
    assert new.probe(wait=False) is None


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_daemon_fails_its_own_clients_and_their_peers_and_no_link_outlives_it(
    cluster, opener, victim
):
    daemons = cluster.start("a", "b", peer_timeout=1)
    near, far = daemons[victim], daemons[1 - victim]
    orphan, peer = opener(near), opener(far)
    link(daemons, orphan, peer)
    waits = orphan.irecv(peer.address, 1), peer.irecv(orphan.address, 1)
    sending = peer.isend(orphan.address, bytes(MIB))
    near.kill()
    with pytest.raises(nodefabric.DaemonUnavailable):
        waits[0].wait(PATIENCE)
    with pytest.raises(nodefabric.DaemonUnavailable):
        orphan.send(peer.address, b"")
    for request in waits[1], sending:
        with pytest.raises(nodefabric.PeerLost):
            request.wait(PATIENCE)
    assert lent(far) == 0
