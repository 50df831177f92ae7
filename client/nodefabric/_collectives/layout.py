"""Which ranks share a node, and the trees that follow from it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby

CHAIN = 1  # the radix of a tree in which each member has one child
MAX_CACHED_TREES = 256


class Tree:
    """One rank's parent and children. In the members' order, a rank comes before all of its descendants."""

    def __init__(
        self, parent: int | None, children: list[int], branches: Sequence[Sequence[int]] = ()
    ) -> None:
        self.parent = parent
        self.children = children
        # For each child: the child, followed by its descendants if they are known.
        self.branches = branches or [[child] for child in children]


def tree_over(members: Sequence[int], rank: int, radix: int) -> Tree:
    """The k-nomial tree whose root is the first member."""
    index = members.index(rank)
    if radix == CHAIN:
        return Tree(members[index - 1] if index else None, list(members[index + 1 : index + 2]))
    branches: list[Sequence[int]] = []
    stride, offset = 1, 0
    while stride < len(members) and not (offset := index % (stride * radix)):
        starts = range(index + stride, min(index + stride * radix, len(members)), stride)
        branches += [members[start : start + stride] for start in starts]
        stride *= radix
    return Tree(members[index - offset] if offset else None, [branch[0] for branch in branches], branches)


class Layout:
    """The ranks of a team, grouped by node. The first rank of a group is that node's leader."""

    def __init__(self, groups: list[list[int]], rank: int) -> None:
        self.groups = groups
        self.rank = rank
        self.order: list[int] = [member for group in groups for member in group]
        self.size: int = len(self.order)
        self.leaders: list[int] = [group[0] for group in groups]
        self.widest: int = max(map(len, groups))
        self.local: list[int] = next(group for group in groups if rank in group)
        self.leads: bool = self.local[0] == rank
        self._in_rank_order: Layout | None = None
        self._trees: dict[tuple[int, int, int], Tree] = {}

    @classmethod
    def of(cls, nodes: Sequence[Hashable], rank: int) -> Layout:
        """The layout of ranks that run on `nodes`, one entry for each."""
        groups: dict[Hashable, list[int]] = {}
        for member, node in enumerate(nodes):
            groups.setdefault(node, []).append(member)
        return cls(list(groups.values()), rank)

    def in_rank_order(self) -> Layout:
        """This layout with groups split into consecutive ranks, for reductions that do not commute."""
        if self._in_rank_order is None:
            leader = {member: group[0] for group in self.groups for member in group}
            runs = groupby(range(self.size), leader.__getitem__)
            self._in_rank_order = Layout([list(run) for _, run in runs], self.rank)
        return self._in_rank_order

    def local_tree(self, radix: int) -> Tree:
        """A tree over this node's ranks, below their leader."""
        key = (-1, radix, 0)
        return self._trees.get(key) or self._remember(key, tree_over(self.local, self.rank, radix))

    def tree(self, root: int, within: int, across: int) -> Tree:
        """A tree over all ranks that enters each node once, given the radix within and across nodes."""
        key = (root, within, across)
        return self._trees.get(key) or self._remember(key, self._build_tree(root, within, across))

    def _build_tree(self, root: int, within: int, across: int) -> Tree:
        home = next(index for index, group in enumerate(self.groups) if root in group)
        local = _rotated(self.local, self.local.index(root)) if root in self.local else self.local
        inner = tree_over(local, self.rank, within)
        if inner.parent is not None:
            return inner
        outer = tree_over([root, *_rotated(self.leaders, home)[1:]], self.rank, across)
        return Tree(outer.parent, inner.children + outer.children)

    def _remember(self, key: tuple[int, int, int], tree: Tree) -> Tree:
        if len(self._trees) >= MAX_CACHED_TREES:
            self._trees.clear()
        self._trees[key] = tree
        return tree


def _rotated(members: list[int], first: int) -> list[int]:
    return members[first:] + members[:first]
