"""Builds the wait graph from two looks at the cluster. Only a wait that is in both can be a hang."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from fabric_core.waits import EndpointReport, NodeReport, Queued, SourceLine, Stack, Wait, WaitReport
from fabricctl.hangs.phrases import Names, at, communicator_of, node_of
from fabricctl.hangs.ranks import BUSY, OngoingCall, Rank, awaited_by, is_collective, mark_blocked, observe
from fabricctl.hangs.sites import Sites
from fabricctl.hangs.symbols import Symbols

LONG: Final = 300.0  # seconds after which a wait for a busy peer is no longer taken for load imbalance


@dataclass(eq=False)
class Endpoint:
    """What the two looks show of one endpoint."""

    report: EndpointReport
    waits: list[Wait]  # those that were pending in both looks
    queued: list[Queued]
    progressing: bool  # it finished an operation between the looks
    computing: bool
    said: WaitReport  # its second answer; empty if it gave none
    names: Names  # shared by all the endpoints of its user
    mpi: Rank | None = None  # set if it belongs to a real MPI library, through the provider

    @property
    def address(self) -> str:
        return self.report.address

    @property
    def node(self) -> str:
        return node_of(self.address)

    @property
    def job(self) -> str:
        place = self.names.place(self.address)
        return place.job if place else self.said.job

    @property
    def rank(self) -> int | None:
        place = self.names.place(self.address)
        return place.rank if place else None

    @property
    def name(self) -> str:
        return self.names.full([self.address])

    @property
    def frame(self) -> SourceLine | None:
        return self.mpi.frame if self.mpi else self.said.frame

    @property
    def stacks(self) -> list[Stack]:
        return self.mpi.stacks if self.mpi else self.said.stacks

    @property
    def ongoing(self) -> list[OngoingCall]:
        return self.mpi.ongoing if self.mpi else []

    @property
    def active(self) -> bool:
        return self.progressing or (self.mpi.at_work if self.mpi else self.computing)

    @property
    def at_work(self) -> bool:
        """Whether it is active, or has a thread that works beside one that waits in MPI."""
        return self.active or bool(self.mpi and self.mpi.other_threads)

    @property
    def blocked(self) -> list[Wait]:
        return [wait for wait in self.waits if wait.blocked]

    @property
    def stuck(self) -> bool:
        return bool(self.blocked or self.ongoing) and not self.active

    @property
    def waited(self) -> float:
        ages = [entered.age for entered in self.ongoing] + [wait.age for wait in self.blocked]
        return max(ages, default=0.0)

    @property
    def state(self) -> str:
        if self.report.stopped:
            return f"is stopped (process {self.report.pid})"
        if self.report.answer is None:
            return f"does not answer (process {self.report.pid} is stopped, starved of CPU, or holds the GIL)"
        if self.mpi and self.stuck:
            return "is itself waiting"
        if self.mpi:
            within = f" within {self.ongoing[0].site.call}" if self.ongoing and self.ongoing[0].proven else ""
            return ("is exchanging messages" if self.progressing else self.mpi.state) + within
        if self.active:
            return "is exchanging messages" if self.progressing else "is computing"
        return "is itself waiting" if self.blocked else "is idle, outside the fabric"

    @property
    def doing(self) -> str:
        if not self.stuck:
            return self.state + at(self.frame)
        return (
            self.waiting(self.blocked[0])
            if self.blocked
            else f"waits{at(self.frame)} in {self.ongoing[0].site.call}"
        )

    def call_for(self, wait: Wait) -> str:
        """The name of the MPI call that waits for this operation, or ""."""
        return next(
            (
                entered.site.call
                for entered in self.ongoing
                if wait in awaited_by(entered.site.call, self.waits)
            ),
            "",
        )

    def waiting(self, wait: Wait) -> str:
        what = self.names.operation([wait], self.job)
        if call := self.call_for(wait):
            what = call if is_collective(call) else f"{call} (pending: {what})"
        return f"waits{at(wait.frame)} in {what}"


@dataclass
class WaitGraph:
    """One user's endpoints, and who waits for whom."""

    nodes: dict[str, NodeReport]
    silent: dict[str, str]  # nodes that did not answer, and why
    endpoints: dict[str, Endpoint] = field(default_factory=dict)
    names: Names = field(default_factory=Names)

    def peer_of(self, wait: Wait) -> Endpoint | None:
        return self.endpoints.get(wait.peer or "")

    @cached_property
    def waiters(self) -> dict[str, set[str]]:
        """For each address, the endpoints whose blocked operations name it."""
        waiters: dict[str, set[str]] = {}
        for endpoint in self.endpoints.values():
            for wait in endpoint.blocked:
                waiters.setdefault(wait.peer or "", set()).add(endpoint.address)
        return waiters

    @cached_property
    def may_progress(self) -> set[str]:
        """The endpoints that are at work, or may be waiting for one that is.

        A real MPI's rank may wait where the fabric cannot see for whom. It is taken to wait for a group, its
        job or its job's ranks on one node, whose name joins the addresses in the graph.
        """
        waiters = {address: set(those) for address, those in self.waiters.items()}
        for each in self.endpoints.values():
            neighbours = f"{each.job} on {each.node}"
            waiters.setdefault(each.address, set()).update([each.job, neighbours] * bool(each.job))
            if each.ongoing and not (each.blocked and all(wait.peer for wait in each.blocked)):
                waiters.setdefault(each.job, set()).add(each.address)
            elif each.ongoing and each.mpi and each.mpi.shares_memory:
                waiters.setdefault(neighbours, set()).add(each.address)
        return behind([each.address for each in self.endpoints.values() if each.at_work], waiters)


def behind(culprits: list[str], waiters: dict[str, set[str]]) -> set[str]:
    """The `culprits`, and everyone from whom a chain of waits leads to one of them."""
    found, edge = set(culprits), list(culprits)
    while edge:
        more = waiters.get(edge.pop(), set()) - found
        found |= more
        edge += more
    return found


def _endpoint(before: EndpointReport | None, now: EndpointReport, interval: float, names: Names) -> Endpoint:
    said = now.answer or WaitReport()
    if said.job:
        names.learn(now.address, said.job, said.job_size, said.rank)
    envelopes: list[Wait | Queued] = [*said.waits, *said.queued]
    for envelope in envelopes:
        envelope.communicator = envelope.communicator or communicator_of(envelope.context)
    earlier = before.answer if before is not None and before.pid == now.pid else None
    if earlier is None or now.answer is None:
        # A process that cannot answer, and is not stopped, is in some long call.
        waits = [wait for wait in said.waits if wait.age >= interval]
        progressing, computing = before is None, not now.stopped
    else:
        lasting = {wait.order for wait in earlier.waits}
        waits = [wait for wait in said.waits if wait.order in lasting]
        progressing, computing = said.finished != earlier.finished, said.cpu - earlier.cpu > BUSY * interval
    return Endpoint(now, waits, said.queued, progressing, computing, said, names)


def _observe(ports: list[tuple[Endpoint, WaitReport | None]], interval: float, sites: Sites) -> None:
    """Judge one MPI process from all its endpoints, since the library may poll only one of them."""
    work = min(each.said.cpu - (earlier or each.said).cpu for each, earlier in ports)
    progressing = any(each.progressing or earlier is None for each, earlier in ports)
    main, earlier = max(ports, key=lambda port: port[0].said.finished)
    now = main.said.process
    assert now is not None
    rank = observe(main.report.uid, (earlier and earlier.process) or now, now, work, interval, sites)
    for each, _ in ports:
        each.mpi, each.progressing = rank, progressing
        mark_blocked(rank, each.waits)


def compare(
    first: list[NodeReport],
    second: list[NodeReport],
    silent: dict[str, str],
    interval: float,
    symbols: Symbols | None = None,
) -> dict[int, WaitGraph]:
    """A graph for each uid, since an address means something else to each user."""
    before = {(seen.uid, seen.address): seen for report in first for seen in report.endpoints}
    nodes = {report.node: report for report in second}
    graphs: dict[int, WaitGraph] = {}
    ranks: dict[object, list[tuple[Endpoint, WaitReport | None]]] = {}
    for report in second:
        for seen in report.endpoints:
            graph = graphs.setdefault(seen.uid, WaitGraph(nodes, silent))
            earlier = before.get((seen.uid, seen.address))
            endpoint = graph.endpoints[seen.address] = _endpoint(earlier, seen, interval, graph.names)
            if endpoint.said.process:
                said = earlier.answer if earlier and earlier.pid == seen.pid else None
                ranks.setdefault((report.node, seen.uid, seen.pid, endpoint.rank), []).append(
                    (endpoint, said)
                )
    sites = Sites(symbols or Symbols())
    for ports in ranks.values():
        _observe(ports, interval, sites)
    return graphs
