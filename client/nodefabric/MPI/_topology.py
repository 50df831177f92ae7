"""`Intracomm`, and the communicators with a topology that it makes. Ranks are never reordered."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import index as as_int
from typing import Any, ClassVar, Self

from nodefabric.MPI import _neighbors, _objects
from nodefabric.MPI._comm import Comm
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import CART, DIST_GRAPH, GRAPH, PROC_NULL, UNDEFINED
from nodefabric.MPI._error_classes import ERR_ARG
from nodefabric.MPI._forms import blocking, complete, forms
from nodefabric.MPI._group import Group
from nodefabric.MPI._info import INFO_NULL, Info
from nodefabric.MPI._intercomm import Intercomm
from nodefabric.MPI._shapes import Graph, Grid, Numbers, Shape, weights_of
from nodefabric.MPI._unsupported import DYNAMIC, NEWER, POOLS, SPAWNING, unsupported

Periods = Sequence[bool] | bool | None
Weights = Numbers | int | None


class Intracomm(Comm):
    """A communicator within one group."""

    @classmethod
    def _admits(cls, state: Communicator) -> bool:
        return state.inter is None

    def Create_intercomm(
        self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        return Intercomm._between(self, local_leader, peer_comm, remote_leader, tag)

    def Create_group(self, group: Group, tag: int = 0) -> Any:
        """Unlike `Create`, only the group's members call it."""
        communicator, members = self._communicator, self._members_of(group)
        key = (as_int(tag), *members)
        communicator.subgroups[key] = communicator.subgroups.get(key, 0) + 1
        return self._plain(communicator.derive(members, "Create_group", (key, communicator.subgroups[key])))

    def Create_cart(self, dims: Numbers, periods: Periods = None, reorder: bool = False) -> Cartcomm:
        grid = Grid(dims, periods, self.rank)
        return Cartcomm._shaped(self._communicator, self._first(grid.size), grid)

    def Create_graph(self, index: Numbers, edges: Numbers, reorder: bool = False) -> Graphcomm:
        graph = Graph(index, edges, self.rank)
        return Graphcomm._shaped(self._communicator, self._first(graph.size), graph)

    def Cart_map(self, dims: Numbers, periods: Periods = None) -> int:
        return self.Get_rank() if self.rank < len(self._first(Grid(dims, periods, 0).size)) else UNDEFINED

    def Graph_map(self, index: Numbers, edges: Numbers) -> int:
        return self.Get_rank() if self.rank < len(self._first(Graph(index, edges, 0).size)) else UNDEFINED

    def Create_dist_graph_adjacent(
        self,
        sources: Numbers | None,
        destinations: Numbers | None,
        sourceweights: Weights = None,
        destweights: Weights = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        incoming, outgoing = self._ranks(sources), self._ranks(destinations)
        into, out = weights_of(sourceweights, len(incoming)), weights_of(destweights, len(outgoing))
        shape = Shape(incoming, outgoing, None if into is None and out is None else (into or [], out or []))
        return Distgraphcomm._shaped(self._communicator, self._communicator.members, shape)

    def Create_dist_graph(
        self,
        sources: Numbers,
        degrees: Numbers,
        destinations: Numbers,
        weights: Weights = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> Distgraphcomm:
        """Any rank may name any edges; each is passed to the ranks at its two ends."""
        communicator = self._communicator
        tails = [
            source
            for source, degree in zip(self._ranks(sources), degrees, strict=True)
            for _ in range(degree)
        ]
        given = weights_of(weights, len(tails))
        edges_by_rank: list[list[tuple[int, int, int]]] = [[] for _ in range(communicator.size)]
        for edge in zip(tails, self._ranks(destinations), given or [1] * len(tails), strict=True):
            for end in set(edge[:2]):
                edges_by_rank[end].append(edge)
        edges = [
            edge
            for received in complete(
                communicator, "Create_dist_graph", _objects.alltoall(communicator, edges_by_rank)
            )
            for edge in received
        ]
        into = [(tail, weight) for tail, head, weight in edges if head == communicator.rank]
        out = [(head, weight) for tail, head, weight in edges if tail == communicator.rank]
        shape = Shape([rank for rank, _ in into], [rank for rank, _ in out])
        if given is not None:
            shape.weights = [weight for _, weight in into], [weight for _, weight in out]
        return Distgraphcomm._shaped(communicator, communicator.members, shape)

    def _first(self, count: int) -> list[int]:
        if count > self.size:
            raise self._communicator.fail(
                ERR_ARG, f"the topology needs {count} ranks, and there are {self.size}"
            )
        return self._communicator.members[:count]

    def _ranks(self, ranks: Numbers | None) -> list[int]:
        checked = list(map(as_int, () if ranks is None else ranks))
        for rank in checked:
            self._communicator.contact(rank)
        return checked

    Create_from_group = unsupported(NEWER)
    Spawn = Spawn_multiple = unsupported(SPAWNING, POOLS)
    Accept = Connect = unsupported(DYNAMIC)


class Topocomm(Intracomm):
    """A communicator whose ranks have neighbours."""

    _kinds: ClassVar[tuple[int, ...]] = (CART, GRAPH, DIST_GRAPH)

    @classmethod
    def _admits(cls, state: Communicator) -> bool:
        return state.topology is not None and state.topology.kind in cls._kinds

    @classmethod
    def _shaped(cls, parent: Communicator, members: list[int], shape: Shape) -> Self:
        communicator = parent.derive(members, cls.__name__)
        if communicator is not None:
            communicator.topology = shape
        return cls._of(communicator)

    @property
    def _shape(self) -> Any:
        return self._communicator.topology

    inedges = property(lambda self: list(self._shape.sources))
    outedges = property(lambda self: list(self._shape.destinations))
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))

    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = forms(_neighbors.Neighbor_allgather)
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = forms(
        _neighbors.Neighbor_allgatherv
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = forms(_neighbors.Neighbor_alltoall)
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = forms(_neighbors.Neighbor_alltoallv)
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = forms(_neighbors.Neighbor_alltoallw)
    neighbor_allgather = blocking(_neighbors.neighbor_allgather)
    neighbor_alltoall = blocking(_neighbors.neighbor_alltoall)


class Cartcomm(Topocomm):
    """A grid of ranks."""

    _kinds = (CART,)
    _shape: Grid

    def Get_dim(self) -> int:
        return len(self._shape.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return list(self._shape.dims), list(self._shape.periods), self.Get_coords(self.rank)

    def Get_coords(self, rank: int) -> list[int]:
        return self._shape.coordinates(as_int(rank))

    def Get_cart_rank(self, coords: Numbers) -> int:
        if (rank := self._shape.rank_at(coords)) == PROC_NULL:
            raise self._communicator.fail(
                ERR_ARG, f"{list(coords)} is outside the grid of {self._shape.dims}"
            )
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """The source and the destination of a shift."""
        return self._shape.shifted(self.rank, direction, -disp), self._shape.shifted(
            self.rank, direction, disp
        )

    def Sub(self, remain_dims: Sequence[bool]) -> Cartcomm:
        grid, communicator = self._shape, self._communicator
        if len(remain_dims) != len(grid.dims):
            raise ValueError(
                f"expected a flag for each of {len(grid.dims)} dimensions, not {len(remain_dims)}"
            )
        dropped = [not remains for remains in remain_dims]
        positions = [list(compress(grid.coordinates(rank), dropped)) for rank in range(grid.size)]
        ranks = [rank for rank, position in enumerate(positions) if position == positions[communicator.rank]]
        periods = [bool(period) for period in compress(grid.periods, remain_dims)]
        part = Grid(list(compress(grid.dims, remain_dims)), periods, ranks.index(communicator.rank))
        return self._shaped(communicator, [communicator.members[rank] for rank in ranks], part)

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])


class Graphcomm(Topocomm):
    """A graph that every rank knows in full."""

    _kinds = (GRAPH,)
    _shape: Graph

    def Get_dims(self) -> tuple[int, int]:
        return self._shape.size, len(self._shape.edges)

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return list(self._shape.index), list(self._shape.edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        return self._shape.neighbors(rank)

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    dims = property(Get_dims)
    topo = property(Get_topo)
    nnodes = property(lambda self: self.dims[0])
    nedges = property(lambda self: self.dims[1])
    index = property(lambda self: self.topo[0])
    edges = property(lambda self: self.topo[1])
    neighbors = Topocomm.outedges
    nneighbors = Topocomm.outdegree


class Distgraphcomm(Topocomm):
    """A graph of which each rank knows its own edges."""

    _kinds = (DIST_GRAPH,)
    _shape: Shape

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._shape.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        weights = self._shape.weights
        return self.inedges, self.outedges, weights and (list(weights[0]), list(weights[1]))
