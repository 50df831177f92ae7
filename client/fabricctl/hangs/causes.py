"""One mistake may show as a mismatch, a cycle and a collective that waits. This keeps only the mistake."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from fabricctl.hangs.graph import WaitGraph, behind
from fabricctl.hangs.groups import pid_of
from fabricctl.hangs.phrases import is_programs_own


class Certainty(IntEnum):
    """Of two findings that would each explain the other, the one that comes first here is the cause."""

    SEEN = auto()  # a fault in itself, whatever else is wrong
    COUNTED = auto()  # a backlog
    STOPPED = auto()
    LIKELY = auto()  # a wrong tag, unless the right one is yet to be sent
    CYCLE = auto()  # of the program's own sends and receives
    GUESSED = auto()  # a wrong source, though messages of other ranks lie queued in most programs
    ABSENT = auto()  # from a collective
    IMPLIED = auto()  # a deadlock through a collective or a wildcard


@dataclass(eq=False)
class Finding:
    kind: str
    problem: bool  # false for what a healthy job may show too
    text: str
    endpoints: list[str]
    seats: list[str]  # those of them at which the trouble lies
    certainty: Certainty
    alike: Sequence[object] = ()  # findings that share one of these are one mistake
    whole_job: Sequence[str] = ()  # if the text tells what all of these endpoints do
    held_up: list[str] = field(default_factory=list)  # the other endpoints that wait because of it


def root_causes(graph: WaitGraph, findings: list[Finding]) -> list[Finding]:
    """Without the problems that another accounts for, and with each mistake only once."""
    findings, repeats = _merged(findings)
    waiters = _waiters(graph)
    problems = sorted((each for each in findings if each.problem), key=lambda each: each.certainty)
    held = {problem: behind(problem.seats, waiters) for problem in problems}
    accounts = Counter(address for addresses in held.values() for address in addresses)
    consequences = set()
    for problem in reversed(problems):
        if problem.certainty > Certainty.SEEN and all(accounts[seat] > 1 for seat in problem.seats):
            accounts.subtract(held.pop(problem))
            consequences.add(problem)
    deadlocked = {seat for each in consequences if each.kind == "deadlock" for seat in each.seats}
    for finding in findings:
        job = graph.endpoints[finding.seats[0]].job
        if repeats[finding]:
            finding.text = _added(finding.text, f"Likewise {graph.names.brief(repeats[finding], job)}")
        finding.held_up = sorted((held.get(finding, set()) & graph.endpoints.keys()) - set(finding.endpoints))
        if finding.whole_job:
            finding.held_up = sorted(
                a for a in set(finding.whole_job) - set(finding.seats) if graph.endpoints[a].stuck
            )
            continue
        if finding in held and finding.kind != "deadlock" and deadlocked.intersection(finding.seats):
            finding.text = _added(
                finding.text,
                f"This deadlocks {graph.names.brief(held[finding] & graph.endpoints.keys(), job)}",
            )
        elif finding.held_up and finding.kind != "collective":
            finding.text = _added(finding.text, f"It holds up {graph.names.brief(finding.held_up, job)}")
        if (seat := graph.endpoints[finding.seats[0]]).mpi:
            finding.text = _added(finding.text, f"Rank {seat.rank} is {pid_of(seat)}")
    return [finding for finding in findings if finding not in consequences]


def _added(text: str, sentence: str) -> str:
    return f"{text} {sentence}" if text.endswith("?") else f"{text}. {sentence}"


def _merged(findings: list[Finding]) -> tuple[list[Finding], dict[Finding, set[str]]]:
    """The first of each mistake, and the other endpoints that make it."""
    firsts: dict[object, Finding] = {}
    groups: dict[Finding, list[Finding]] = {}
    for finding in findings:
        keys = [(finding.kind, finding.problem, key) for key in finding.alike]
        first = next((firsts[key] for key in keys if key in firsts), finding)
        firsts |= dict.fromkeys(keys, first)
        groups.setdefault(first, []).append(finding)
    repeats = {}
    for first, group in groups.items():
        seats = dict.fromkeys(seat for each in group for seat in each.seats)
        repeats[first] = seats.keys() - first.seats
        first.seats = list(seats)
        first.endpoints = list(dict.fromkeys(address for each in group for address in each.endpoints))
        first.certainty = min(each.certainty for each in group)
    return list(groups), repeats


def _waiters(graph: WaitGraph) -> dict[str, set[str]]:
    """Who waits for each address. A job's name, which has no slash, stands for any of its ranks."""
    waiters: dict[str, set[str]] = {}
    for endpoint in graph.endpoints.values():
        if endpoint.job:
            waiters.setdefault(endpoint.address, set()).add(endpoint.job)
        if endpoint.stays and not endpoint.blocked:
            waiters.setdefault(endpoint.job, set()).add(endpoint.address)
        for wait in endpoint.blocked:
            if wait.kind == "flush":
                awaited = [send.peer for send in endpoint.waits if send.kind == "send" and send.peer]
            else:
                awaited = (
                    [wait.peer]
                    if wait.peer
                    else [endpoint.job] * bool(wait.context and is_programs_own(wait))
                )
            for other in awaited:
                waiters.setdefault(other, set()).add(endpoint.address)
    return waiters
