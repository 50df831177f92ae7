"""Each collective, as a choice of patterns by size and by node.

All ranks must reach the same choice, so it rests only on what they all know, and `agree` finds out if they
do not. A target of None takes data of any size, and the schedule returns it. A source is never written, and
may be the target itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from fabric_core.limits import KIB, MIB
from fabric_core.native.memory import Memory, borrow
from nodefabric._collectives.agreement import agree, must_agree, summary
from nodefabric._collectives.layout import CHAIN, Layout, Tree
from nodefabric._collectives.patterns import (
    RING_PIECE,
    ROOMS,
    doubling,
    exchange,
    fan_in,
    fan_out,
    ring_allreduce,
    ring_gather,
    ring_reduce,
    stream_out,
)
from nodefabric._collectives.schedule import EMPTY, Post, Reduction, Schedule
from nodefabric._collectives.spans import SizeMismatch, cut, joined, segments, shares, total_size
from nodefabric._collectives.tracing import Compiled

BULK = 64 * KIB  # above this, bytes cost more than messages
PIECE = 1 * MIB  # of a pipelined broadcast
ALLREDUCE_BLOCK = 128 * KIB  # for each rank; below it, a ring of all has more steps than it is worth
SCRATCH = ROOMS * RING_PIECE
RING_BLOCK = 8 * KIB  # the mean block of an allgather above which it takes a ring
BUNDLED_BLOCK = 2 * KIB  # the largest block of an alltoall that travels through the nodes' leaders
BUNDLED_TOTAL = 16 * MIB  # the most that a leader holds for it

# Radices. A hop within a node costs a wake-up and a send costs little, so those trees are flat.
WITHIN, ACROSS, BINARY = 16, 4, 2

NOTHING = Reduction(lambda left, right: right, 1, commutative=True)
CONCATENATION = Reduction(lambda left, right: joined((left, right)), commutative=True)  # in `Layout.order`


def _nothing_like(reduction: Reduction) -> Reduction:
    """One for a rehearsal, which takes the same paths."""
    return Reduction(NOTHING.combine, 1, reduction.commutative)


@Compiled
def barrier(post: Post) -> Schedule[None]:
    yield from allreduce(post, EMPTY, EMPTY, NOTHING)


@Compiled
def broadcast(post: Post, data: Memory, root: int) -> Schedule[Memory]:
    """The data crosses the network once for each node."""
    layout = post.layout
    if must_agree(data.size > BULK, data.size):
        yield from agree(post, data.size, lambda small: broadcast(small, EMPTY, root))
    if data.size <= BULK:
        return (yield from fan_out(post, layout.tree(root, WITHIN, ACROSS), data))
    pieces = segments(data, PIECE)
    across = CHAIN if len(pieces) >= len(layout.groups) else BINARY
    yield from stream_out(post, layout.tree(root, WITHIN, across), pieces)
    return data


def broadcast_unsized(post: Post, data: Memory | None, root: int) -> Schedule[Memory]:
    """A broadcast whose size only the root knows."""
    return fan_out(post, post.layout.tree(root, WITHIN, ACROSS), data)


@Compiled
def reduce(
    post: Post, source: Memory, target: Memory | None, reduction: Reduction, root: int
) -> Schedule[Memory | None]:
    """Only the root gets the result."""
    if reduction.itemsize and must_agree(source.size > BULK, source.size):
        nothing = _nothing_like(reduction)
        yield from agree(post, source.size, lambda small: reduce(small, EMPTY, EMPTY, nothing, root))
    layout, top = (post.layout, root) if reduction.commutative else (post.layout.in_rank_order(), 0)
    bulk = reduction.itemsize and source.size > BULK
    tree = layout.tree(top, BINARY, BINARY) if bulk else layout.tree(top, WITHIN, ACROSS)
    result = yield from fan_in(post, tree, source, reduction)
    if layout.rank == root:
        if top == root:
            return post.place(result, target)
        ticket = post.receive(top, target)
        yield ticket
        return post.payload(ticket)
    if layout.rank == top:
        post.send(root, result)
    return None


def needs_scratch(layout: Layout, size: int) -> bool:
    """Whether an `allreduce` in place of so many bytes would use `SCRATCH` bytes of scratch memory."""
    return layout.size > 1 and size >= ALLREDUCE_BLOCK * layout.size


@Compiled
def allreduce(
    post: Post, source: Memory, target: Memory | None, reduction: Reduction, scratch: Memory | None = None
) -> Schedule[Memory]:
    """Within each node, then among the nodes' leaders, and back; or, if very large, round all ranks.

    Every rank gets the same bits.
    """
    if reduction.itemsize and must_agree(source.size > BULK, source.size):
        nothing = _nothing_like(reduction)
        yield from agree(post, source.size, lambda small: allreduce(small, EMPTY, EMPTY, nothing))
    if source.size > BULK and reduction.commutative and reduction.itemsize and target is not None:
        if source.size != target.size:
            raise SizeMismatch(source.size, target.size)
        if needs_scratch(post.layout, source.size):
            yield from ring_allreduce(post, post.layout.order, source, target, reduction, scratch)
        else:
            yield from _allreduce_by_node(post, source, target, reduction)
        return target
    layout: Layout = post.layout if reduction.commutative else post.layout.in_rank_order()
    if layout.size == 2:  # one exchange, where a leader would make it two hops
        return post.place((yield from doubling(post, layout.order, source, reduction)), target)
    tree: Tree = layout.local_tree(WITHIN)
    partial = yield from fan_in(post, tree, source, reduction)
    if layout.leads:
        target = post.place((yield from doubling(post, layout.leaders, partial, reduction)), target)
    return (yield from fan_out(post, tree, target))


def _allreduce_by_node(post: Post, source: Memory, target: Memory, reduction: Reduction) -> Schedule[None]:
    layout = post.layout
    partial = yield from fan_in(post, layout.local_tree(BINARY), source, reduction)
    if layout.leads and len(layout.leaders) > 1:
        yield from ring_allreduce(post, layout.leaders, partial, target, reduction, None)
    elif layout.leads:
        post.place(partial, target)
    yield from stream_out(post, layout.local_tree(WITHIN), segments(target, PIECE))


@Compiled
def reduce_scatter(
    post: Post, source: Memory, sizes: Sequence[int], target: Memory, reduction: Reduction
) -> Schedule[None]:
    """Rank i gets the i-th part of the result, of `sizes[i]` bytes."""
    layout = post.layout
    block = summary(sizes)
    if must_agree(source.size > BULK, block, layout.size):
        zeros, nothing = [0] * layout.size, _nothing_like(reduction)
        yield from agree(post, block, lambda small: reduce_scatter(small, EMPTY, zeros, EMPTY, nothing))
    if source.size > BULK and reduction.commutative:
        blocks = cut(source, sizes)
        in_order = [blocks[rank] for rank in layout.order]
        post.place((yield from ring_reduce(post, layout.order, in_order, reduction)), target)
    else:
        result = yield from reduce(post, source, None, reduction, 0)
        yield from scatter(post, () if result is None else cut(result, sizes), target, 0)


@Compiled
def scan(
    post: Post, source: Memory, target: Memory | None, reduction: Reduction, inclusive: bool
) -> Schedule[Memory | None]:
    """Combine the operands of all lower ranks and, if inclusive, this one's. Exclusive, rank 0 gets None."""
    rank, size = post.layout.rank, post.layout.size
    window = post.clone(source)  # the result over the last `distance` ranks, up to this one
    below = None  # the same without this rank
    distance = 1
    while distance < size:
        if rank + distance < size:
            post.send(rank + distance, window)
        if rank >= distance:
            ticket = post.receive(rank - distance, post.room_for(reduction, source, ()))
            yield None
            earlier = post.payload(ticket)
            window = post.combine(reduction, earlier, window)
            if not inclusive:
                below = earlier if below is None else post.combine(reduction, earlier, below)
        distance *= 2
    result = window if inclusive else below
    return None if result is None else post.place(result, target)


def gather(post: Post, source: Memory, targets: Sequence[Memory | None], root: int) -> Schedule[list[Memory]]:
    """The root gives a target for each rank, and the others give none."""
    return exchange(post, [(root, source)], list(enumerate(targets)))


def scatter(post: Post, sources: Sequence[Memory], target: Memory | None, root: int) -> Schedule[Memory]:
    """The root gives a source for each rank, and the others give none."""
    return (yield from exchange(post, enumerate(sources), [(root, target)]))[0]


@Compiled
def allgather(post: Post, source: Memory, targets: Sequence[Memory]) -> Schedule[None]:
    layout = post.layout
    own = post.place(source, targets[layout.rank])
    blocks = [targets[rank] for rank in layout.order]
    bulk, block = total_size(blocks) > RING_BLOCK * layout.size, summary([each.size for each in targets])
    if must_agree(bulk, block, layout.size):
        yield from agree(post, block, lambda small: allgather(small, EMPTY, [EMPTY] * layout.size))
    if bulk:
        yield from ring_gather(post, layout.order, blocks)
        return

    def join(left: Memory, right: Memory) -> Memory:
        return _joined(post, (left, right))

    sizes = {rank: target.size for rank, target in enumerate(targets)}
    tree = layout.local_tree(WITHIN)
    whole = yield from fan_in(post, tree, own, Reduction(join, sizes=sizes))
    if layout.leads:
        sizes = {group[0]: sum(map(sizes.__getitem__, group)) for group in layout.groups}
        whole = yield from doubling(post, layout.leaders, whole, Reduction(join, sizes=sizes))
    _spread(
        post,
        (yield from fan_out(post, tree, whole if layout.leads else post.room(total_size(blocks)))),
        blocks,
    )


@Compiled
def allgather_into(post: Post, source: Memory | None, target: Memory) -> Schedule[None]:
    """Blocks of one size. With no source, this rank's is in its place already."""
    targets = shares(target, post.layout.size)
    yield from allgather(post, targets[post.layout.rank] if source is None else source, targets)


def allgather_unsized(post: Post, source: Memory) -> Schedule[list[Memory]]:
    """Returns every rank's source, whatever their sizes."""
    framed = joined((borrow(source.size.to_bytes(8, "little")), source))
    whole = yield from allreduce(post, framed, None, CONCATENATION)
    blocks = [EMPTY] * post.layout.size
    offset = 0
    for rank in post.layout.order:
        blocks[rank] = whole.part(offset + 8, whole.get(offset))
        offset += 8 + blocks[rank].size
    return blocks


def alltoallv(
    post: Post, sources: Sequence[Memory], targets: Sequence[Memory | None]
) -> Schedule[list[Memory]]:
    """Blocks of any sizes. Sources and targets may not overlap."""
    rank, size = post.layout.rank, post.layout.size
    # Each rank starts at its neighbour, so that they do not all turn to rank 0 first.
    sends = [(other, sources[other]) for other in (*range(rank, size), *range(rank))]
    return exchange(post, sends, list(enumerate(targets)))


@Compiled
def alltoall(post: Post, source: Memory, target: Memory) -> Schedule[None]:
    """Blocks of one size. The source and the target may not overlap."""
    layout = post.layout
    if source.size != target.size:
        raise SizeMismatch(source.size, target.size)
    block = source.size // layout.size
    small = block <= BUNDLED_BLOCK and source.size * layout.widest <= BUNDLED_TOTAL
    if layout.widest > 2 and must_agree(not small, block, layout.size * layout.widest):
        yield from agree(post, block, lambda rehearsal: alltoall(rehearsal, EMPTY, EMPTY))
    if layout.widest > 2 and small:
        yield from _alltoall_bundled(post, source, target, block)
    else:
        yield from alltoallv(post, shares(source, layout.size), shares(target, layout.size))


def _alltoall_bundled(post: Post, source: Memory, target: Memory, block: int) -> Schedule[None]:
    """One message up from each rank, one between each pair of nodes, and one down to each rank."""
    layout = post.layout
    local = layout.local
    if not layout.leads:
        post.receive(local[0], target)
        post.send(local[0], source)
        return
    rows = [source]
    rows += yield from exchange(post, (), [(rank, post.room(source.size)) for rank in local[1:]])
    # A bundle is ordered by receiver, and then by sender.
    others = [group for group in layout.groups if group[0] != local[0]]
    sends = [
        (group[0], _joined(post, [row.part(rank * block, block) for rank in group for row in rows]))
        for group in others
    ]
    receives = [(group[0], post.room(len(local) * len(group) * block)) for group in others]
    bundles = [shares(bundle, len(local)) for bundle in (yield from exchange(post, sends, receives))]
    for index in reversed(range(len(local))):
        column = post.room(target.size) if index else target
        for rank, row in zip(local, rows, strict=True):
            post.copy(row.part(local[index] * block, block), column.part(rank * block, block))
        for group, bundle in zip(others, bundles, strict=True):
            _spread(post, bundle[index], [column.part(rank * block, block) for rank in group])
        if index:
            post.send(local[index], column)


def _joined(post: Post, parts: Sequence[Memory]) -> Memory:
    whole = post.room(total_size(parts))
    for part, place in zip(parts, cut(whole, [part.size for part in parts]), strict=True):
        post.copy(part, place)
    return whole


def _spread(post: Post, whole: Memory, parts: Sequence[Memory]) -> None:
    for piece, part in zip(cut(whole, [part.size for part in parts]), parts, strict=True):
        post.copy(piece, part)
