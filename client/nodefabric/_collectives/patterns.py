"""The patterns of messages from which collectives are built: trees, recursive doubling and rings."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from fabric_core.limits import MIB
from fabric_core.native.memory import Memory
from nodefabric._collectives.layout import Tree
from nodefabric._collectives.schedule import Executor, Reduction, Schedule, Ticket
from nodefabric._collectives.spans import shares

ALONE = Tree(None, [])
RING_SEGMENT = 1 * MIB
SCRATCH_SLOTS = 4  # how many segments may be arriving in scratch memory at once


def exchange(
    executor: Executor, sends: Iterable[tuple[int, Memory]], receives: Sequence[tuple[int, Memory | None]]
) -> Schedule[list[Memory]]:
    """Send and receive the given (rank, bytes) all at once. Returns what each receive brought."""
    me = executor.layout.rank
    tickets = [None if rank == me else executor.receive(rank, buffer) for rank, buffer in receives]
    own: deque[Memory] = deque()
    for rank, data in sends:
        if rank == me:
            own.append(data)
        else:
            executor.send(rank, data)
    kept = deque([executor.deliver(own.popleft(), buffer) for rank, buffer in receives if rank == me])
    yield None
    return [kept.popleft() if ticket is None else executor.payload(ticket) for ticket in tickets]


def fan_out(executor: Executor, tree: Tree, data: Memory | None) -> Schedule[Memory]:
    """Pass the root's data down the tree. On other ranks `data` is the buffer, or None for any size."""
    if tree.parent is not None:
        ticket = executor.receive(tree.parent, data)
        yield ticket
        data = executor.payload(ticket)
    assert data is not None
    for child in reversed(tree.children):  # the farthest first, as it has the most to pass on
        executor.send(child, data)
    return data


def stream_out(executor: Executor, tree: Tree, segments: Sequence[Memory]) -> Schedule[None]:
    """Pass each segment down as soon as it arrives, so that all levels of the tree work at once."""
    tickets = [] if tree.parent is None else [executor.receive(tree.parent, segment) for segment in segments]
    for index, segment in enumerate(segments):
        if tickets:
            yield tickets[index]
        for child in reversed(tree.children):
            executor.send(child, segment)


def fan_in(executor: Executor, tree: Tree, operand: Memory, reduction: Reduction) -> Schedule[Memory]:
    """Combine operands up the tree, in the members' order. The root gets the result."""
    for ticket in [
        executor.receive(ranks[0], executor.new_buffer_for(reduction, operand, ranks))
        for ranks in tree.branches
    ]:
        yield ticket
        operand = executor.combine(reduction, operand, executor.payload(ticket))
    if tree.parent is not None:
        yield executor.send(tree.parent, operand)
    return operand


def doubling(
    executor: Executor, members: list[int], operand: Memory, reduction: Reduction
) -> Schedule[Memory]:
    """Give every member the result in log2(n) rounds. All combine in one order, and get the same bits."""
    index: int = members.index(executor.layout.rank)
    spare: int = len(members) - (1 << len(members).bit_length() - 1)
    # The first members pair up, so that a power of two remains.
    pair: Tree = ALONE
    if index < 2 * spare:
        pair = Tree(members[index - 1], []) if index % 2 else Tree(None, [members[index + 1]])
        operand = yield from fan_in(executor, pair, operand, reduction)
        if pair.parent is not None:
            return (yield from fan_out(executor, pair, executor.new_buffer_for(reduction, operand, members)))
    core = members[: 2 * spare : 2] + members[2 * spare :] if spare else members
    index = core.index(executor.layout.rank)
    bit: int = 1
    while bit < len(core):
        first = (index ^ bit) & -bit  # where in `core` the partner's combined operands start
        theirs = members[first + min(first, spare) : first + bit + min(first + bit, spare)]
        executor.send(core[index ^ bit], operand)
        ticket = executor.receive(core[index ^ bit], executor.new_buffer_for(reduction, operand, theirs))
        yield None
        if index & bit:
            operand = executor.combine(reduction, executor.payload(ticket), executor.clone(operand))
        else:
            operand = executor.combine(reduction, operand, executor.payload(ticket))
        bit <<= 1
    for child in pair.children:
        executor.send(child, operand)
    return operand


def ring_reduce(
    executor: Executor, members: list[int], blocks: list[Memory], reduction: Reduction
) -> Schedule[Memory]:
    """Combine all members' i-th blocks at the i-th member. The reduction must be commutative."""
    index, count = members.index(executor.layout.rank), len(members)
    partial = blocks[index - 1]
    slots = [executor.new_buffer(max([block.size for block in blocks])) for _ in range(min(count - 1, 2))]
    for step in range(2, count + 1):
        own = blocks[index - step]
        ticket = executor.receive(members[index - 1], slots[step % 2].part(0, own.size))
        executor.send(members[(index + 1) % count], partial)
        yield None
        partial = executor.combine(reduction, own, executor.payload(ticket))
    return partial


def ring_allreduce(
    executor: Executor,
    members: list[int],
    source: Memory,
    target: Memory,
    reduction: Reduction,
    scratch: Memory | None,
) -> Schedule[None]:
    """Each segment goes round the ring twice: first to gather the operands, and then as the result.

    Operands are received straight into the target, since the page faults of fresh memory cost more than the
    network does. If the target is the source, they are received into `scratch`, which holds `SCRATCH_SLOTS`
    segments.
    """
    size, index = len(members), members.index(executor.layout.rank)
    before, after = members[index - 1], members[(index + 1) % size]
    own = _in_ring_order(source, size, index, reduction.itemsize)
    results = _in_ring_order(target, size, index, reduction.itemsize)
    count = len(own) // size
    for segment in own[:count]:
        executor.send(after, segment)

    slots: list[Memory | None] = [None] * len(own)
    if source.address() == target.address():
        largest = max([segment.size for segment in own])
        if scratch is None:
            scratch = executor.new_buffer(SCRATCH_SLOTS * largest)
        slots = [*shares(scratch, SCRATCH_SLOTS)]
    operands = deque(zip(own[count:], results[count:], strict=True))
    arriving: deque[tuple[Ticket, Memory, Memory, Memory | None]] = deque()
    while operands or arriving:
        while operands and slots:
            (operand, result), slot = operands.popleft(), slots.pop()
            ticket = executor.receive(before, result if slot is None else slot.part(0, result.size))
            arriving.append((ticket, operand, result, slot))
            if not operands:  # safe to post: a result arrives only after its segment was sent
                tickets = [executor.receive(before, segment) for segment in results[:-count]]
        ticket, operand, result, slot = arriving.popleft()
        yield ticket
        arrived = executor.payload(ticket)
        left, right = (operand, arrived) if slot is None else (arrived, result)
        executor.send(after, executor.deliver(executor.combine(reduction, left, right), result))
        slots.append(slot)

    for ticket, segment in zip(tickets[:-count], results, strict=False):
        yield ticket
        executor.send(after, segment)
    yield None


def _in_ring_order(whole: Memory, size: int, index: int, itemsize: int) -> list[Memory]:
    """Cut each member's block into equally many segments, in the order that member `index` handles them."""
    blocks = shares(whole, size, itemsize)
    count = -(-blocks[0].size // RING_SEGMENT)
    return [segment for step in range(size) for segment in shares(blocks[index - step], count, itemsize)]


def ring_gather(executor: Executor, members: list[int], blocks: list[Memory]) -> Schedule[None]:
    """Give every member the i-th block of the i-th member."""
    index, count = members.index(executor.layout.rank), len(members)
    tickets = [executor.receive(members[index - 1], blocks[index - step]) for step in range(1, count)]
    for step, ticket in enumerate(tickets):
        executor.send(members[(index + 1) % count], blocks[index - step])
        yield ticket
