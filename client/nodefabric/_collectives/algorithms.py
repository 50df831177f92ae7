"""The schedule of each collective, which picks `patterns` by the data's size and the ranks' nodes.

All ranks must pick the same patterns, so the choice depends only on what they all know. `agree` detects ranks
whose sizes differ. With a target of None, the schedule accepts data of any size and returns that data. A
source is never written, and may be the target itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from fabric_core.limits import KIB, MIB
from fabric_core.native.memory import Memory, borrow
from nodefabric._collectives.agreement import agree, must_agree, summary
from nodefabric._collectives.layout import CHAIN, Layout, Tree
from nodefabric._collectives.patterns import (
    RING_SEGMENT,
    SCRATCH_SLOTS,
    doubling,
    exchange,
    fan_in,
    fan_out,
    ring_allreduce,
    ring_gather,
    ring_reduce,
    stream_out,
)
from nodefabric._collectives.schedule import EMPTY, Executor, Reduction, Schedule
from nodefabric._collectives.spans import SizeMismatch, cut, joined, shares, split, total_size
from nodefabric._collectives.tracing import Compiled

BULK = 64 * KIB  # above this, bytes cost more than messages
SEGMENT = 1 * MIB  # of a pipelined broadcast
ALLREDUCE_BLOCK = 128 * KIB  # per rank; below this, a ring of all ranks has too many steps to pay off
SCRATCH = SCRATCH_SLOTS * RING_SEGMENT
RING_BLOCK = 8 * KIB  # an allgather whose mean block is larger uses a ring
BUNDLED_BLOCK = 2 * KIB  # the largest block of an alltoall that travels through the nodes' leaders
BUNDLED_TOTAL = 16 * MIB  # the most bytes that a leader holds for such an alltoall

# The radices of trees. Within a node a hop costs a wake-up and a send costs little, so the tree is flat.
WITHIN, ACROSS, BINARY = 16, 4, 2

NOTHING = Reduction(lambda left, right: right, 1, commutative=True)
CONCATENATION = Reduction(lambda left, right: joined((left, right)), commutative=True)  # in `Layout.order`


def _nothing_like(reduction: Reduction) -> Reduction:
    """A reduction for `agree`: it computes nothing, but picks the same patterns as `reduction`."""
    return Reduction(NOTHING.combine, 1, reduction.commutative)


@Compiled
def barrier(executor: Executor) -> Schedule[None]:
    yield from allreduce(executor, EMPTY, EMPTY, NOTHING)


@Compiled
def broadcast(executor: Executor, data: Memory, root: int) -> Schedule[Memory]:
    """The data crosses the network once for each node."""
    layout = executor.layout
    if must_agree(data.size > BULK, data.size):
        yield from agree(executor, data.size, lambda small: broadcast(small, EMPTY, root))
    if data.size <= BULK:
        return (yield from fan_out(executor, layout.tree(root, WITHIN, ACROSS), data))
    segments = split(data, SEGMENT)
    across = CHAIN if len(segments) >= len(layout.groups) else BINARY
    yield from stream_out(executor, layout.tree(root, WITHIN, across), segments)
    return data


def broadcast_unsized(executor: Executor, data: Memory | None, root: int) -> Schedule[Memory]:
    """A broadcast whose size only the root knows."""
    return fan_out(executor, executor.layout.tree(root, WITHIN, ACROSS), data)


@Compiled
def reduce(
    executor: Executor, source: Memory, target: Memory | None, reduction: Reduction, root: int
) -> Schedule[Memory | None]:
    """Only the root gets the result."""
    if reduction.itemsize and must_agree(source.size > BULK, source.size):
        nothing = _nothing_like(reduction)
        yield from agree(executor, source.size, lambda small: reduce(small, EMPTY, EMPTY, nothing, root))
    layout, top = (executor.layout, root) if reduction.commutative else (executor.layout.in_rank_order(), 0)
    bulk = reduction.itemsize and source.size > BULK
    tree = layout.tree(top, BINARY, BINARY) if bulk else layout.tree(top, WITHIN, ACROSS)
    result = yield from fan_in(executor, tree, source, reduction)
    if layout.rank == root:
        if top == root:
            return executor.deliver(result, target)
        ticket = executor.receive(top, target)
        yield ticket
        return executor.payload(ticket)
    if layout.rank == top:
        executor.send(root, result)
    return None


def needs_scratch(layout: Layout, size: int) -> bool:
    """Whether an `allreduce` in place of so many bytes would use `SCRATCH` bytes of scratch memory."""
    return layout.size > 1 and size >= ALLREDUCE_BLOCK * layout.size


@Compiled
def allreduce(
    executor: Executor,
    source: Memory,
    target: Memory | None,
    reduction: Reduction,
    scratch: Memory | None = None,
) -> Schedule[Memory]:
    """Reduce within each node, then among the nodes' leaders, and pass the result back down.

    A very large buffer goes round a ring of all ranks instead. Either way, every rank gets the same bits.
    """
    if reduction.itemsize and must_agree(source.size > BULK, source.size):
        nothing = _nothing_like(reduction)
        yield from agree(executor, source.size, lambda small: allreduce(small, EMPTY, EMPTY, nothing))
    if source.size > BULK and reduction.commutative and reduction.itemsize and target is not None:
        if source.size != target.size:
            raise SizeMismatch(source.size, target.size)
        if needs_scratch(executor.layout, source.size):
            yield from ring_allreduce(executor, executor.layout.order, source, target, reduction, scratch)
        else:
            yield from _allreduce_by_node(executor, source, target, reduction)
        return target
    layout: Layout = executor.layout if reduction.commutative else executor.layout.in_rank_order()
    if layout.size == 2:  # one exchange; going through a leader would take two hops
        return executor.deliver((yield from doubling(executor, layout.order, source, reduction)), target)
    tree: Tree = layout.local_tree(WITHIN)
    partial = yield from fan_in(executor, tree, source, reduction)
    if layout.leads:
        target = executor.deliver((yield from doubling(executor, layout.leaders, partial, reduction)), target)
    return (yield from fan_out(executor, tree, target))


def _allreduce_by_node(
    executor: Executor, source: Memory, target: Memory, reduction: Reduction
) -> Schedule[None]:
    layout = executor.layout
    partial = yield from fan_in(executor, layout.local_tree(BINARY), source, reduction)
    if layout.leads and len(layout.leaders) > 1:
        yield from ring_allreduce(executor, layout.leaders, partial, target, reduction, None)
    elif layout.leads:
        executor.deliver(partial, target)
    yield from stream_out(executor, layout.local_tree(WITHIN), split(target, SEGMENT))


@Compiled
def reduce_scatter(
    executor: Executor, source: Memory, sizes: Sequence[int], target: Memory, reduction: Reduction
) -> Schedule[None]:
    """Rank i gets the i-th part of the result, of `sizes[i]` bytes."""
    layout = executor.layout
    block = summary(sizes)
    if must_agree(source.size > BULK, block, layout.size):
        zeros, nothing = [0] * layout.size, _nothing_like(reduction)
        yield from agree(executor, block, lambda small: reduce_scatter(small, EMPTY, zeros, EMPTY, nothing))
    if source.size > BULK and reduction.commutative:
        blocks = cut(source, sizes)
        in_order = [blocks[rank] for rank in layout.order]
        executor.deliver((yield from ring_reduce(executor, layout.order, in_order, reduction)), target)
    else:
        result = yield from reduce(executor, source, None, reduction, 0)
        yield from scatter(executor, () if result is None else cut(result, sizes), target, 0)


@Compiled
def scan(
    executor: Executor, source: Memory, target: Memory | None, reduction: Reduction, inclusive: bool
) -> Schedule[Memory | None]:
    """Combine the operands of all lower ranks, and this rank's if `inclusive`. If not, rank 0 gets None."""
    rank, size = executor.layout.rank, executor.layout.size
    window = executor.clone(source)  # the result over the last `distance` ranks, up to this one
    below = None  # the same without this rank
    distance = 1
    while distance < size:
        if rank + distance < size:
            executor.send(rank + distance, window)
        if rank >= distance:
            ticket = executor.receive(rank - distance, executor.new_buffer_for(reduction, source, ()))
            yield None
            earlier = executor.payload(ticket)
            window = executor.combine(reduction, earlier, window)
            if not inclusive:
                below = earlier if below is None else executor.combine(reduction, earlier, below)
        distance *= 2
    result = window if inclusive else below
    return None if result is None else executor.deliver(result, target)


def gather(
    executor: Executor, source: Memory, targets: Sequence[Memory | None], root: int
) -> Schedule[list[Memory]]:
    """The root gives a target for each rank, and the others give none."""
    return exchange(executor, [(root, source)], list(enumerate(targets)))


def scatter(
    executor: Executor, sources: Sequence[Memory], target: Memory | None, root: int
) -> Schedule[Memory]:
    """The root gives a source for each rank, and the others give none."""
    return (yield from exchange(executor, enumerate(sources), [(root, target)]))[0]


@Compiled
def allgather(executor: Executor, source: Memory, targets: Sequence[Memory]) -> Schedule[None]:
    layout = executor.layout
    own = executor.deliver(source, targets[layout.rank])
    blocks = [targets[rank] for rank in layout.order]
    bulk, block = total_size(blocks) > RING_BLOCK * layout.size, summary([each.size for each in targets])
    if must_agree(bulk, block, layout.size):
        yield from agree(executor, block, lambda small: allgather(small, EMPTY, [EMPTY] * layout.size))
    if bulk:
        yield from ring_gather(executor, layout.order, blocks)
        return

    def join(left: Memory, right: Memory) -> Memory:
        return _joined(executor, (left, right))

    sizes = {rank: target.size for rank, target in enumerate(targets)}
    tree = layout.local_tree(WITHIN)
    whole = yield from fan_in(executor, tree, own, Reduction(join, sizes=sizes))
    if layout.leads:
        sizes = {group[0]: sum(map(sizes.__getitem__, group)) for group in layout.groups}
        whole = yield from doubling(executor, layout.leaders, whole, Reduction(join, sizes=sizes))
    _spread(
        executor,
        (
            yield from fan_out(
                executor, tree, whole if layout.leads else executor.new_buffer(total_size(blocks))
            )
        ),
        blocks,
    )


@Compiled
def allgather_into(executor: Executor, source: Memory | None, target: Memory) -> Schedule[None]:
    """Blocks of one size. With no source, this rank's block is in `target` already."""
    targets = shares(target, executor.layout.size)
    yield from allgather(executor, targets[executor.layout.rank] if source is None else source, targets)


def allgather_unsized(executor: Executor, source: Memory) -> Schedule[list[Memory]]:
    """Returns every rank's source, whatever their sizes."""
    framed = joined((borrow(source.size.to_bytes(8, "little")), source))
    whole = yield from allreduce(executor, framed, None, CONCATENATION)
    blocks = [EMPTY] * executor.layout.size
    offset = 0
    for rank in executor.layout.order:
        blocks[rank] = whole.part(offset + 8, whole.get(offset))
        offset += 8 + blocks[rank].size
    return blocks


def alltoallv(
    executor: Executor, sources: Sequence[Memory], targets: Sequence[Memory | None]
) -> Schedule[list[Memory]]:
    """Blocks of any sizes. Sources and targets may not overlap."""
    rank, size = executor.layout.rank, executor.layout.size
    # Each rank starts at its neighbour, so that they do not all turn to rank 0 first.
    sends = [(other, sources[other]) for other in (*range(rank, size), *range(rank))]
    return exchange(executor, sends, list(enumerate(targets)))


@Compiled
def alltoall(executor: Executor, source: Memory, target: Memory) -> Schedule[None]:
    """Blocks of one size. The source and the target may not overlap."""
    layout = executor.layout
    if source.size != target.size:
        raise SizeMismatch(source.size, target.size)
    block = source.size // layout.size
    small = block <= BUNDLED_BLOCK and source.size * layout.widest <= BUNDLED_TOTAL
    if layout.widest > 2 and must_agree(not small, block, layout.size * layout.widest):
        yield from agree(executor, block, lambda check: alltoall(check, EMPTY, EMPTY))
    if layout.widest > 2 and small:
        yield from _alltoall_bundled(executor, source, target, block)
    else:
        yield from alltoallv(executor, shares(source, layout.size), shares(target, layout.size))


def _alltoall_bundled(executor: Executor, source: Memory, target: Memory, block: int) -> Schedule[None]:
    """One message up from each rank, one between each pair of nodes, and one down to each rank."""
    layout = executor.layout
    local = layout.local
    if not layout.leads:
        executor.receive(local[0], target)
        executor.send(local[0], source)
        return
    rows = [source]
    rows += yield from exchange(
        executor, (), [(rank, executor.new_buffer(source.size)) for rank in local[1:]]
    )
    # A bundle is ordered by receiver, and then by sender.
    others = [group for group in layout.groups if group[0] != local[0]]
    sends = [
        (group[0], _joined(executor, [row.part(rank * block, block) for rank in group for row in rows]))
        for group in others
    ]
    receives = [(group[0], executor.new_buffer(len(local) * len(group) * block)) for group in others]
    bundles = [shares(bundle, len(local)) for bundle in (yield from exchange(executor, sends, receives))]
    for index in reversed(range(len(local))):
        column = executor.new_buffer(target.size) if index else target
        for rank, row in zip(local, rows, strict=True):
            executor.copy(row.part(local[index] * block, block), column.part(rank * block, block))
        for group, bundle in zip(others, bundles, strict=True):
            _spread(executor, bundle[index], [column.part(rank * block, block) for rank in group])
        if index:
            executor.send(local[index], column)


def _joined(executor: Executor, parts: Sequence[Memory]) -> Memory:
    whole = executor.new_buffer(total_size(parts))
    for part, slot in zip(parts, cut(whole, [part.size for part in parts]), strict=True):
        executor.copy(part, slot)
    return whole


def _spread(executor: Executor, whole: Memory, parts: Sequence[Memory]) -> None:
    for source, part in zip(cut(whole, [part.size for part in parts]), parts, strict=True):
        executor.copy(source, part)
