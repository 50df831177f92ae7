"""The daemon's two ends of a ring, against each other."""

import random

import pytest

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_INLINE
from fabric_core.native.memory import borrow, zeroed
from fabric_core.ring.layout import HEAD, RING_SIZE, TAIL
from fabric_core.ring.records import OFFER, SEND
from fabric_core.ring.ring import RingReader, RingWriter

BASE = 4096


class Ring:
    def __init__(self):
        self.memory = zeroed(BASE + RING_SIZE)
        self.writer, self.reader = RingWriter(self.memory, 0, BASE), RingReader(self.memory, 0, BASE)

    def put(self, kind, number, payload=b""):
        record = self.writer.start(kind, 0, number)
        record.tag = number
        record.carry(borrow(payload), 0, len(payload))
        self.writer.put()

    def take(self, count=1 << 30):
        """It moves the overflow on only when the writer has asked for room, as a daemon would."""
        taken = []
        while len(taken) < count and (record := self.reader.next()) is not None:
            taken.append((record.kind, record.tag, record.memory.read(record.start, record.length)))
            if self.reader.release():
                self.writer.retry()
        return taken

    def fill(self):
        while not self.writer.overflow:
            self.put(SEND, 0)


@pytest.fixture
def ring():
    return Ring()


@pytest.mark.parametrize("seed", range(5))
def test_records_keep_their_order_through_wraps_and_overflows(ring, seed):
    chance, written, taken = random.Random(seed), [], []
    for number in range(600):
        size = chance.choice((0, 1, 7, 8, chance.randrange(5000), MAX_INLINE))
        written.append((chance.choice((SEND, OFFER)), number, chance.randbytes(size)))
        ring.put(*written[-1])
        taken += ring.take(chance.choice((0,) * 20 + (25,)))
    assert taken + ring.take() == written


def test_offer_is_retracted_only_while_it_is_in_the_overflow(ring):
    ring.put(OFFER, 1)
    ring.fill()
    for number in range(3, 4000, 2):
        ring.put(OFFER, number)
    kept = [1, 3, 2001, 3999]
    assert all(ring.writer.retract(number) for number in range(3, 4000, 2) if number not in kept)
    assert not any(ring.writer.retract(number) for number in (1, 4, 5, 4001))
    assert sum(block.memory.size for block in ring.writer.overflow[:-1]) < 1000
    assert [number for kind, number, _ in ring.take() if kind == OFFER] == kept


def test_record_that_is_unread_comes_again_even_behind_a_wrap(ring):
    for number in range(10):
        ring.put(SEND, number, bytes(50_001))
        assert ring.reader.next().tag == number
        ring.reader.unread()
        assert ring.take() == [(SEND, number, bytes(50_001))]


def test_sleeper_is_woken_once_and_never_sleeps_on_a_record(ring):
    assert ring.reader.mark_asleep()
    ring.put(SEND, 1)
    assert ring.writer.take_sleeper() and not ring.writer.take_sleeper()
    assert not ring.reader.mark_asleep()


@pytest.mark.parametrize(
    ("at", "word"),
    [(TAIL, 8), (TAIL, RING_SIZE + 64), (BASE, SEND | (MAX_INLINE + 1) << 32), (BASE + 24, -1)],
)
def test_reader_refuses_a_spoilt_ring(ring, at, word):
    ring.put(SEND, 1)
    ring.memory.put(at, word)
    with pytest.raises(ProtocolError, match="corrupt"):
        ring.reader.next()


def test_writer_does_not_follow_a_head_that_is_past_its_tail(ring):
    ring.fill()
    ring.memory.put(HEAD, 2 * RING_SIZE)
    assert not ring.writer.retry() and ring.writer.corrupt
