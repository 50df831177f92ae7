"""The patterns of messages from which collectives are built: trees, recursive doubling and rings."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from fabric_core.limits import MIB
from fabric_core.native.memory import Memory
from nodefabric._collectives.layout import Tree
from nodefabric._collectives.schedule import Post, Reduction, Schedule, Ticket
from nodefabric._collectives.spans import shares

ALONE = Tree(None, [])
RING_PIECE = 1 * MIB
ROOMS = 4  # pieces that may be arriving at once, when each needs scratch memory


def exchange(
    post: Post, sends: Iterable[tuple[int, Memory]], receives: Sequence[tuple[int, Memory | None]]
) -> Schedule[list[Memory]]:
    """Send and receive the given (rank, bytes) all at once. Returns what each receive brought."""
    me = post.layout.rank
    tickets = [None if rank == me else post.receive(rank, buffer) for rank, buffer in receives]
    own: deque[Memory] = deque()
    for rank, data in sends:
        if rank == me:
            own.append(data)
        else:
            post.send(rank, data)
    kept = deque([post.place(own.popleft(), buffer) for rank, buffer in receives if rank == me])
    yield None
    return [kept.popleft() if ticket is None else post.payload(ticket) for ticket in tickets]


def fan_out(post: Post, tree: Tree, data: Memory | None) -> Schedule[Memory]:
    """Pass the root's data down. Elsewhere `data` is the buffer, or None for any size."""
    if tree.parent is not None:
        ticket = post.receive(tree.parent, data)
        yield ticket
        data = post.payload(ticket)
    assert data is not None
    for child in reversed(tree.children):  # the farthest first, as it has the most to pass on
        post.send(child, data)
    return data


def stream_out(post: Post, tree: Tree, pieces: Sequence[Memory]) -> Schedule[None]:
    """Pass pieces down, each as soon as it is here, so that all levels of the tree work at once."""
    tickets = [] if tree.parent is None else [post.receive(tree.parent, piece) for piece in pieces]
    for index, piece in enumerate(pieces):
        if tickets:
            yield tickets[index]
        for child in reversed(tree.children):
            post.send(child, piece)


def fan_in(post: Post, tree: Tree, operand: Memory, reduction: Reduction) -> Schedule[Memory]:
    """Combine operands up the tree, in the members' order. The root gets the result."""
    for ticket in [
        post.receive(ranks[0], post.room_for(reduction, operand, ranks)) for ranks in tree.branches
    ]:
        yield ticket
        operand = post.combine(reduction, operand, post.payload(ticket))
    if tree.parent is not None:
        yield post.send(tree.parent, operand)
    return operand


def doubling(post: Post, members: list[int], operand: Memory, reduction: Reduction) -> Schedule[Memory]:
    """Give every member the result in log2(n) rounds. All combine in one order, and get the same bits."""
    index: int = members.index(post.layout.rank)
    spare: int = len(members) - (1 << len(members).bit_length() - 1)
    # The first members pair up, so that a power of two remains.
    pair: Tree = ALONE
    if index < 2 * spare:
        pair = Tree(members[index - 1], []) if index % 2 else Tree(None, [members[index + 1]])
        operand = yield from fan_in(post, pair, operand, reduction)
        if pair.parent is not None:
            return (yield from fan_out(post, pair, post.room_for(reduction, operand, members)))
    core = members[: 2 * spare : 2] + members[2 * spare :] if spare else members
    index = core.index(post.layout.rank)
    bit: int = 1
    while bit < len(core):
        first = (index ^ bit) & -bit  # in `core`, of those whose operands the partner has combined
        theirs = members[first + min(first, spare) : first + bit + min(first + bit, spare)]
        post.send(core[index ^ bit], operand)
        ticket = post.receive(core[index ^ bit], post.room_for(reduction, operand, theirs))
        yield None
        if index & bit:
            operand = post.combine(reduction, post.payload(ticket), post.clone(operand))
        else:
            operand = post.combine(reduction, operand, post.payload(ticket))
        bit <<= 1
    for child in pair.children:
        post.send(child, operand)
    return operand


def ring_reduce(
    post: Post, members: list[int], blocks: list[Memory], reduction: Reduction
) -> Schedule[Memory]:
    """Combine all members' i-th blocks at the i-th member. The reduction must be commutative."""
    index, count = members.index(post.layout.rank), len(members)
    partial = blocks[index - 1]
    rooms = [post.room(max([block.size for block in blocks])) for _ in range(min(count - 1, 2))]
    for step in range(2, count + 1):
        own = blocks[index - step]
        ticket = post.receive(members[index - 1], rooms[step % 2].part(0, own.size))
        post.send(members[(index + 1) % count], partial)
        yield None
        partial = post.combine(reduction, own, post.payload(ticket))
    return partial


def ring_allreduce(
    post: Post,
    members: list[int],
    source: Memory,
    target: Memory,
    reduction: Reduction,
    scratch: Memory | None,
) -> Schedule[None]:
    """Each piece goes round twice, gathering operands and then as the result, and moves on at once.

    Operands arrive in the target, unless that is the source: fresh memory costs more in page faults than
    the network does. They then pass through `scratch`, which holds `ROOMS` pieces.
    """
    size, index = len(members), members.index(post.layout.rank)
    before, after = members[index - 1], members[(index + 1) % size]
    own = _in_ring_order(source, size, index, reduction.itemsize)
    results = _in_ring_order(target, size, index, reduction.itemsize)
    count = len(own) // size
    for piece in own[:count]:
        post.send(after, piece)

    rooms: list[Memory | None] = [None] * len(own)
    if source.address() == target.address():
        largest = max([piece.size for piece in own])
        rooms = [*shares(post.room(ROOMS * largest) if scratch is None else scratch, ROOMS, 1)]
    operands = deque(zip(own[count:], results[count:], strict=True))
    arriving: deque[tuple[Ticket, Memory, Memory, Memory | None]] = deque()
    while operands or arriving:
        while operands and rooms:
            (operand, result), room = operands.popleft(), rooms.pop()
            ticket = post.receive(before, result if room is None else room.part(0, result.size))
            arriving.append((ticket, operand, result, room))
            if not operands:  # each result comes only after its piece has left here
                tickets = [post.receive(before, piece) for piece in results[:-count]]
        ticket, operand, result, room = arriving.popleft()
        yield ticket
        arrived = post.payload(ticket)
        left, right = (operand, arrived) if room is None else (arrived, result)
        post.send(after, post.place(post.combine(reduction, left, right), result))
        rooms.append(room)

    for ticket, piece in zip(tickets[:-count], results, strict=False):
        yield ticket
        post.send(after, piece)
    yield None


def _in_ring_order(whole: Memory, size: int, index: int, itemsize: int) -> list[Memory]:
    """The pieces of all blocks, as many of each, in the order that the member at `index` handles them."""
    blocks = shares(whole, size, itemsize)
    count = -(-blocks[0].size // RING_PIECE)
    return [piece for step in range(size) for piece in shares(blocks[index - step], count, itemsize)]


def ring_gather(post: Post, members: list[int], blocks: list[Memory]) -> Schedule[None]:
    """Give every member the i-th block of the i-th member."""
    index, count = members.index(post.layout.rank), len(members)
    tickets = [post.receive(members[index - 1], blocks[index - step]) for step in range(1, count)]
    for step, ticket in enumerate(tickets):
        post.send(members[(index + 1) % count], blocks[index - step])
        yield ticket
