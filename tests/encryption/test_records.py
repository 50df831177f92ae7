"""Records and sealed datagrams, with no I/O: what is not authentic changes nothing."""

import contextlib
import itertools
import random
from collections import Counter

import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import TAG, WORD
from fabric_core.crypto.keyring import Keyring
from fabric_core.datagram.constants import CLOSE, PREFIX, RESET, STREAM
from fabric_core.errors import NotAuthentic
from fabric_core.limits import KIB, MAX_CHUNK, MAX_INLINE, MIB, MILLISECOND, SECOND
from fabric_core.native.memory import allocate, borrow
from fabric_core.rc.constants import LOAN, LOANS
from fabric_core.wire import proofs
from fabric_core.wire.header import CHUNK
from harness.datagrams import Net
from harness.late_rc import Bench
from harness.records import Receiver, sealed, sessions
from simulation import scenes


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def test_frames_of_every_size_arrive_however_the_stream_is_cut():
    chance = random.Random(0)
    ours, theirs = sessions(chance)
    payloads = [chance.randbytes(size) for size in (0, 1, 8 * KIB, 8 * KIB + 1, MAX_INLINE) * 8]
    stream, receiver = b"".join(sealed(ours, *payloads)), Receiver(theirs)
    cuts = sorted({0, len(stream), *range(200), *(chance.randrange(len(stream)) for _ in range(5))})
    receiver.feed(*(stream[start:end] for start, end in itertools.pairwise(cuts)))
    assert receiver.payloads == payloads


def test_no_flipped_bit_of_a_record_goes_unnoticed():
    for bit in range(8 * len(sealed(sessions(random.Random(0))[0], b"payload")[0])):
        keyring = Keyring([], None)
        ours, theirs = sessions(random.Random(0), keyring)
        first, *rest = sealed(ours, b"payload", bytes(MAX_INLINE))
        receiver = Receiver(theirs)
        with pytest.raises(NotAuthentic):
            receiver.feed(flipped(first, bit), *rest)
        assert (receiver.payloads, keyring.failures) == ([], 1)


@pytest.mark.parametrize("fault", ["flipped", "cut", "dropped", "repeated", "reflected", "reordered"])
def test_bad_record_in_a_chunk_writes_nothing_to_its_destination(fault):
    chance = random.Random(0)
    ours, theirs = sessions(chance)
    content = chance.randbytes(MAX_CHUNK)
    header, first, second, third, *rest = sealed(ours, content, kind=CHUNK)
    instead = {
        "flipped": [flipped(second, 999), third],
        "cut": [second[:-1], third],
        "dropped": [third],
        "repeated": [first, second, third],
        "reflected": [sealed(theirs, content, kind=CHUNK)[2], third],
        "reordered": [third, second],
    }
    receiver = Receiver(theirs, MAX_CHUNK)
    receiver.feed(header, first)
    good = bytes(receiver.memory)
    with pytest.raises(NotAuthentic):
        receiver.feed(*instead[fault], *rest)
    assert not receiver.payloads and bytes(receiver.memory) == good
    assert good[:1000] == content[:1000]


def test_no_flipped_bit_of_a_datagram_is_delivered_or_harms_its_link():
    net = Net(encrypted=True)
    a, b = net.joined_pair()
    net.run_for(10 * MILLISECOND)
    held = []
    net.intercept = lambda source, target, data: held.append(data) or True
    a.send("b", [b"payload"])
    net.run_for(1)
    (true,) = held
    for bit in range(8 * len(true)):
        net.deliver("a", "b", flipped(true, bit))
    for size in range(len(true)):
        net.deliver("a", "b", true[:size])
    assert b.contact("a").received == [] and b.keyring.failures >= 9 * (len(true) - PREFIX)
    net.deliver("a", "b", true)
    assert b.contact("a").received == [b"payload"]


def test_repeated_datagram_draws_no_answer():
    net = Net(encrypted=True)
    seen = []
    net.intercept = lambda *datagram: seen.append(datagram)
    a, _ = net.joined_pair()
    a.send("b", [bytes(50 * KIB)])
    net.run_for(50 * MILLISECOND)
    recorded, seen[:] = [each for each in seen if each[2][2] <= CLOSE], []
    for datagram in recorded:
        net.deliver(*datagram)
    net.run_for(10 * MILLISECOND)
    assert len(recorded) > 40 and not seen


@pytest.mark.parametrize("report", ["close", "bounce"])
@pytest.mark.parametrize("true", [False, True])
def test_report_that_nothing_proves_ends_a_link_only_if_the_peer_is_silent(report, true):
    net = Net(encrypted=True)
    last = {}
    net.intercept = lambda source, target, data: last.update({source: data})
    a, b = net.joined_pair()
    net.run_for(10 * MILLISECOND)
    if true:
        del net.stations["b"]
    if report == "close":
        net.deliver("b", "a", last["b"][:2] + bytes([CLOSE]) + last["b"][3:PREFIX])
    else:
        assert last["a"][2] == STREAM
        a.hub.bounced(borrow(last["a"]), 0, PREFIX, RESET)
    net.run_for(SECOND // 2)
    assert a.contact("b").failures == [RESET] * true and not b.contact("a").failures


def test_sealed_close_ends_a_link_at_once():
    net = Net(encrypted=True)
    a, b = net.joined_pair()
    b.links("a")[0].fail("it is stopping")
    net.run_for(MILLISECOND)
    assert a.contact("b").failures == ["closed by the peer: it is stopping"]


def test_encrypted_rc_link_lends_no_memory_and_reads_none():
    bench = Bench(encrypted=True)
    number, content = bench.transfer(bench.a, bench.b, 4 * MIB)
    sent = [bench.message(bench.a, size) for size in (0, 100, MAX_INLINE)]
    bench.run(lambda: bench.b.transfers and len(bench.b.messages) == len(sent))
    assert (bench.b.transfers[number], bench.b.messages) == (content, sent)
    assert not bench.a.pins.made + bench.b.pins.made
    loan = LOANS.to_bytes(WORD, "little") + bytes([CHUNK]).ljust(LOAN, b"\0")
    with pytest.raises(NotAuthentic):
        bench.b.trunk.links[0].receive(borrow(loan), 0, len(loan))


@pytest.mark.slow
def test_no_key_seals_for_two_links_across_failures_and_restarts(monkeypatch):
    uses, trace = Counter(), []

    def watched(sending, receiving, keyring):
        uses[sending] += 1
        return Session(sending, receiving, keyring)

    monkeypatch.setattr(proofs, "Session", watched)
    for seed in range(30):
        scenes.story(seed, trace.append)
    assert any("is saved" in line for line in trace)
    assert len(uses) > 30 and set(uses.values()) == {1}


def test_no_nonce_is_used_twice_across_resends_and_key_changes(monkeypatch):
    """Another library opens each datagram, so the counter that it shows is the nonce that sealed it."""
    keys, sent = [], []
    monkeypatch.setattr(proofs, "Session", lambda *given: keys.append(given[0]) or Session(*given))
    net = Net(encrypted=True, loss=0.2)
    a, b = net.joined_pair(lifetime=100)
    net.intercept = lambda source, target, data: source == "a" and data[2] == STREAM and sent.append(data)
    a.send("b", [bytes(MAX_INLINE)] * 10)
    net.run_until(lambda: len(b.contact("a").received) == 10)
    counters = [int.from_bytes(data[-WORD:], "little") for data in sent]
    assert a.links("b")[0].resent and len(set(counters)) == len(counters) > 300

    def opens(key, counter, data):
        for _ in range(counter // 100):
            key = AESGCM(key).encrypt(bytes(4) + b"\xff" * 8, bytes(32), None)[:32]
        with contextlib.suppress(InvalidTag):
            return AESGCM(key).decrypt(counter.to_bytes(12), data[PREFIX:-WORD], data[:PREFIX]) is not None

    assert all(any(opens(key, *each) for key in keys) for each in zip(counters, sent, strict=True))


@pytest.mark.parametrize("counter", [-1, -(1 << 63), 14, (1 << 63) - 1])
def test_counter_far_from_the_present_key_opens_nothing_and_changes_nothing(counter):
    ours, theirs = sessions(random.Random(0))
    tag, nothing = allocate(TAG), allocate(0)
    ours.seal(tag, 0, nothing, 0, 0, None)
    assert not theirs.open(counter, nothing, 0, tag, 0, TAG, None)
    assert theirs.open_record(nothing, 0, tag, 0, TAG)
