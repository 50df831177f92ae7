"""Two looks at the cluster, a moment apart. Only what is the same in both can be a hang."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final

from fabric_core.testimony import NodeReport, Queued, Testimony, Wait, Witness

BUSY: Final = 0.02  # of a core


@dataclass(eq=False)
class Actor:
    """One endpoint over both looks."""

    witness: Witness
    waits: list[Wait]  # pending throughout
    queued: list[Queued]
    progressing: bool  # it finished an operation
    computing: bool
    job: str
    job_size: int

    @property
    def address(self) -> str:
        return self.witness.address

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
        if self.witness.stopped:
            return f"is stopped (process {self.witness.pid})"
        if self.witness.testimony is None:
            return f"does not answer (process {self.witness.pid} is stopped, or holds the GIL)"
        if self.active:
            return "is exchanging messages" if self.progressing else "is computing"
        return "is itself waiting" if self.blocked else "is idle, outside the fabric"


@dataclass
class Scene:
    """One user's endpoints."""

    nodes: dict[str, NodeReport]
    silent: dict[str, str]  # nodes that did not answer, and why
    actors: dict[str, Actor] = field(default_factory=dict)

    def peer_of(self, wait: Wait) -> Actor | None:
        return self.actors.get(wait.peer or "")


def node_of(address: str) -> str:
    return address.partition("/")[0]


def _actor(before: Witness | None, now: Witness, interval: float) -> Actor:
    said = now.testimony or Testimony()
    earlier = before.testimony if before is not None and before.pid == now.pid else None
    if earlier is None or now.testimony is None:
        # A process that cannot answer, and is not stopped, is in some long call.
        waits = [wait for wait in said.waits if wait.age >= interval]
        return Actor(now, waits, said.queued, before is None, not now.stopped, said.job, said.job_size)
    lasting = {wait.order for wait in earlier.waits}
    return Actor(
        now,
        [wait for wait in said.waits if wait.order in lasting],
        said.queued,
        said.finished != earlier.finished,
        said.cpu - earlier.cpu > BUSY * interval,
        said.job,
        said.job_size,
    )


def compare(
    first: list[NodeReport], second: list[NodeReport], silent: dict[str, str], interval: float
) -> dict[int, Scene]:
    """A scene for each uid, since an address means something else to each user."""
    before = {(seen.uid, seen.address): seen for report in first for seen in report.witnesses}
    nodes = {report.node: report for report in second}
    scenes: dict[int, Scene] = {}
    for report in second:
        for witness in report.witnesses:
            scene = scenes.setdefault(witness.uid, Scene(nodes, silent))
            scene.actors[witness.address] = _actor(
                before.get((witness.uid, witness.address)), witness, interval
            )
    return scenes
