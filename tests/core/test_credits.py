"""A sender's budget, a receiver's credit, and the bounce buffers that a user's memory pays for."""

import pytest

from fabric_core.errors import ProtocolError
from fabric_core.limits import (
    CREDIT_POOL,
    FLOW_WINDOW,
    FREE_PAYLOAD,
    KIB,
    MAX_GRANT,
    MIB,
    NEVER,
)
from fabric_core.native.memory import zeroed
from fabric_core.node.bounce_buffers import Account, BounceBuffers
from fabric_core.node.credits import Budget, CreditPool, Grant, cost
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.ring import layout
from fabric_core.ring.records import ROOM
from fabric_core.ring.ring import RingReader


def arena_of(size):
    return Node("a", 1, Settings()).open(1000, 1, "e", zeroed(size)).arena


def sends_until_refused(budget, size):
    with pytest.raises(ProtocolError, match="over the endpoint's budget"):
        while True:
            budget.charge(size)
    return budget.count


@pytest.mark.parametrize(("arena_size", "sends"), [(1 * MIB, 16), (32 * MIB, 64)])
def test_budget_is_a_mebibyte_or_an_eighth_of_the_arena(arena_size, sends):
    assert sends_until_refused(Budget(arena_of(arena_size), 64 * KIB), 64 * KIB) == sends


def test_budget_takes_no_send_over_the_eager_limit():
    assert sends_until_refused(Budget(arena_of(MIB), 100), 101) == 0


def test_refund_makes_room_and_wakes_only_a_client_that_asked():
    arena = arena_of(MIB)
    budget, reader = (
        Budget(arena, 64 * KIB),
        RingReader(arena.memory, layout.COMPLETION_WORDS, layout.COMPLETION_RING),
    )
    sends_until_refused(budget, 64 * KIB)
    budget.refund(1, 64 * KIB)
    assert reader.next() is None
    budget.charge(64 * KIB)
    arena.memory.put(layout.WANTS_REFUND, 1)
    budget.refund(2, 128 * KIB)
    assert reader.next().kind == ROOM and not arena.memory.get(layout.WANTS_REFUND)
    assert (arena.memory.get(layout.REFUNDED_COUNT), arena.memory.get(layout.REFUNDED_BYTES)) == (
        3,
        192 * KIB,
    )


def test_short_payloads_need_no_credit():
    assert (cost(FREE_PAYLOAD), cost(FREE_PAYLOAD + 1)) == (0, FREE_PAYLOAD + 1)


def test_grant_doubles_up_to_its_limit_and_goes_back_to_the_pool():
    pool = CreditPool()
    grant = Grant(pool, 0)
    assert [grant.grow() // KIB for _ in range(6)] == [256, 256, 512, 1024, 2048, 0]
    assert grant.size == CREDIT_POOL - pool.left == MAX_GRANT
    grant.revoke()
    assert pool.left == CREDIT_POOL


def test_pool_never_runs_dry_for_a_newcomer():
    pool = CreditPool()
    grants = [Grant(pool, 0) for _ in range(20_000)]
    assert all(grant.grow() for grant in grants) and pool.left > 0
    assert grants[0].grow() == 0


def claim_all(pool):
    held = 0
    while pool.has_room(held):
        held += 1
        pool.claims += 1
    return held


def test_one_flow_gets_a_window_and_leaves_a_bounce_buffer_for_the_next():
    account = Account(NEVER)
    pool = BounceBuffers(account, 64 * MIB, 0)
    assert claim_all(pool) * pool.buffer_size == FLOW_WINDOW
    assert account.used == FLOW_WINDOW + pool.buffer_size
    assert len(set(pool.free)) == pool.charged == pool.claims + 1


def test_bounce_buffers_beyond_the_first_take_at_most_half_of_a_users_memory():
    account = Account(6 * MIB)
    first, second = BounceBuffers(account, 64 * MIB, 0), BounceBuffers(account, 64 * MIB, 1)
    claim_all(first)
    assert account.used == 3 * MIB
    assert claim_all(second) == 1 and second.has_room(0) and account.used == 3 * MIB
