import pytest

from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MAX_INLINE, MIB
from fabric_core.native.memory import allocate, borrow, zeroed
from fabric_core.rc.constants import BUSY, GREETING, LOAN, LOANS, MAX_LOANS, RECALLED, SEND_SIZE, STREAM, WORD
from fabric_core.rc.demand import Demand, prefer_pairs
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import new_frame
from fabric_core.wire.header import CHUNK, HEADER, MESSAGE, NOTE, OFFER
from harness.late_rc import SCRIBBLE, Bench

PLENTY = 1 << 40


def nothing_touched_what_was_handed_over(bench):
    return all(set(buffer) == {SCRIBBLE} for end in bench.ends for buffer in end.handed_over)


@pytest.mark.parametrize("inline_limit", [0, 96, 220])
def test_send_buffers_are_not_reused_while_the_nic_may_read_them(inline_limit):
    bench = Bench(inline_limit=inline_limit)
    edges = [
        max(limit - WORD - HEADER + step, 0) for limit in (inline_limit, SEND_SIZE) for step in (-1, 0, 1)
    ]
    sent = []
    for size in [0, *edges, MAX_INLINE] * 30:
        sent.append(bench.message(bench.a, size))
        bench.step()
    bench.run(lambda: len(bench.b.messages) == len(sent))
    assert bench.b.messages == sent


@pytest.mark.parametrize(
    ("memlocks", "is_read"), [((PLENTY, PLENTY), True), ((0, PLENTY), False), ((PLENTY, 0), False)]
)
def test_bulk_is_read_in_place_or_copied_when_either_end_cannot_lock_memory(memlocks, is_read):
    bench = Bench(memlocks=memlocks)
    number, content = bench.transfer(bench.a, bench.b, 4 * MIB)
    bench.run(lambda: bench.b.transfers and not bench.a.trunk.links[0].unacknowledged.count)
    assert bench.b.transfers[number] == content
    assert (bench.b.trunk.links[0].read_bytes > 3 * MIB) == is_read


@pytest.mark.parametrize("seed", range(8))
def test_stalls_cuts_and_cancels_lose_nothing_and_leave_no_late_write(seed):
    bench = Bench(
        seed, links=2, memlocks=[(PLENTY, PLENTY), (PLENTY, 100 * KIB), (100 * KIB, PLENTY)][seed % 3]
    )
    chance = bench.random
    messages, transfers = {end: [] for end in bench.ends}, {end: {} for end in bench.ends}
    for _ in range(150):
        source, target = chance.sample(bench.ends, 2)
        messages[target].append(bench.message(source, chance.choice((0, 100, 9000))))
        number, content = bench.transfer(source, target, chance.choice((1, 20 * KIB, 150 * KIB)))
        transfers[target][number] = content
        bench.step(chance.choice((50, 20_000)))
        pair, fault = chance.choice(chance.choice(bench.cables)), chance.random()
        if fault < 0.04:
            pair.stalled_until = bench.progress.now() + 400_000
        elif fault < 0.06:
            pair.link.fail("cut")
        elif fault < 0.1 and target.awaited:
            target.trunk.stop_landings()
            del transfers[target][cancelled := chance.choice(list(target.awaited))]
            target.hand_over(cancelled)
    bench.run(lambda: all(end.messages == messages[end] and not end.awaited for end in bench.ends))
    bench.run(lambda: not any(link.unacknowledged.count for end in bench.ends for link in end.trunk.links))
    assert [end.transfers for end in bench.ends] == list(transfers.values())
    assert nothing_touched_what_was_handed_over(bench)
    for end in bench.ends:
        end.pins.shed()
        assert not end.domain.keys


def test_an_unfinished_read_is_stopped_before_its_memory_is_handed_over():
    bench = Bench()
    number, _ = bench.transfer(bench.a, bench.b, 1 * MIB)
    (link,) = bench.b.trunk.links
    bench.run(lambda: link.landings)
    bench.b.trunk.stop_landings()
    bench.b.hand_over(number)
    after = bench.message(bench.a, 8)
    bench.run(lambda: bench.b.messages == [after])
    assert link.failure == RECALLED
    assert nothing_touched_what_was_handed_over(bench)


def test_a_read_that_another_link_overtakes_is_stopped():
    bench = Bench(links=2)
    bench.run(lambda: not any(link.unacknowledged.count for end in bench.ends for link in end.trunk.links))
    readers = [reader for _, reader in bench.cables]
    for reader in readers:
        reader.stalled_until = PLENTY
    number, content = bench.transfer(bench.a, bench.b, 32 * KIB)
    bench.run(lambda: any(reader.link.landings for reader in readers))
    fast, slow = sorted(readers, key=lambda reader: reader.link.landings)
    fast.stalled_until = 0
    bench.run(lambda: bench.b.transfers)
    assert (bench.b.transfers[number], slow.link.failure) == (content, RECALLED)


def test_the_daemons_heap_is_never_registered():
    bench = Bench()
    chunk = new_frame(CHUNK, 0, 0)
    chunk.carry(zeroed(MIB), 0, MIB)
    bench.b.awaited[0] = [b"", allocate(MIB), MIB + 1]
    bench.a.trunk.send(bench.a.lane, chunk)
    bench.run(lambda: bench.b.awaited[0][2] == 1)
    assert bench.a.pins.made == bench.b.pins.made == 0


def loans(kind=CHUNK, count=1, address=4096, key=1):
    send = zeroed(WORD + count * LOAN)
    send.put(0, LOANS)
    for at in range(WORD, send.size, LOAN):
        frame = new_frame(kind, 0, 0)
        frame.length = 100
        frame.encode(send, at)
        send.put(at + HEADER, address)
        send.put(at + HEADER + WORD, key)
    return bytes(send)


@pytest.mark.parametrize(
    "send",
    [
        b"",
        STREAM.to_bytes(WORD, "little"),
        GREETING.to_bytes(WORD, "little") + b"late",
        STREAM.to_bytes(WORD, "little") + b"\xff" * HEADER,
        loans()[:-1],
        loans(kind=MESSAGE),
        loans(address=-1),
        loans(key=1 << 32),
        loans(count=MAX_LOANS + 1),
    ],
    ids=lambda send: str(len(send)),
)
def test_a_malformed_send_is_a_protocol_error(send):
    with pytest.raises(ProtocolError):
        Bench().b.trunk.links[0].receive(borrow(send), 0, len(send))


@pytest.mark.parametrize(
    ("kind", "size", "count", "pause", "priority", "wanted"),
    [
        (MESSAGE, 0, 1000, 100, 1, 1),
        (MESSAGE, 0, 1000, 100_000, 1, 0),
        (MESSAGE, 0, 1000, 100, 0, 0),
        (OFFER, BUSY, 1, 0, 2, 1),
        (NOTE, 0, 1000, 100, 1, 0),
    ],
    ids=["busy", "quiet", "on a better link", "bulk", "only the daemons talk"],
)
def test_a_pair_is_wanted_only_for_a_busy_peer(kind, size, count, pause, priority, wanted):
    calls = []
    demand = Demand(1, BUSY, lambda: calls.append(None))
    frame = new_frame(kind, 0, 0)
    frame.size = size
    for number in range(count):
        demand.count(frame, Link("r", "ud", 0, priority), number * pause)
    assert len(calls) == wanted


def test_ud_stands_by_only_for_a_pair_of_its_own_priority():
    links = [Link("r", kind, 0, priority) for kind, priority in [("ud", 0), ("ud", 1), ("tcp", 0), ("rc", 0)]]
    prefer_pairs(links)
    assert [link.standby for link in links] == [True, False, False, False]
    prefer_pairs(links[:-1])
    assert not links[0].standby
