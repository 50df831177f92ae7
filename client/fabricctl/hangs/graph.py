"""Two looks at the cluster, a moment apart. Only what is the same in both can be a hang."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from fabric_core.waits import EndpointReport, Frame, NodeReport, Queued, Wait, WaitReport
from fabricctl.hangs.phrases import Names, at, communicator_of

BUSY: Final = 0.02  # of a core


@dataclass(eq=False)
class Endpoint:
    """One endpoint over both looks."""

    report: EndpointReport
    waits: list[Wait]  # pending throughout
    queued: list[Queued]
    progressing: bool  # it finished an operation
    computing: bool
    said: WaitReport  # empty if it did not answer
    names: Names  # for all of its user's endpoints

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
    def frame(self) -> Frame | None:
        return self.said.frame

    @property
    def active(self) -> bool:
        return self.progressing or self.computing

    @property
    def blocked(self) -> list[Wait]:
        return [wait for wait in self.waits if wait.blocked]

    @property
    def stuck(self) -> bool:
        return bool(self.blocked) and not self.active

    @property
    def state(self) -> str:
        if self.report.stopped:
            return f"is stopped (process {self.report.pid})"
        if self.report.answer is None:
            return f"does not answer (process {self.report.pid} is stopped, starved of CPU, or holds the GIL)"
        if self.active:
            return "is exchanging messages" if self.progressing else "is computing"
        return "is itself waiting" if self.blocked else "is idle, outside the fabric"

    @property
    def doing(self) -> str:
        return self.waiting(self.blocked[0]) if self.stuck else self.state + at(self.frame)

    def waiting(self, wait: Wait) -> str:
        return f"waits{at(wait.frame)} in {self.names.operation([wait], self.job)}"


@dataclass
class WaitGraph:
    """One user's endpoints."""

    nodes: dict[str, NodeReport]
    silent: dict[str, str]  # nodes that did not answer, and why
    endpoints: dict[str, Endpoint] = field(default_factory=dict)
    names: Names = field(default_factory=Names)

    def peer_of(self, wait: Wait) -> Endpoint | None:
        return self.endpoints.get(wait.peer or "")

    @cached_property
    def waiters(self) -> dict[str, set[str]]:
        """Who waits for each address by name."""
        waiters: dict[str, set[str]] = {}
        for endpoint in self.endpoints.values():
            for wait in endpoint.blocked:
                waiters.setdefault(wait.peer or "", set()).add(endpoint.address)
        return waiters

    @cached_property
    def hopeful(self) -> set[str]:
        """Those that are at work, or wait for one that is."""
        return behind([each.address for each in self.endpoints.values() if each.active], self.waiters)


def behind(seats: list[str], waiters: dict[str, set[str]]) -> set[str]:
    """The seats, and all from which a chain of waits leads to one."""
    found, edge = set(seats), list(seats)
    while edge:
        more = waiters.get(edge.pop(), set()) - found
        found |= more
        edge += more
    return found


def node_of(address: str) -> str:
    return address.partition("/")[0]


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


def compare(
    first: list[NodeReport], second: list[NodeReport], silent: dict[str, str], interval: float
) -> dict[int, WaitGraph]:
    """A graph for each uid, since an address means something else to each user."""
    before = {(seen.uid, seen.address): seen for report in first for seen in report.endpoints}
    nodes = {report.node: report for report in second}
    graphs: dict[int, WaitGraph] = {}
    for report in second:
        for seen in report.endpoints:
            graph = graphs.setdefault(seen.uid, WaitGraph(nodes, silent))
            earlier = before.get((seen.uid, seen.address))
            graph.endpoints[seen.address] = _endpoint(earlier, seen, interval, graph.names)
    return graphs
