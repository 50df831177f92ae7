"""Two looks at the cluster, a moment apart. Only what is the same in both can be a hang."""

from dataclasses import dataclass, field
from typing import Final

from fabric_core.waits import EndpointReport, NodeReport, Queued, Wait, WaitReport

BUSY: Final = 0.02  # of a core


@dataclass(eq=False)
class Endpoint:
    """One endpoint over both looks."""

    report: EndpointReport
    waits: list[Wait]  # pending throughout
    queued: list[Queued]
    progressing: bool  # it finished an operation
    computing: bool
    job: str
    job_size: int

    @property
    def address(self) -> str:
        return self.report.address

    @property
    def node(self) -> str:
        return node_of(self.address)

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
            return f"does not answer (process {self.report.pid} is stopped, or holds the GIL)"
        if self.active:
            return "is exchanging messages" if self.progressing else "is computing"
        return "is itself waiting" if self.blocked else "is idle, outside the fabric"


@dataclass
class WaitGraph:
    """One user's endpoints."""

    nodes: dict[str, NodeReport]
    silent: dict[str, str]  # nodes that did not answer, and why
    endpoints: dict[str, Endpoint] = field(default_factory=dict)

    def peer_of(self, wait: Wait) -> Endpoint | None:
        return self.endpoints.get(wait.peer or "")


def node_of(address: str) -> str:
    return address.partition("/")[0]


def _endpoint(before: EndpointReport | None, now: EndpointReport, interval: float) -> Endpoint:
    said = now.answer or WaitReport()
    earlier = before.answer if before is not None and before.pid == now.pid else None
    if earlier is None or now.answer is None:
        # A process that cannot answer, and is not stopped, is in some long call.
        waits = [wait for wait in said.waits if wait.age >= interval]
        progressing, computing = before is None, not now.stopped
    else:
        lasting = {wait.order for wait in earlier.waits}
        waits = [wait for wait in said.waits if wait.order in lasting]
        progressing, computing = said.finished != earlier.finished, said.cpu - earlier.cpu > BUSY * interval
    return Endpoint(now, waits, said.queued, progressing, computing, said.job, said.job_size)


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
            graph.endpoints[seen.address] = _endpoint(before.get((seen.uid, seen.address)), seen, interval)
    return graphs
