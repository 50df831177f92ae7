"""What someone on the path of a direct link can see and do, and who is lent one."""

import pytest

from harness.daemons import PATIENCE, until
from harness.links import Partner, bytes_received, descriptors, lent, link, ping_pong, sever, stopped
from harness.programs import Program, as_user
from harness.relays import Relays

TAG = 0x1122334455667788
PAYLOAD = b"a payload that nobody else may read. "
ALICE = 61001

pytestmark = pytest.mark.slow


def failures(*daemons):
    return sum(daemon.status()["rails"][0]["auth_failures"] for daemon in daemons)


@pytest.fixture
def path(cluster, request):
    with Relays(cluster, "tcp", getattr(request, "param", "required")) as relays:
        relays.daemons = relays.a, relays.b
        yield relays


@pytest.mark.parametrize(("path", "plain"), [("off", True), ("required", False)], indirect=["path"])
def test_a_capture_holds_payload_and_tag_only_if_the_link_is_plain(path, opener, plain):
    one, other = map(opener, path.daemons)
    link(path.daemons, one, other)
    with stopped(*path.daemons):
        path.seen.clear()
        for copies in 1, 300, 30_000:
            sending = one.isend(other.address, PAYLOAD * copies, TAG)
            assert bytes(other.recv(timeout=PATIENCE).data) == PAYLOAD * copies
            sending.wait(PATIENCE)
        capture = b"".join(path.seen)
    assert len(capture) > len(PAYLOAD) * 30_000
    assert [secret in capture for secret in (PAYLOAD, TAG.to_bytes(8, "little"))] == [plain] * 2


def test_a_forged_record_is_never_delivered_and_is_counted(path, opener):
    def flip(unit):
        return [unit[:1000] + bytes([unit[1000] ^ 4]) + unit[1001:]], []

    faults = [
        flip,
        lambda unit: ([unit[:-1], unit], []),  # cut
        lambda unit: ([unit, unit], []),  # repeated
        lambda unit: ([unit], [unit]),  # reflected
    ]
    due = []
    path.meddle = lambda unit: due.pop()(unit) if due and len(unit) > 2000 else ([unit], [])
    for fault in faults:
        one, other = map(opener, path.daemons)
        for data, buffer in (PAYLOAD * 100, other.alloc(1 << 20)), (PAYLOAD * 9000, bytearray(1 << 20)):
            link(path.daemons, one, other)
            before = failures(*path.daemons)
            with stopped(*path.daemons):  # so the record is a direct link's
                due.append(fault)
                receiving, sending = other.irecv_into(buffer), one.isend(other.address, data)
                until(lambda: not due)
            assert receiving.wait(PATIENCE).size == len(data) and bytes(buffer[: len(data)]) == data
            sending.wait(PATIENCE)
            until(lambda before=before: failures(*path.daemons) == before + 1)
            ping_pong(one, other)
            assert other.probe(wait=False) is None and one.probe(wait=False) is None
    assert "a record on it was not authentic" in path.b.log()


def test_no_keystream_is_used_twice_by_any_loan_direction_or_trunk(path, opener):
    """Zeros are sealed as the keystream itself, so a repeated key and nonce would show as equal blocks."""
    for _ in range(2):
        one, other = map(opener, path.daemons)
        for _ in range(2):
            link(path.daemons, one, other)
            with stopped(*path.daemons):
                for sender, receiver in ((one, other), (other, one)) * 20:
                    sender.send(receiver.address, bytes(200))
                    receiver.recv(timeout=PATIENCE)
            assert sever(path.a)
    sealed = [unit for unit in path.seen if int.from_bytes(unit[:8], "little") == len(unit) - 8]
    # The upper half of each word of a header is zeros too.
    prints = [b"".join(unit[at + 4 : at + 8] for at in (8, 16, 24)) for unit in sealed]
    assert len(set(prints)) == len(prints) > 4 * 40


def test_a_forked_child_cannot_use_its_parent_s_links_and_does_not_end_them(nodes, opener):
    a, b = nodes
    ep = opener(a)
    code = """
    input()
    if not os.fork():
        try:
            ep.send(peer, b"from the child")
        except nodefabric.FabricError:
            say("refused")
        sys.exit()
    os.wait()
    say("reaped")
    while True:
        ep.send(peer, ep.recv().data)
    """
    with Partner(b, code, ep, a) as partner:
        links, before = lent(a), bytes_received(a)
        with stopped(a, b):
            partner.go_on()
            assert (partner.says(), partner.says()) == ("refused", "reaped")
            ep.send(partner.address, b"from the parent")
            assert ep.recv(timeout=PATIENCE).data == b"from the parent"
        assert bytes_received(a) > before and lent(a) == links and failures(a, b) == 0


def test_an_unprivileged_client_is_lent_links_only_in_the_daemon_s_network_namespace(testbed):
    a, b = testbed.start("a", "b")
    code = """
    ep = nodefabric.sync.open()
    say(ep.address)
    for peer in sys.stdin:
        for _ in range(100):
            ep.send(peer.strip(), b"")
            ep.recv()
        say("done")
    """

    def talk(*programs):
        for program, other in programs, programs[::-1]:
            print(addresses[other], file=program.stdin, flush=True)
        assert [program.says() for program in programs] == ["done"] * 2

    def shared_with_a(program):
        return len({*descriptors(program.pid).values()} & {*descriptors(a.pid).values()})

    with (
        Program(a, code, [*testbed.host("a").prefix, *as_user(ALICE)]) as inside,
        Program(a, code, [*testbed.host("sandbox").prefix, *as_user(ALICE)]) as outside,
        Program(b, code, [*testbed.host("b").prefix, *as_user(ALICE)]) as far,
    ):
        addresses = {program: program.says() for program in (inside, outside, far)}
        before = shared_with_a(outside), shared_with_a(inside)
        until(lambda: talk(outside, far) or talk(inside, far) or a.status()["direct"]["link_messages"] > 300)
        assert lent(a) == lent(b) == 1
        assert shared_with_a(outside) == before[0] and shared_with_a(inside) > before[1]
