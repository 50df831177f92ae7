"""Which frame leaves next, and on which link."""

import pytest

from fabric_core.limits import KIB, MIB, MILLISECOND, SECOND
from fabric_core.native.memory import allocate
from fabric_core.trunk.constants import SMALL, WINDOW
from fabric_core.trunk.link import Link
from fabric_core.trunk.scheduler import Lane, Meter, Scheduler
from fabric_core.wire.frames import Owner, new_frame
from fabric_core.wire.header import CHUNK, MESSAGE, PING

NOW = 10 * SECOND
FIRST = 100
PAYLOAD = allocate(8 * MIB)


class Recording(Link):
    """Its gauge stays as the test sets it. `rate` is in bytes a microsecond."""

    def __init__(self, priority=0, rate=1000, window=MIB, rtt=100):
        super().__init__("r0", "tcp", 0, priority)
        self.gauge.rate, self.gauge.window, self.gauge.chunk = rate, window, 32 * KIB
        self.gauge.rtt = self.gauge.floor = rtt
        self.frames = []

    def write(self, frame):
        self.frames.append(frame)

    def carried(self):
        return sum(frame.length for frame in self.frames)


def frame_of(length, source=1):
    frame = new_frame(CHUNK if length > SMALL else MESSAGE, source, 2)
    frame.carry(PAYLOAD, 0, length)
    return frame


def queue(scheduler, *frames):
    lane = Lane()
    for frame in frames:
        scheduler.queue(lane, frame)
    return list(frames)


def send(scheduler, *frames, now=NOW):
    queue(scheduler, *frames)
    scheduler.run(now)
    return list(frames)


def test_lanes_take_turns_and_each_keeps_its_order():
    scheduler = Scheduler([link := Recording()], FIRST)
    long = queue(scheduler, frame_of(8), frame_of(8), frame_of(8))
    short = send(scheduler, frame_of(8))
    assert link.frames == [long[0], short[0], long[1], long[2]]


def test_ordered_frames_and_chunks_are_numbered_apart():
    scheduler = Scheduler([link := Recording()], FIRST)
    send(scheduler, frame_of(8), frame_of(4 * KIB), frame_of(8), frame_of(4 * KIB))
    assert [frame.seq - FIRST for frame in link.frames] == [0, 0, 1, 1]


def test_a_large_chunk_is_cut_to_the_size_of_its_link_and_leaves_no_crumb():
    scheduler = Scheduler([link := Recording()], FIRST)
    send(scheduler, frame_of(96 * KIB + 100))
    chunks = [(frame.offset, frame.start, frame.length) for frame in link.frames]
    assert chunks == [(0, 0, 32 * KIB), (32 * KIB, 32 * KIB, 32 * KIB), (64 * KIB, 64 * KIB, 32 * KIB + 100)]


def test_bulk_is_shared_in_proportion_to_the_rates():
    fast, slow = links = [Recording(rate=3000, window=8 * MIB), Recording(rate=1000, window=8 * MIB)]
    send(Scheduler(links, FIRST), frame_of(4 * MIB))
    assert fast.carried() + slow.carried() == 4 * MIB
    assert fast.carried() / slow.carried() == pytest.approx(3, rel=0.1)


def test_bulk_waits_for_a_full_link_rather_than_take_a_far_slower_one():
    fast, crawling = links = [Recording(window=64 * KIB), Recording(rate=1)]
    scheduler = Scheduler(links, FIRST)
    send(scheduler, frame_of(128 * KIB))
    assert (fast.carried(), crawling.carried()) == (64 * KIB, 0)
    fast.gauge.in_flight = 0
    scheduler.run(NOW)
    assert (fast.carried(), crawling.carried()) == (128 * KIB, 0)


def test_bulk_never_waits_while_every_link_is_empty():
    near, far = links = [Recording(rate=1), Recording(rtt=200 * MILLISECOND)]
    send(Scheduler(links, FIRST), frame_of(128 * KIB))
    assert near.carried() + far.carried() == 128 * KIB


@pytest.mark.parametrize("count", [1, 2])
def test_small_frames_pass_a_window_that_bulk_has_filled_but_not_without_end(count):
    links = [Recording(window=64 * KIB) for _ in range(count)]
    scheduler = Scheduler(links, FIRST)
    send(scheduler, frame_of(MIB))
    send(scheduler, *(frame_of(SMALL) for _ in range(100)))
    for link in links:
        assert 25 <= sum(frame.kind == MESSAGE for frame in link.frames) <= 32


def test_small_frames_change_link_only_for_a_clear_gain():
    first, second = links = [Recording(rtt=100), Recording(rtt=110)]
    scheduler = Scheduler(links, FIRST)
    staying = send(scheduler, frame_of(8))
    first.gauge.floor = 200
    staying += send(scheduler, frame_of(8))
    first.gauge.floor = MILLISECOND
    moved = send(scheduler, frame_of(8))
    assert (first.frames, second.frames) == (staying, moved)


def test_links_are_used_in_the_order_of_priority_then_standby_then_drained():
    active, standby, backup, drained = links = [Recording(), Recording(), Recording(priority=1), Recording()]
    standby.standby = drained.drained = True
    scheduler = Scheduler(links[::-1], FIRST)
    for link in (active, standby, backup, drained):
        sent = send(scheduler, frame_of(8), frame_of(4 * KIB))
        assert link.frames == sent
        link.suspect = True


def test_a_blocked_link_is_waited_for_though_a_worse_priority_is_free():
    preferred, backup = links = [Recording(), Recording(priority=1)]
    preferred.blocked = True
    scheduler = Scheduler(links, FIRST)
    sent = send(scheduler, frame_of(8))
    assert preferred.frames == backup.frames == []
    preferred.blocked = False
    scheduler.run(NOW)
    assert (preferred.frames, backup.frames) == (sent, [])


def test_numbering_stops_a_window_ahead_of_the_oldest_unacknowledged_frame():
    scheduler = Scheduler([link := Recording(window=32 * MIB)], FIRST)
    sent = send(scheduler, *(frame_of(0) for _ in range(WINDOW + 5)))
    sent[1].acknowledge()
    scheduler.run(NOW)
    assert len(link.frames) == WINDOW
    sent[0].acknowledge()
    scheduler.run(NOW)
    assert len(link.frames) == WINDOW + 2


def test_what_a_link_left_unacknowledged_goes_first_on_another_under_the_same_number():
    failing, spare = links = [Recording(), Recording(priority=1)]
    scheduler = Scheduler(links, FIRST)
    failing.signal(PING, NOW)
    early, lost, late = send(scheduler, frame_of(8), frame_of(8), frame_of(8))
    early.acknowledge()
    failing.suspect = True
    scheduler.retransmit(failing)
    late.acknowledge()
    (fresh,) = send(scheduler, frame_of(8))
    assert spare.frames == [lost, fresh]
    assert (lost.seq, fresh.seq, scheduler.resent) == (FIRST + 1, FIRST + 3, 1)


@pytest.mark.parametrize(("source", "shortened"), [(1, False), (7, True)])
def test_only_a_bystanders_small_message_shortens_the_queue_and_only_for_a_while(source, shortened):
    scheduler = Scheduler([link := Recording(window=64 * KIB)], FIRST)
    link.gauge.depth = 192 * KIB
    send(scheduler, frame_of(4 * KIB), frame_of(8, source), frame_of(MIB))
    assert (link.carried() < 128 * KIB) == shortened
    scheduler.run(NOW + SECOND)
    assert 256 * KIB <= link.gauge.in_flight < 300 * KIB


def test_a_meter_hears_of_each_frame_once():
    class Listing(Meter):
        def count(self, frame, link, now):
            heard.append((frame, link))

    heard = []
    first, second = links = [Recording(), Recording(priority=1)]
    scheduler = Scheduler(links, FIRST)
    scheduler.meters.append(Listing())
    (frame,) = send(scheduler, frame_of(8))
    first.suspect = True
    scheduler.retransmit(first)
    scheduler.run(NOW)
    assert (second.frames, heard) == ([frame], [(frame, first)])


def test_abandoning_gives_back_the_memory_of_sent_and_unsent_frames():
    scheduler = Scheduler([link := Recording(window=64 * KIB)], FIRST)
    owner, frame = Owner(), frame_of(MIB)
    owner.lend(frame)
    send(scheduler, frame)
    assert owner.loans == len(link.frames) + 1 == len(scheduler.pending())
    scheduler.abandon()
    assert (owner.loans, scheduler.pending()) == (0, [])
