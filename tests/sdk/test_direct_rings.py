"""Two endpoints on one node talk with no daemon on the path, and every promise still holds."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import random
import signal
import threading
from pathlib import Path

import pytest

import nodefabric
from harness.ctl import fabricctl
from harness.daemons import until
from harness.programs import Program

KIB = 1 << 10
ECHO = """
    ep = nodefabric.sync.open("echo")
    for _ in range(40):
        ep.send("main", ep.recv().data)
"""


@pytest.fixture
def node(cluster):
    return cluster.start("a")[0]


@pytest.fixture
def opened(node):
    with contextlib.ExitStack() as stack:
        yield lambda name=None: stack.enter_context(nodefabric.sync.open(name, socket=node.socket))


def acquaint(one, other):
    for _ in range(40):
        one.send(other.address, b"")
        other.recv()
        other.send(one.address, b"")
        one.recv()


def acquaint_with_echo(ep):
    for _ in range(40):
        ep.send("echo", b"")
        ep.recv()


@contextlib.contextmanager
def stopped(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        until(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def pools_of(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "nodefabric-pool" in line]


def test_messages_flow_while_the_daemon_is_stopped(node, opened):
    one, other = opened(), opened()
    acquaint(one, other)
    large = random.randbytes(900 * KIB)
    with stopped(node):
        for tag in range(2000):
            one.send(other.address, b"x" * (tag % 100), tag)
            assert other.recv(timeout=30).tag == tag
        sending = one.isend(other.address, large)
        assert other.recv(timeout=30).data == large
        sending.wait(30)
    assert node.status()["direct"]["rings"] == 2 and node.status()["direct"]["messages"] > 2000


@pytest.mark.parametrize(("size", "count"), [(100 * KIB, 20), (1024 * KIB, 6)])
def test_a_pair_that_sends_only_large_messages_soon_leaves_the_daemon_too(node, opened, size, count):
    one, other = opened(), opened()
    large = random.randbytes(size)

    def pass_one():
        sending = one.isend(other.address, large)
        assert other.recv(timeout=30).data == large
        sending.wait(30)

    for _ in range(count):
        pass_one()
    with stopped(node):
        pass_one()


def test_order_holds_across_changes_of_route_and_a_restart(node, opened):
    one, other = opened(), opened()
    sizes = random.Random(0).choices([0, 8, 8, 8, 8 * KIB, 8 * KIB + 1, 70 * KIB], k=3000)

    def send_all():
        for tag, size in enumerate(sizes):
            one.send(other.address, bytes([tag % 256]) * size, tag)

    sender = threading.Thread(target=send_all)
    sender.start()
    for tag, size in enumerate(sizes):
        if tag == 1000:
            assert fabricctl("restart", "--socket", node.socket).returncode == 0
        if tag % 3 == 0:
            assert other.probe().tag == tag
        message = other.recv(one.address if tag % 2 else None)
        assert (message.tag, message.data) == (tag, bytes([tag % 256]) * size)
    sender.join()
    assert node.status()["direct"]["messages"] > 100


def test_wildcards_keep_each_senders_order_beside_messages_from_another_node(cluster):
    a, b = cluster.start("a", "b")
    with contextlib.ExitStack() as stack:
        ep, near, far = (stack.enter_context(nodefabric.sync.open(socket=each.socket)) for each in (a, a, b))
        acquaint(ep, near)
        sizes = random.Random(0).choices([8, 8, 9 * KIB, 70 * KIB], k=60)
        for tag, size in enumerate(sizes):
            for sender in (near, far):
                sender.isend(ep.address, bytes(size), tag)
        messages = ep.wait_all([ep.irecv() for _ in range(2 * len(sizes))])
    for sender in (near, far):
        assert [(m.tag, m.size) for m in messages if m.source == sender.address] == list(enumerate(sizes))


def test_a_send_that_times_out_is_never_seen_and_a_receive_that_does_loses_nothing(opened):
    one, other = opened(), opened()
    acquaint(one, other)
    with pytest.raises(TimeoutError):
        other.recv(timeout=0.01)
    with pytest.raises(TimeoutError):
        one.send(other.address, bytes(100 * KIB), 1, timeout=0.01)
    one.send(other.address, b"", 2)
    assert other.recv().tag == 2 and other.probe(wait=False) is None


def test_a_cancelled_send_is_never_seen_and_a_matched_one_cannot_be_cancelled(opened):
    one, other = opened(), opened()
    acquaint(one, other)
    for _ in range(200):
        sending = one.isend(other.address, bytes(100 * KIB))
        assert other.probe().size == 100 * KIB and sending.cancel()
        assert other.probe(wait=False) is None
    sending = one.isend(other.address, bytes(100 * KIB))
    other.recv()
    assert not sending.cancel() and sending.wait() is None


@pytest.mark.parametrize(("busy_size", "other_size"), [(8, 100 * KIB), (10 * KIB, 8)])
def test_a_busy_sender_does_not_keep_another_from_a_wildcard_receive(opened, busy_size, other_size):
    ep, busy, other = opened(), opened(), opened()
    acquaint(ep, busy)
    acquaint(ep, other)
    for _ in range(4):
        busy.send(ep.address, bytes(busy_size))
    other.isend(ep.address, bytes(other_size))
    sources = []
    for _ in range(10):
        busy.send(ep.address, bytes(busy_size))
        busy.flush()
        sources.append(ep.recv().source)
    assert other.address in sources


def test_status_and_why_see_what_lies_in_a_ring(node, opened):
    one, other = opened("one"), opened("other")
    acquaint(one, other)
    for _ in range(5):
        one.send("other", b"", 7)
    sending = one.isend("other", bytes(100 * KIB), 7)
    assert node.endpoint("other")["unexpected"] == 6
    waiting = threading.Thread(target=other.recv, args=["one", 8])
    waiting.start()
    until(
        lambda: (
            "only the tag differs" in fabricctl("why", "--socket", node.socket, "--interval", "0.1").stdout
        )
    )
    assert sending.cancel()
    one.send("other", b"", 8)
    waiting.join()


def test_returned_sends_of_a_killed_sender_arrive_and_its_others_do_not(node, opened):
    ep = opened("main")
    code = """
    for tag in range(10):
        ep.send("main", b"kept", tag)
    unfinished = ep.isend("main", bytes(1 << 20))
    os.kill(os.getpid(), signal.SIGKILL)
    """
    with Program(node, ECHO + code):
        acquaint_with_echo(ep)
        ep.lost("echo")
    ep.flush()
    assert [ep.recv().tag for _ in range(10)] == list(range(10))
    with pytest.raises(nodefabric.PeerLost):
        ep.recv("echo")
    assert ep.probe(wait=False) is None
    until(lambda: ep.flush() or node.status()["direct"]["rings"] == 0)


def test_a_sender_that_is_stopped_or_killed_as_it_writes_tears_no_message(node, opened):
    ep, tags = opened("main"), itertools.count()
    code = """
    for tag in range(1 << 40):
        ep.send("main", bytes([tag % 256]) * 8000, tag)
        tag % 3 or ep.recv()  # so that the ring never fills
    """

    def take(timeout):
        message, tag = ep.recv("echo", timeout=timeout), next(tags)
        assert (message.tag, message.data) == (tag, bytes([tag % 256]) * 8000)
        if tag % 3 == 0:
            with contextlib.suppress(nodefabric.PeerLost):
                ep.send("echo", b"")

    with Program(node, ECHO + code) as echo:
        acquaint_with_echo(ep)
        for _ in range(10):
            for _ in range(7):
                take(60)
            with stopped(echo), pytest.raises(TimeoutError):
                while True:
                    take(0)
        take(60)
        echo.kill()
        with pytest.raises(nodefabric.PeerLost):
            while True:
                take(60)
    assert node.status()["direct"]["messages"] > 70


def test_a_sender_learns_of_a_killed_receiver_and_of_what_it_left_in_the_ring(node, opened):
    ep = opened("main")
    with Program(node, ECHO + "    hang()") as echo:
        acquaint_with_echo(ep)
        ep.send("echo", b"unread")
        sending = ep.isend("echo", bytes(100 * KIB))
        echo.kill()
        with pytest.raises(nodefabric.PeerLost):
            sending.wait()
    with pytest.raises(nodefabric.PeerLost, match="were discarded"):
        ep.flush()


def test_a_posted_receive_takes_a_large_message_while_its_program_computes(node, opened):
    ep = opened("main")
    with Program(node, ECHO + "    posted = ep.irecv()\n    say('posted')\n    hang()") as echo:
        acquaint_with_echo(ep)
        assert echo.says() == "posted"
        ep.send("echo", bytes(500 * KIB), timeout=60)


async def test_a_sleeping_task_is_woken(node):
    async with nodefabric.open(socket=node.socket) as one, nodefabric.open(socket=node.socket) as other:
        for tag in range(100):
            waiting = asyncio.create_task(other.recv())
            await asyncio.sleep(0)
            await one.send(other.address, bytes(100 * KIB * (tag % 2)), tag)
            assert (await waiting).tag == tag
    assert node.status()["direct"]["messages"] > 30


def test_a_corrupt_ring_ends_its_writer_and_nobody_else(node, opened):
    ep, bystander = opened("main"), opened()
    with Program(node, ECHO + "    say('ready')\n    hang()") as echo:
        acquaint_with_echo(ep)
        assert echo.says() == "ready"
        acquaint(ep, bystander)
        inode = pools_of(node.pid)[0].split()[4]  # endpoints of earlier tests may still map other pools
        ours = next(line for line in pools_of(os.getpid()) if line.split()[4] == inode)
        start = int(ours.partition("-")[0], 16)
        ctypes.c_int64.from_address(start + 36 * KIB).value += 1 << 30  # the tail of the echo's ring
        with pytest.raises(nodefabric.PeerLost, match='a corrupt record to "main"'):
            ep.recv("echo", timeout=60)
        acquaint(ep, bystander)


def test_past_the_cap_pairs_use_the_daemon_and_nothing_is_left_behind(cluster):
    (node,) = cluster.start("a", direct_rings=2)
    with contextlib.ExitStack() as stack:
        hub, *others = (stack.enter_context(nodefabric.sync.open(socket=node.socket)) for _ in range(6))
        for other in others:
            acquaint(hub, other)
        assert node.status()["direct"]["rings"] == 2 + len(others)
        assert len(pools_of(node.pid)) == 1
    until(lambda: not pools_of(node.pid))
    assert node.status()["direct"]["rings"] == 0


def test_departed_senders_leave_room_for_rings_though_their_messages_are_unread(cluster):
    (node,) = cluster.start("a", direct_rings=2)
    with nodefabric.sync.open(socket=node.socket) as server:
        for visit in range(1, 5):
            with nodefabric.sync.open(socket=node.socket) as client:
                for _ in range(40):
                    client.send(server.address, b"")
                    client.flush(), server.recv(tag=0)
                client.send(server.address, b"unread", 1)
                assert node.status()["direct"]["rings"] == visit
            until(lambda: len(node.status()["endpoints"]) == 1)


def test_pairs_of_a_user_who_is_short_of_memory_use_the_daemon(cluster):
    (node,) = cluster.start("a", memory_per_user="64MiB")
    with contextlib.ExitStack() as stack:
        one, other, third = (stack.enter_context(nodefabric.sync.open(socket=node.socket)) for _ in range(3))
        acquaint(one, other)
        held = third.alloc(32 << 20)
        acquaint(one, third)
        assert node.status()["direct"]["rings"] == 2
        del held


SANDBOXED = """
    import ctypes, random

    ep.send("main", random.Random(0).randbytes(1 << 20))
    ep.recv()
    # Its secret's page is the one mapping that no child inherits.
    lines = open("/proc/self/smaps").read().split("VmFlags:")
    (page,) = [each for each, flags in zip(lines, lines[1:]) if " dc " in flags.partition("\\n")[0]]
    start = int(page.splitlines()[1].partition("-")[0], 16)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), 1, 0)
    for tag in range(3):
        ep.isend("main", random.Random(tag).randbytes(1 << 20), tag)
    ep.send("main", b"last", 3)
    ep.close() if os.environ["THEN"] == "closes" else hang()
"""


@pytest.mark.parametrize("then", ["waits", "closes"])
def test_messages_that_cannot_be_read_from_their_sender_come_through_the_daemon(node, opened, then):
    ep, room = opened("main"), bytearray(1 << 20)
    with Program(node, ECHO + SANDBOXED, THEN=then):
        acquaint_with_echo(ep)
        ep.recv(), ep.send("echo", b""), ep.probe(tag=3, timeout=30)
        if then == "closes":
            ep.lost("echo", timeout=30)
        assert ep.recv_into(room, timeout=30).tag == 0 and room == random.Random(0).randbytes(1 << 20)
        with pytest.raises(nodefabric.Truncated):
            ep.recv_into(bytearray(8), timeout=30)
        assert ep.recv(timeout=30).data == random.Random(2).randbytes(1 << 20)
        assert ep.recv(timeout=30).data == b"last"


HEIR = """
    from pathlib import Path

    data, (readable, writable) = bytearray(b"A" * (1 << 20)), os.pipe()
    def inherit():
        os.read(readable, 1)
        data[:] = b"B" * len(data)
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(sender - 1))
        if not os.fork():
            assert os.getpid() == sender
            os.kill(receiver, signal.SIGCONT)
        hang()

    if not (receiver := os.fork()):
        ep, room = nodefabric.sync.open("receiver"), bytearray(len(data))
        for _ in range(6):
            ep.recv(), ep.send("sender", b"")
        posted = ep.irecv_into(room, "sender")
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            posted.wait(30)
        except nodefabric.PeerLost:
            say("lost", set(room))
        os._exit(0)
    stopped, tell = os.pipe()
    if not (sender := os.fork()):
        ep, sender = nodefabric.sync.open("sender"), os.getpid()
        for _ in range(6):
            ep.send("receiver", data), ep.recv()
        if os.environ["HEIR"] == "descendant" and not os.fork():
            inherit()
        os.read(stopped, 1), ep.isend("receiver", data), os._exit(0)
    if os.environ["HEIR"] == "sibling" and not os.fork():
        inherit()
    os.waitid(os.P_PID, receiver, os.WSTOPPED), os.write(tell, b"x"), os.waitpid(sender, 0)
    os.write(writable, b"x"), os.waitpid(receiver, 0)
"""


@pytest.mark.netns
@pytest.mark.parametrize("heir", ["sibling", "descendant"])
def test_a_process_that_gets_a_dead_senders_pid_is_not_read(node, heir):
    own_pids = "unshare", "--pid", "--mount-proc", "--kill-child"
    with Program(node, HEIR, own_pids, HEIR=heir) as family:
        assert family.says() == "lost {0}"
