"""Every schedule, on ranks simulated in one process, with sends that wait for their receives."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest

from fabric_core.native.memory import allocate, borrow
from nodefabric._collectives import algorithms, patterns
from nodefabric._collectives.layout import Layout
from nodefabric._collectives.numeric import numeric
from nodefabric._collectives.schedule import Executor, Reduction
from nodefabric._collectives.spans import NOTICE_SIZE, SizeMismatch, joined, shares
from simulation.collectives import Job
from simulation.world import Conditions, World

SUM = numeric("sum", "i8")
APPEND = Reduction(lambda left, right: joined((left, right)))
PLACEMENTS = ["a", "ab", "aaa", "abc", "aabbb", "abcab", "abcdefg", "aaaabbbb", "a" * 19 + "bb", "abc" * 4]
pytestmark = pytest.mark.parametrize("nodes", PLACEMENTS)


@dataclass
class Ticket:
    memory: object
    finished: bool = False


class Rank(Executor):
    def __init__(self, network, rank):
        self.network, self.layout, self.tickets = network, Layout.of(network.nodes, rank), []

    def send(self, rank, data):
        return self._queue(self.network.sends[self.layout.rank, rank], data)

    def receive(self, rank, buffer):
        return self._queue(self.network.receives[rank, self.layout.rank], buffer)

    def payload(self, ticket):
        assert ticket.finished
        return ticket.memory

    def _queue(self, queue, memory):
        queue.append(Ticket(memory))
        self.tickets.append(queue[-1])
        return queue[-1]

    def live(self, schedule):
        try:
            while True:
                ticket = next(schedule)
                while not all(each.finished for each in ([ticket] if ticket else self.tickets)):
                    yield
        except StopIteration as end:
            self.result = end.value


class Network:
    """Delivers one message at a time, in random order, and reads a send's buffer as late as it may."""

    def __init__(self, nodes):
        self.nodes, self.crossed = nodes, 0
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)

    def run(self, schedule_of):
        ranks = [Rank(self, rank) for rank in range(len(self.nodes))]
        lives = [executor.live(schedule_of(executor, rank)) for rank, executor in enumerate(ranks)]
        chance = random.Random(1)
        for life in lives:
            next(life, None)
        while ready := [pair for pair, queue in self.sends.items() if queue and self.receives[pair]]:
            pair = chance.choice(ready)
            self._deliver(*pair)
            for rank in pair:
                next(lives[rank], None)
        assert not any(self.sends.values()) and not any(self.receives.values())
        return [executor.result for executor in ranks]

    def _deliver(self, source, target):
        send, receive = self.sends[source, target].popleft(), self.receives[source, target].popleft()
        receive.memory = receive.memory or allocate(send.memory.size)
        if receive.memory.size != send.memory.size:
            raise SizeMismatch(send.memory.size, receive.memory.size)
        receive.memory.copy(0, send.memory, 0, send.memory.size)
        send.finished = receive.finished = True
        self.crossed += send.memory.size * (self.nodes[source] != self.nodes[target])


@pytest.fixture(params=["small", "bulk", "huge"], autouse=True)
def choice(request, monkeypatch):
    """Reach the bulk algorithms, in several segments, with little data."""
    if request.param != "small":
        for name, size in {"BULK": 0, "SEGMENT": 24, "RING_BLOCK": 0, "BUNDLED_BLOCK": 0}.items():
            monkeypatch.setattr(algorithms, name, size)
        monkeypatch.setattr(patterns, "RING_SEGMENT", 24)
    if request.param == "huge":
        monkeypatch.setattr(algorithms, "ALLREDUCE_BLOCK", 0)


def numbers(nodes, *shape):
    return np.random.default_rng(1).integers(1 << 40, size=(len(nodes), *shape))


def letter(rank):
    return borrow(bytes([65 + rank]) * (rank % 3 + 1))


def letters(count):
    return b"".join(bytes(letter(rank)) for rank in range(count))


def test_barrier_holds_every_rank_until_the_last_has_entered(nodes):
    for late in {0, len(nodes) // 2, len(nodes) - 1}:
        left = []

        def schedule(executor, rank, late=late, left=left):
            if rank != late:
                yield from algorithms.barrier(executor)
                left.append(rank)

        if len(nodes) > 1:
            with pytest.raises(AssertionError):
                Network(nodes).run(schedule)
        assert not left
    Network(nodes).run(lambda executor, rank: algorithms.barrier(executor))


def test_broadcast_crosses_the_network_once_per_node(nodes):
    for root in range(len(nodes)):
        data, network = numbers(nodes, 13), Network(nodes)
        expected = data[root].copy()
        network.run(lambda executor, rank, d=data, r=root: algorithms.broadcast(executor, borrow(d[rank]), r))
        assert (data == expected).all()
        notice = NOTICE_SIZE if expected.nbytes > algorithms.BULK else 0
        assert network.crossed == (notice + expected.nbytes) * (len(set(nodes)) - 1)


@pytest.mark.parametrize("in_place", [False, True])
def test_allreduce_gives_every_rank_the_sum(nodes, in_place):
    data = numbers(nodes, 23)
    result = data if in_place else np.zeros_like(data)
    Network(nodes).run(
        lambda executor, rank: algorithms.allreduce(executor, borrow(data[rank]), borrow(result[rank]), SUM)
    )
    assert (result == numbers(nodes, 23).sum(axis=0)).all()
    assert in_place or (data == numbers(nodes, 23)).all()


def test_allreduce_gives_every_rank_the_same_bits(nodes):
    data, add = np.random.default_rng(1).lognormal(0, 9, (len(nodes), 23)), numeric("sum", "f8")
    Network(nodes).run(
        lambda executor, rank: algorithms.allreduce(executor, borrow(data[rank]), borrow(data[rank]), add)
    )
    assert (data == data[0]).all()


def test_reduce_gives_the_root_the_sum(nodes):
    data = numbers(nodes, 5)
    for root in range(len(nodes)):
        results = Network(nodes).run(
            lambda executor, rank, r=root: algorithms.reduce(executor, borrow(data[rank]), None, SUM, r)
        )
        assert bytes(results.pop(root)) == data.sum(axis=0).tobytes()
        assert not any(results)


def test_operands_that_do_not_commute_stay_in_rank_order(nodes):
    size = len(nodes)
    everywhere = Network(nodes).run(
        lambda executor, rank: algorithms.allreduce(executor, letter(rank), None, APPEND)
    )
    at_last = Network(nodes).run(
        lambda executor, rank: algorithms.reduce(executor, letter(rank), None, APPEND, size - 1)
    )
    assert {bytes(result) for result in [*everywhere, at_last[-1]]} == {letters(size)}


@pytest.mark.parametrize("inclusive", [False, True])
def test_scan_combines_the_lower_ranks(nodes, inclusive):
    results = Network(nodes).run(
        lambda executor, rank: algorithms.scan(executor, letter(rank), None, APPEND, inclusive)
    )
    assert [bytes(result or b"") for result in results] == [letters(r + inclusive) for r in range(len(nodes))]


def test_reduce_scatter_gives_each_rank_its_part(nodes):
    counts = [rank % 3 for rank in range(len(nodes))]
    data, parts = numbers(nodes, sum(counts)), [np.zeros(count, "i8") for count in counts]
    sizes = [part.nbytes for part in parts]
    Network(nodes).run(
        lambda executor, rank: algorithms.reduce_scatter(
            executor, borrow(data[rank]), sizes, borrow(parts[rank]), SUM
        )
    )
    assert (np.concatenate(parts) == data.sum(axis=0)).all()


def test_allgather_puts_blocks_in_rank_order(nodes):
    size = len(nodes)
    data, result = numbers(nodes, 3), np.zeros((size, size, 3), "i8")
    Network(nodes).run(
        lambda executor, rank: algorithms.allgather(
            executor, borrow(data[rank]), shares(borrow(result[rank]), size)
        )
    )
    assert (result == data).all()
    for blocks in Network(nodes).run(
        lambda executor, rank: algorithms.allgather_unsized(executor, letter(rank))
    ):
        assert list(map(bytes, blocks)) == [bytes(letter(rank)) for rank in range(size)]


def test_alltoall_transposes(nodes):
    data = numbers(nodes, len(nodes), 2)
    result = np.zeros_like(data)
    Network(nodes).run(
        lambda executor, rank: algorithms.alltoall(executor, borrow(data[rank]), borrow(result[rank]))
    )
    assert (result == data.transpose(1, 0, 2)).all()


def test_compiled_schedules_give_the_bits_that_interpreted_ones_do(nodes):
    size, add = len(nodes), numeric("sum", "f8")
    data = np.random.default_rng(1).lognormal(0, 9, (size, size * 5))
    calls = [
        lambda executor, source, target: algorithms.barrier(executor),
        lambda executor, source, target: algorithms.broadcast(executor, target, size // 2),
        lambda executor, source, target: algorithms.reduce(executor, source, None, add, size - 1),
        lambda executor, source, target: algorithms.allreduce(executor, source, target, add),
        lambda executor, source, target: algorithms.allreduce(executor, target, target, add),
        lambda executor, source, target: algorithms.reduce_scatter(
            executor, source, [40] * size, target.part(0, 40), add
        ),
        lambda executor, source, target: algorithms.scan(
            executor, source, target, reduction=add, inclusive=False
        ),
        lambda executor, source, target: algorithms.allgather_into(executor, source.part(0, 40), target),
        algorithms.alltoall,
    ]

    def outcome(network, call):
        targets = -data
        results = network.run(
            lambda executor, rank: call(executor, borrow(data[rank]), borrow(targets[rank]))
        )
        return targets.tobytes(), [result and bytes(result) for result in results]

    job = Job(
        World(0, Conditions(direct_rings=32, encrypted=False)), [ord(node) - ord("a") for node in nodes]
    )
    for call in [*calls, calls[3]]:
        assert outcome(job, call) == outcome(Network(nodes), call)
    for team in job.teams:
        assert len(team.cached_plans) == len(calls) and all(team.cached_plans.values())


def test_scatter_undoes_gather(nodes):
    root = len(nodes) // 2

    def schedule(executor, rank):
        blocks = yield from algorithms.gather(
            executor, letter(rank), [None] * len(nodes) * (rank == root), root
        )
        return (yield from algorithms.scatter(executor, blocks, None, root))

    assert b"".join(map(bytes, Network(nodes).run(schedule))) == letters(len(nodes))
