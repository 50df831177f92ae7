"""What someone on the path between two daemons can see and do."""

import random

import psutil
import pytest

import nodefabric.sync
from harness.ctl import fabricctl
from harness.daemons import until
from harness.relays import Relays
from harness.streams import CheckedStream

TAG = 0x1122334455667788
PAYLOAD = b"a payload that nobody else may read. "

pytestmark = pytest.mark.slow


def failures(*daemons):
    return sum(daemon.status()["rails"][0]["auth_failures"] for daemon in daemons)


@pytest.mark.parametrize("kind", ["tcp", "udp"])
@pytest.mark.parametrize("encryption", ["off", "required"])
def test_capture_holds_payload_tag_and_names_only_if_the_link_is_plain(cluster, kind, encryption):
    with (
        Relays(cluster, kind, encryption) as path,
        nodefabric.sync.open("secret-sender", socket=path.a.socket) as sender,
        nodefabric.sync.open("secret-receiver", socket=path.b.socket) as receiver,
    ):
        for copies in (1, 300, 30_000):
            sent = sender.isend(receiver.address, PAYLOAD * copies, tag=TAG)
            assert receiver.recv().data == PAYLOAD * copies
            sent.wait()
        capture = b"".join(path.seen)
        encrypted = [link["encrypted"] for link in path.a.peer("b")["links"]]
        shown = fabricctl("status", "--socket", path.a.socket).stdout
    assert len(capture) > len(PAYLOAD) * 30_000
    secrets = PAYLOAD, TAG.to_bytes(8, "little"), b"secret-sender", b"secret-receiver"
    assert [secret in capture for secret in secrets] == [encryption == "off"] * 4
    assert encrypted == [encryption != "off"] and (" yes " in shown) == (encryption != "off")
    loaded = any("cryptography" in part.path for part in psutil.Process(path.a.pid).memory_maps())
    assert loaded == (encryption != "off"), "a plain daemon does not pay for the import"


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_stream_arrives_whole_whatever_is_done_to_its_records(cluster, kind):
    chance, held = random.Random(0), []

    def flip(unit):
        at = chance.randrange(16, len(unit))
        return [unit[:at] + bytes([unit[at] ^ 4]) + unit[at + 1 :]], []

    faults = {
        "flipped": flip,
        "cut": lambda unit: ([unit[:-1], unit], []),
        "repeated": lambda unit: ([unit, unit], []),
        "reflected": lambda unit: ([unit], [unit]),
        "reordered": lambda unit: held.append(unit) or ([], []),
    }
    due = []

    def meddle(unit):
        if len(unit) > 500 and held:
            return [unit, held.pop()], []
        return due.pop()(unit) if due and len(unit) > 500 else ([unit], [])

    with Relays(cluster, kind, "required") as path, CheckedStream(path.a, path.b, window=4) as stream:
        path.meddle = meddle
        for name, fault in faults.items():
            before = failures(path.a, path.b)
            due.append(fault)
            until(lambda: not due and not held)
            stream.advance(20)
            # A datagram may be repeated or overtaken in good faith, and a reflected one finds no link.
            if kind == "tcp" or name in ("flipped", "cut"):
                until(lambda n=before: failures(path.a, path.b) > n)


def test_required_refuses_a_plain_peer_and_both_say_why(cluster):
    a, b = cluster.make("a", "b", encryption="required")
    b.configure(b.config_text.replace('"required"', '"off"'))
    a.start(wait=False)
    b.start()
    why = 'node "a" requires encryption, and node "b" has encryption = "off"'
    until(lambda: why in b.peer("a")["reason"] and why in a.wait_ready().peer("b")["reason"])
    assert a.peer("b")["state"] == "down"


def test_rail_that_is_refused_hides_no_other(cluster):
    a, b = cluster.make("a", "b", rails=2, encryption="required")
    b.configure(b.config_text.replace('name = "r0"', 'name = "r0"\nencryption = "off"'))
    a.start(wait=False)
    b.start()
    until(lambda: [link["encrypted"] for link in b.peer("a")["links"]] == [False, True])
    until(lambda: "requires encryption" in b.peer("a")["links"][0]["reason"])


def test_links_beyond_loopback_are_encrypted_by_default_and_doctor_warns_of_one_that_is_not(testbed):
    a, b = testbed.start("a", "b", rails=2, kind=["tcp", "udp"])
    assert [link["encrypted"] for link in a.peer("b")["links"]] == [True, True]
    assert "not encrypted" not in fabricctl("doctor", "--socket", a.socket).stdout
    b.configure('encryption = "off"\n' + b.config_text)
    assert fabricctl("restart", "--socket", b.socket).returncode == 0
    until(lambda: a.peer("b")["state"] == "up")
    assert fabricctl("doctor", "--socket", a.socket).stdout.count("is not encrypted to b") == 2
