"""Promises 3 and 5: endpoints and daemons that are absent, die, fork or come back."""

import asyncio
import signal

import pytest

import nodefabric
from harness.daemons import until
from harness.programs import Program
from nodefabric import DaemonUnavailable, NameInUse, PeerLost, sync

MIB = 1 << 20


async def test_calls_wait_in_order_for_an_endpoint_that_opens_later(shared_nodes):
    a, b = shared_nodes
    async with nodefabric.open(socket=a.socket) as sender:
        sends = [sender.isend("b/late", bytes(size), tag) for tag, size in enumerate([1, MIB, 2])]
        async with nodefabric.open("late", socket=b.socket) as late:
            assert [(await late.recv()).tag for _ in sends] == [0, 1, 2]
            await sender.wait_all(sends)


@pytest.mark.parametrize("call", ["send", "recv", "probe", "lost"])
def test_an_endpoint_that_never_opens_is_lost_after_connect_timeout(shared_nodes, call):
    with sync.open(socket=shared_nodes[0].socket, connect_timeout=0.03) as ep:
        arguments = ("b/nobody", b"") if call == "send" else ("b/nobody",)
        with pytest.raises(PeerLost, match="no endpoint of that name is open") as caught:
            getattr(ep, call)(*arguments)
        assert caught.value.address == "b/nobody"


def test_a_name_is_one_endpoints_until_it_closes(shared_nodes):
    socket = shared_nodes[0].socket
    for _ in range(20):
        with sync.open("only", socket=socket), pytest.raises(NameInUse, match="already open, in process"):
            sync.open("only", socket=socket)


def test_a_killed_senders_returned_sends_still_arrive(shared_nodes):
    a, b = shared_nodes
    code = """
        ep = nodefabric.sync.open("doomed")
        for tag in range(15):  # more than the first credit, so that some payloads stay on this node
            ep.send("b/heir", bytes([tag]) * 60_000, tag)
        unfinished = ep.isend("b/heir", bytes(1 << 20), 99)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with sync.open("heir", socket=b.socket) as heir, Program(a, code) as sender:
        sender.wait()
        heir.probe()
        heir.lost("a/doomed")
        for tag in range(15):
            assert heir.recv("a/doomed").data == bytes([tag]) * 60_000
        with pytest.raises(PeerLost, match="process ended"):
            heir.recv("a/doomed")
        with pytest.raises(PeerLost):
            heir.probe("a/doomed", wait=False)


def test_a_large_send_that_has_returned_survives_its_sender(shared_nodes):
    a, b = shared_nodes
    code = """
        nodefabric.sync.open().send("b/heir", b"x" * (30 << 20))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with sync.open("heir", socket=b.socket) as heir, Program(a, code):
        assert bytes(heir.recv().data) == b"x" * (30 * MIB)


def test_a_stopped_sender_stalls_only_its_own_transfer_and_its_death_fails_it(shared_nodes):
    a, b = shared_nodes
    code = """
        ep = nodefabric.sync.open("frozen")
        data = bytes(8 << 20)
        sends = [ep.isend("b/patient", data) for _ in range(200)]
        hang()
    """
    with (
        sync.open("patient", socket=b.socket) as receiver,
        sync.open(socket=a.socket) as healthy,
        Program(a, code) as frozen,
    ):
        until(lambda: b.endpoint("patient")["unexpected"] == 200)
        frozen.send_signal(signal.SIGSTOP)
        room = bytearray(8 * MIB)
        stalled = [receiver.irecv_into(room) for _ in range(200)]
        sending = healthy.isend("b/patient", b"y" * (8 * MIB))
        assert bytes(receiver.recv(healthy.address).data) == b"y" * (8 * MIB)
        sending.wait()
        frozen.kill()
        with pytest.raises(PeerLost):
            stalled[-1].wait()


async def test_waiting_operations_fail_when_the_other_end_closes_but_a_wildcard_waits_on(pair):
    sender, receiver = pair
    named, wildcard = sender.irecv(receiver.address), sender.irecv()
    sending = sender.isend(receiver.address, bytes(MIB))
    watching = asyncio.create_task(sender.lost(receiver.address))
    await receiver.probe()
    await receiver.close()
    await watching
    for request in named, sending:
        with pytest.raises(PeerLost, match="it was closed"):
            await request
    assert not wildcard.done()


@pytest.mark.parametrize("noticed_by", ["send", "flush"])
def test_a_discarded_message_is_reported_once_and_the_next_life_gets_none_of_it(shared_nodes, noticed_by):
    a, b = shared_nodes
    with sync.open(socket=a.socket) as sender:
        with sync.open("phoenix", socket=b.socket):
            sender.send("b/phoenix", b"old")
        sender.lost("b/phoenix")
        with sync.open("phoenix", socket=b.socket) as reborn:
            with pytest.raises(PeerLost, match="were discarded"):
                sender.flush() if noticed_by == "flush" else sender.send("b/phoenix", b"gap")
            sender.send("b/phoenix", b"new")
            sender.flush()
            assert reborn.recv().data == b"new"


def test_a_peer_that_received_everything_leaves_no_error_behind(shared_nodes):
    a, b = shared_nodes
    with sync.open(socket=a.socket, connect_timeout=None) as sender:
        with sync.open("tidy", socket=b.socket) as receiver:
            sends = [sender.isend("b/tidy", bytes(size)) for size in (5, 60_000, MIB)]
            assert [receiver.recv().size for _ in sends] == [5, 60_000, MIB]
        sender.lost("b/tidy")
        sender.flush()
        with pytest.raises(PeerLost):  # at once, though connect_timeout is for ever
            sender.send("b/tidy", b"")


async def test_close_waits_for_sends_and_two_closers_do_not_wait_for_each_other(pair):
    one, other = pair
    kept = one.isend(other.address, b"k" * MIB, 1)
    crossing = [one.isend(other.address, bytes(MIB), 2), other.isend(one.address, bytes(MIB))]
    closing = asyncio.create_task(one.close())
    assert (await other.recv(tag=1)).data == b"k" * MIB
    await asyncio.gather(closing, other.close())
    assert await kept is None
    for request in crossing:
        with pytest.raises(PeerLost):
            await request


async def test_an_endpoint_that_closes_with_messages_unreceived_still_finishes_its_send(pair):
    one, other = pair
    for _ in range(10):  # past the first credit, so that the last ones are only offered
        await other.send(one.address, bytes(60_000))
    await other.send(one.address, b"behind them", 1)
    await one.probe(tag=1)
    one.isend(other.address, b"k" * MIB)
    closing = asyncio.create_task(one.close())
    await other.lost(one.address)
    assert (await other.recv()).data == b"k" * MIB
    await closing


def test_leaving_by_an_exception_aborts_sends(shared_nodes):
    a, b = shared_nodes
    with sync.open(socket=b.socket) as receiver:
        with pytest.raises(KeyError), sync.open("failing", socket=a.socket) as sender:
            sender.isend(receiver.address, bytes(MIB))
            receiver.probe()
            raise KeyError
        receiver.lost("a/failing")
        assert receiver.probe(wait=False) is None


def test_a_forked_child_neither_disturbs_nor_outlives_its_parents_endpoint(shared_nodes):
    a, b = shared_nodes
    code = """
        ep = nodefabric.sync.open("parent")
        if not os.fork():
            try:
                ep.send("b/witness", b"stolen")
            except nodefabric.FabricError as error:
                ep.close()
                nodefabric.sync.open("child").send("b/witness", str(error).encode())
            sys.stdin.read()
            os._exit(0)
        ep.send("b/witness", ep.recv().data)
        hang()
    """
    with sync.open("witness", socket=b.socket) as witness, Program(a, code) as parent:
        assert b"belongs to the parent" in bytes(witness.recv("a/child").data)
        witness.send("a/parent", b"echo")
        assert witness.recv("a/parent").data == b"echo"
        parent.kill()
        witness.lost("a/parent")
        assert a.endpoint("child")


def test_no_daemon_is_said_plainly(folder):
    with pytest.raises(DaemonUnavailable, match=f"no daemon answers at {folder}/none.*Start `fabricd`"):
        sync.open(socket=folder / "none")


@pytest.mark.slow
async def test_a_dead_daemon_fails_its_clients_and_then_its_peers_and_its_successor_is_let_in(cluster):
    a, b = cluster.start("a", "b", peer_timeout=0.5)
    async with nodefabric.open("x", socket=a.socket) as x, nodefabric.open("y", socket=b.socket) as y:
        await x.send("b/y", b"survives")
        await x.flush()
        at_x, at_y = x.irecv(), y.irecv("a/x", tag=1)
        a.kill()
        with pytest.raises(DaemonUnavailable):
            await at_x
        with pytest.raises(DaemonUnavailable):
            await x.send("b/y", b"")
        with pytest.raises(PeerLost, match=r'node "a" was lost: no link for 0\.5 s'):
            await at_y
        assert (await y.recv("a/x")).data == b"survives"
        a.start()
        async with nodefabric.open("x", socket=a.socket) as again:
            await again.send("b/y", b"back")
            assert (await y.recv()).data == b"back"
            await y.send("a/x", b"welcome")
            assert (await again.recv()).data == b"welcome"


@pytest.mark.slow
def test_a_stopped_daemon_spares_its_peers_the_time_out(cluster):
    a, b = cluster.start("a", "b", peer_timeout=1000)
    with sync.open("x", socket=a.socket) as x, sync.open("y", socket=b.socket) as y:
        x.send("b/y", b"last words")
        a.stop()
        assert y.recv().data == b"last words"
        with pytest.raises(PeerLost):
            y.recv("a/x")
        until(lambda: "stopped" in b.peer("a")["reason"] or "refused" in b.peer("a")["reason"])
