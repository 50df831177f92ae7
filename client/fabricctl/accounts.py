"""Asks the nodes for their parts of the user's jobs, and puts each job's parts together."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Final

import msgspec

from fabric_core.jobs import JobPart, JobsReport, Traffic
from fabricctl.hangs.survey import ask_nodes

SLACK: Final = 1.0  # seconds by which the parts of one job on two nodes may seem not to overlap


@dataclass
class Part:
    """A node's `JobPart`, with its times by this machine's clock."""

    node: str
    reported: JobPart
    began: float
    ended: float  # or, if it still runs, the time of the report
    tx_rate: float = 0.0  # bytes a second, since the previous tally
    rx_rate: float = 0.0


@dataclass
class Account:
    """One run of a job, on all of its nodes. Another run may have the same name."""

    name: str
    uid: int
    began: float
    ended: float = 0.0
    scheduler_id: str | None = None
    parts: list[Part] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)

    def admits(self, part: Part) -> bool:
        """Whether the part overlaps this run in time, and has no other id from its scheduler."""
        ids = part.reported.scheduler_ids
        if ids and self.scheduler_id not in (None, ids[0]):
            return False
        return part.began <= self.ended + (0 if part.node in self.nodes else SLACK)

    def add(self, part: Part) -> None:
        self.parts.append(part)
        self.nodes.add(part.node)
        self.ended = max(self.ended, part.ended)
        self.scheduler_id = self.scheduler_id or next(iter(part.reported.scheduler_ids), None)

    @property
    def is_running(self) -> bool:
        return any(part.reported.ended is None for part in self.parts)

    @property
    def addresses(self) -> set[str]:
        """The addresses of the job's open endpoints."""
        return {f"{part.node}/{name}" for part in self.parts for name in part.reported.endpoints}

    @property
    def traffic(self) -> Traffic:
        return sum((part.reported.traffic for part in self.parts), Traffic())

    @property
    def link_failures(self) -> int:
        """How many links have failed. Both ends count a failure, so each pair's higher count is taken."""
        by_pair: defaultdict[frozenset[str], int] = defaultdict(int)
        for part in self.parts:
            for peer, count in part.reported.link_failures.items():
                pair = frozenset((part.node, peer))
                by_pair[pair] = max(by_pair[pair], count)
        return sum(by_pair.values())

    def is_called(self, job: str) -> bool:
        return job == self.name or any(job in part.reported.scheduler_ids for part in self.parts)


class Tally:
    """What the nodes report at one moment, including the jobs that ended in the last `history` seconds."""

    def __init__(self, socket: str | None, nodes: list[str], silent: dict[str, str], history: float) -> None:
        self._reports: dict[str, JobsReport] = {}
        self.parts: list[Part] = []
        for answer in ask_nodes(socket, nodes, silent, history=history):
            report = self._reports[answer.node] = msgspec.msgpack.decode(answer.report, type=JobsReport)
            # The report was made between our question and its answer. If the node's clock says otherwise,
            # shift its times by the least that makes them fit.
            shift = min(max(report.now, answer.asked), answer.heard) - report.now
            self.parts += [
                Part(answer.node, reported, reported.began + shift, (reported.ended or report.now) + shift)
                for reported in report.parts
            ]
        self.taken = time.monotonic()

    def longest_run(self) -> float:
        """The seconds of history needed to include the ended parts of jobs that still run elsewhere."""
        now = time.time()
        return max((now - each.began + SLACK for each in self.accounts() if each.is_running), default=0.0)

    def measure_rates(self, earlier: Tally) -> None:
        counted = {_identity(part): part.reported.traffic for part in earlier.parts}
        for part in self.parts:
            now, before = self._reports[part.node].now, earlier._reports.get(part.node)
            if (
                before
                and now > before.now
                and (part.reported.began > before.now or _identity(part) in counted)
            ):
                news = part.reported.traffic.beyond(counted.get(_identity(part), Traffic()))
                part.tx_rate, part.rx_rate = (n / (now - before.now) for n in (news.tx_bytes, news.rx_bytes))

    def accounts(self) -> list[Account]:
        """The runs, oldest first. Parts belong to one run if they have the same name and overlap in time."""
        accounts: list[Account] = []
        recent: defaultdict[tuple[int, str], list[Account]] = defaultdict(list)
        for part in sorted(self.parts, key=lambda part: part.began):
            key = part.reported.uid, part.reported.name
            recent[key] = [each for each in recent[key] if part.began <= each.ended + SLACK]
            account = next((each for each in reversed(recent[key]) if each.admits(part)), None)
            if account is None:
                account = Account(part.reported.name, part.reported.uid, part.began)
                recent[key].append(account)
                accounts.append(account)
            account.add(part)
        return accounts


def _identity(part: Part) -> tuple[str, int, str, float]:
    return part.node, part.reported.uid, part.reported.name, part.reported.began


def addresses_of(job: str, socket: str | None, nodes: list[str]) -> set[str]:
    """The open endpoints of the jobs that have this name, or this id from their scheduler."""
    accounts = Tally(socket, nodes, {}, 0.0).accounts()
    return {address for each in accounts if each.is_called(job) for address in each.addresses}
