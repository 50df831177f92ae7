"""The geometry of topologies: grids, graphs, and how to factor a number of ranks into a grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import index as as_int

from nodefabric.MPI._constants import CART, DIST_GRAPH, GRAPH, PROC_NULL, UNWEIGHTED, WEIGHTS_EMPTY
from nodefabric.MPI._error_classes import ERR_ARG, ERR_DIMS, ERR_RANK, ERR_TOPOLOGY
from nodefabric.MPI._errors import Error

Numbers = Sequence[int]


class Shape:
    """One rank's neighbours in a topology. A distributed graph uses this base class directly."""

    kind = DIST_GRAPH

    def __init__(
        self, sources: list[int], destinations: list[int], weights: tuple[list[int], list[int]] | None = None
    ) -> None:
        self.sources, self.destinations, self.weights = sources, destinations, weights


class Grid(Shape):
    """Ranks in row-major order."""

    kind = CART

    def __init__(self, dims: Numbers, periods: Sequence[bool] | bool | None, rank: int) -> None:
        self.dims = list(map(as_int, dims))
        if periods is None or isinstance(periods, int):
            periods = [bool(periods)] * len(self.dims)
        self.periods = [int(bool(period)) for period in periods]
        if len(self.periods) != len(self.dims):
            raise ValueError(
                f"a grid of {len(self.dims)} dimensions needs as many periods, not {len(self.periods)}"
            )
        if any(length < 1 for length in self.dims):
            raise Error(ERR_DIMS, f"a grid cannot have the dimensions {self.dims}")
        self.size = math.prod(self.dims)
        axes = range(len(self.dims) if rank < self.size else 0)
        neighbors = [self.shifted(rank, axis, step) for axis in axes for step in (-1, 1)]
        super().__init__(neighbors, neighbors)

    def coordinates(self, rank: int) -> list[int]:
        if not 0 <= rank < self.size:
            raise Error(ERR_RANK, f"there is no rank {rank} in a grid of {self.size}")
        return [rank // math.prod(self.dims[axis + 1 :]) % length for axis, length in enumerate(self.dims)]

    def rank_at(self, coordinates: Numbers) -> int:
        """`PROC_NULL` beyond an edge that does not wrap around."""
        if len(coordinates) != len(self.dims):
            raise ValueError(f"expected {len(self.dims)} coordinates, not {len(coordinates)}")
        rank = 0
        for position, length, wraps in zip(map(as_int, coordinates), self.dims, self.periods, strict=True):
            if not (wraps or 0 <= position < length):
                return PROC_NULL
            rank = rank * length + position % length
        return rank

    def shifted(self, rank: int, axis: int, step: int) -> int:
        if not 0 <= axis < len(self.dims):
            raise Error(ERR_DIMS, f"there is no direction {axis} in a grid of {len(self.dims)} dimensions")
        coordinates = self.coordinates(rank)
        coordinates[axis] += step
        return self.rank_at(coordinates)


class Graph(Shape):
    """Node i's neighbours are `edges[index[i - 1] : index[i]]`."""

    kind = GRAPH

    def __init__(self, index: Numbers, edges: Numbers, rank: int) -> None:
        self.index, self.edges = list(map(as_int, index)), list(map(as_int, edges))
        if self.index and self.index[0] == 0 and self.index[-1] == len(self.edges):
            del self.index[0]  # the offsets of a compressed sparse row matrix
        self.size = len(self.index)
        if not all(0 <= edge < self.size for edge in self.edges):
            raise Error(ERR_TOPOLOGY, f"an edge leads out of the graph of {self.size} nodes")
        neighbors = self.neighbors(rank) if rank < self.size else []
        super().__init__(neighbors, neighbors)

    def neighbors(self, rank: int) -> list[int]:
        if not 0 <= rank < self.size:
            raise Error(ERR_RANK, f"there is no rank {rank} in a graph of {self.size}")
        return self.edges[self.index[rank - 1] if rank else 0 : self.index[rank]]


def weights_of(given: Numbers | int | None, count: int) -> list[int] | None:
    if given is None or (isinstance(given, int) and given == UNWEIGHTED):
        return None
    weights = [] if isinstance(given, int) and given == WEIGHTS_EMPTY else list(map(as_int, given))  # type: ignore[arg-type]
    if len(weights) != count:
        raise ValueError(f"{count} edges need as many weights, not {len(weights)}")
    return weights


def Compute_dims(nnodes: int, dims: int | Numbers) -> list[int]:
    """Fill in the zeros of `dims` with lengths that are as near each other as can be, the largest first."""
    given = list(map(as_int, dims)) if hasattr(dims, "__len__") else [0] * as_int(dims)  # type: ignore[arg-type]
    if nnodes < 1:
        raise Error(ERR_ARG, f"a grid cannot have {nnodes} ranks")
    free, rest = divmod(nnodes, math.prod(filter(None, given)))
    choices = [] if rest or min(given, default=0) < 0 else list(_factorings(free, given.count(0), free))
    if not choices:
        raise Error(ERR_DIMS, f"{nnodes} ranks do not fill a grid of {given}")
    best = iter(min(choices))
    return [length or next(best) for length in given]


def _factorings(number: int, count: int, largest: int) -> Iterator[tuple[int, ...]]:
    """The ways to write `number` as `count` factors in descending order."""
    if count == 0:
        if number == 1:
            yield ()
        return
    for factor in range(1, min(number, largest) + 1):
        if number % factor == 0 and factor**count >= number:
            for others in _factorings(number // factor, count - 1, factor):
                yield factor, *others
