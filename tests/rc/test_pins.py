import random

import pytest

from fabric_core.config import RailConfig
from fabric_core.limits import KIB, MIB
from fabric_core.native.memory import borrow
from fabric_core.rc.constants import LIFE, REGION_LIFE
from fabric_core.rc.pins import SLAB, WORTH_WHOLE, Pins
from harness.late_rc import Domain
from harness.memory import unreserved

ARENA = borrow(bytearray(8 * MIB), True)


def use(pins, start, length, memory=ARENA, lent=True):
    pin = pins.acquire(memory, start, length, lent)
    pins.release(pin)
    return pin


def test_a_buffer_in_steady_use_stops_being_registered_however_it_is_cut():
    pins, chance = Pins(Domain(), 1 << 30), random.Random(0)
    made = []
    for _ in range(30):
        chunk = chance.randrange(16, 257, 4) * KIB
        for start in range(0, 4 * MIB, chunk):
            use(pins, start, min(chunk, 4 * MIB - start))
        made.append(pins.made)
    assert made[-1] - made[9] <= 8
    assert pins.count == 4


def region(size):
    memory = unreserved(size)
    memory.is_region = True
    return memory


def send_all(pins, memory, chunk=256 * KIB):
    """Returns how many registrations that took."""
    before = pins.made
    for start in range(64, memory.size - chunk, chunk):
        pin = use(pins, start, chunk, memory)
        assert pin.start <= start and start + chunk <= pin.end <= memory.size
    return pins.made - before


@pytest.mark.parametrize(("size", "keys"), [(16 * MIB, 1), (SLAB, 1), (5 * SLAB // 2, 3)])
def test_a_region_is_registered_whole_and_then_always_found(size, keys):
    pins, memory = Pins(Domain(), RailConfig(name="r").max_registered), region(size)
    assert send_all(pins, memory) == WORTH_WHOLE // (256 * KIB) + keys
    for _ in range(REGION_LIFE):
        pins.sweep()
    assert (pins.count, send_all(pins, memory, 200 * KIB)) == (keys, 0)
    pins.forget(memory)
    assert pins.size == 0


def test_one_small_message_does_not_lock_its_whole_region():
    pins = Pins(Domain(), None)
    use(pins, 0, 128 * KIB, region(SLAB))
    assert pins.size == 128 * KIB


@pytest.mark.parametrize(("limit", "memlock"), [(4 * MIB, 1 << 40), (None, 4 * MIB)])
def test_a_buffer_in_a_region_too_large_to_lock_is_still_registered_once(limit, memlock):
    pins, memory = Pins(Domain(memlock), limit), region(16 * MIB)
    for start in [*range(0, 3 * MIB, 256 * KIB)] * 3:
        use(pins, start, 256 * KIB, memory)
    assert (pins.made, pins.size, pins.refused) == (12, 3 * MIB, 0)


def test_a_remote_key_to_an_arena_covers_only_bytes_that_were_lent():
    domain = Domain()
    pins = Pins(domain, 1 << 30)
    for start, length, lent in [(1000, 500, True), (1200, 800, True), (3000, 10, True), (0, 5000, False)]:
        use(pins, start, length, lent=lent)
    assert sorted((pin.start, pin.end) for pin in domain.keys.values() if pin.lent) == [
        (1000, 2000),
        (3000, 3010),
    ]


@pytest.mark.parametrize(("limit", "memlock"), [(300, 1 << 30), (1 << 30, 300)])
def test_the_least_recently_used_gives_way_but_never_one_in_use(limit, memlock):
    domain = Domain(memlock)
    pins = Pins(domain, limit)
    held = pins.acquire(ARENA, 0, 100, True)
    _, recent = use(pins, 100, 100), use(pins, 200, 100)
    new = use(pins, 300, 100)
    assert set(domain.keys.values()) == {held, recent, new}
    assert pins.acquire(ARENA, 1000, 201, True) is None
    assert held.key in domain.keys and pins.refused == 1


def test_a_forgotten_memory_is_deregistered_once_its_last_user_is_done():
    domain = Domain()
    pins = Pins(domain, 1 << 30)
    other = use(pins, 0, 100, borrow(bytearray(100), True))
    use(pins, 0, 100)
    held = pins.acquire(ARENA, 200, 100, True)
    pins.forget(ARENA)
    assert set(domain.keys.values()) == {other, held}
    pins.release(held)
    assert set(domain.keys.values()) == {other}


def test_an_unused_key_is_revoked_after_a_few_sweeps():
    domain = Domain()
    pins = Pins(domain, 1 << 30)
    use(pins, 0, 100)
    for _ in range(LIFE + 1):
        steady = use(pins, 200, 100)
        pins.sweep()
    assert list(domain.keys.values()) == [steady]


def test_a_range_outside_its_memory_is_never_registered():
    with pytest.raises(IndexError):
        Pins(Domain(), 1 << 30).acquire(ARENA, ARENA.size - 10, 11, False)
