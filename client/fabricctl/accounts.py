"""Asks the nodes for their parts of the user's jobs, and puts each job's parts together."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Final

import msgspec

from fabric_core.jobs import JobPart, JobsReport, Traffic
from fabricctl.hangs.survey import ask_nodes

SLACK: Final = 1.0  # seconds by which one job's stays on two nodes may seem to miss each other


@dataclass
class Part:
    """A node's `JobPart`, with its times by this machine's clock."""

    node: str
    told: JobPart
    began: float
    ended: float  # or when it was reported, if it still runs
    tx_rate: float = 0.0  # bytes a second, since the tally before
    rx_rate: float = 0.0


@dataclass
class Account:
    """One run of a job, on all of its nodes. The same name may have been used before, or elsewhere."""

    name: str
    uid: int
    began: float
    ended: float = 0.0
    scheduler_id: str | None = None
    parts: list[Part] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)

    def admits(self, part: Part) -> bool:
        ids = part.told.scheduler_ids
        if ids and self.scheduler_id not in (None, ids[0]):
            return False
        return part.began <= self.ended + (0 if part.node in self.nodes else SLACK)

    def add(self, part: Part) -> None:
        self.parts.append(part)
        self.nodes.add(part.node)
        self.ended = max(self.ended, part.ended)
        self.scheduler_id = self.scheduler_id or next(iter(part.told.scheduler_ids), None)

    @property
    def is_running(self) -> bool:
        return any(part.told.ended is None for part in self.parts)

    @property
    def addresses(self) -> set[str]:
        """Of its open endpoints."""
        return {f"{part.node}/{name}" for part in self.parts for name in part.told.endpoints}

    @property
    def traffic(self) -> Traffic:
        return sum((part.told.traffic for part in self.parts), Traffic())

    @property
    def link_failures(self) -> int:
        """Both ends of a link see it fail."""
        by_pair: defaultdict[frozenset[str], int] = defaultdict(int)
        for part in self.parts:
            for peer, count in part.told.link_failures.items():
                pair = frozenset((part.node, peer))
                by_pair[pair] = max(by_pair[pair], count)
        return sum(by_pair.values())

    def is_called(self, job: str) -> bool:
        return job == self.name or any(job in part.told.scheduler_ids for part in self.parts)


class Tally:
    """The nodes' accounts at one moment, with the jobs that ended in the `history` seconds before."""

    def __init__(self, socket: str | None, nodes: list[str], silent: dict[str, str], history: float) -> None:
        self._reports: dict[str, JobsReport] = {}
        self.parts: list[Part] = []
        for answer in ask_nodes(socket, nodes, silent, history=history):
            report = self._reports[answer.node] = msgspec.msgpack.decode(answer.report, type=JobsReport)
            # A node's clock is trusted unless it is provably wrong.
            shift = min(max(report.now, answer.asked), answer.heard) - report.now
            self.parts += [
                Part(answer.node, told, told.began + shift, (told.ended or report.now) + shift)
                for told in report.parts
            ]
        self.taken = time.monotonic()

    def longest_run(self) -> float:
        """How much history holds the parts of running jobs that have ended on some nodes."""
        now = time.time()
        return max((now - each.began + SLACK for each in self.accounts() if each.is_running), default=0.0)

    def measure_rates(self, earlier: Tally) -> None:
        counted = {_identity(part): part.told.traffic for part in earlier.parts}
        for part in self.parts:
            now, before = self._reports[part.node].now, earlier._reports.get(part.node)
            if before and now > before.now and (part.told.began > before.now or _identity(part) in counted):
                news = part.told.traffic.beyond(counted.get(_identity(part), Traffic()))
                part.tx_rate, part.rx_rate = (n / (now - before.now) for n in (news.tx_bytes, news.rx_bytes))

    def accounts(self) -> list[Account]:
        """In the order in which they began. Parts are of one run if they have one name at one time."""
        accounts: list[Account] = []
        recent: defaultdict[tuple[int, str], list[Account]] = defaultdict(list)
        for part in sorted(self.parts, key=lambda part: part.began):
            key = part.told.uid, part.told.name
            recent[key] = [each for each in recent[key] if part.began <= each.ended + SLACK]
            account = next((each for each in reversed(recent[key]) if each.admits(part)), None)
            if account is None:
                account = Account(part.told.name, part.told.uid, part.began)
                recent[key].append(account)
                accounts.append(account)
            account.add(part)
        return accounts


def _identity(part: Part) -> tuple[str, int, str, float]:
    return part.node, part.told.uid, part.told.name, part.told.began


def addresses_of(job: str, socket: str | None, nodes: list[str]) -> set[str]:
    """The open endpoints of the jobs that have this name, or this id from their scheduler."""
    accounts = Tally(socket, nodes, {}, 0.0).accounts()
    return {address for each in accounts if each.is_called(job) for address in each.addresses}
