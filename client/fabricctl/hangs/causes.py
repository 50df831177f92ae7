"""Reduces the findings to root causes. One mistake may show as a mismatch, a cycle and a stuck collective."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from fabricctl.hangs.graph import WaitGraph, behind
from fabricctl.hangs.groups import pid_of
from fabricctl.hangs.phrases import is_programs_own


class Certainty(IntEnum):
    """How direct a finding's evidence is. Of two that would explain each other, the more direct one wins."""

    SEEN = auto()  # a fault in itself, whatever else is wrong
    COUNTED = auto()  # a backlog of unreceived messages
    # A process that is stopped or blocked while others wait.
    STOPPED = auto()
    LIKELY = auto()  # a wrong tag, unless a message with the right one is still to come
    CYCLE = auto()  # a cycle of the program's own sends and receives
    GUESSED = auto()  # a wrong source; weak, since most programs have other ranks' messages queued
    ABSENT = auto()  # a rank that is missing from a collective
    IMPLIED = auto()  # a deadlock through a collective or a wildcard


@dataclass(eq=False)
class Finding:
    kind: str
    problem: bool  # false for what a healthy job may show too
    text: str
    endpoints: list[str]
    culprits: list[str]  # those of the endpoints at which the fault lies
    certainty: Certainty
    alike: Sequence[object] = ()  # findings that share one of these keys are the same mistake
    whole_job: Sequence[str] = ()  # the job's endpoints, if the text describes what all of them do
    held_up: list[str] = field(default_factory=list)  # the other endpoints that wait because of it


def root_causes(graph: WaitGraph, findings: list[Finding]) -> list[Finding]:
    """The findings, with each mistake only once, and without the problems that another explains."""
    findings, repeats = _merged(findings)
    waiters = _waiters(graph)
    problems = sorted((each for each in findings if each.problem), key=lambda each: each.certainty)
    held = {problem: behind(problem.culprits, waiters) for problem in problems}
    accounts = Counter(address for addresses in held.values() for address in addresses)
    consequences = set()
    # Weakest first, drop each problem whose culprits are all held up by some other problem too.
    for problem in reversed(problems):
        if problem.certainty > Certainty.SEEN and all(accounts[culprit] > 1 for culprit in problem.culprits):
            accounts.subtract(held.pop(problem))
            consequences.add(problem)
    deadlocked = {culprit for each in consequences if each.kind == "deadlock" for culprit in each.culprits}
    for finding in findings:
        job = graph.endpoints[finding.culprits[0]].job
        if repeats[finding]:
            finding.text = _added(finding.text, f"Likewise {graph.names.brief(repeats[finding], job)}")
        finding.held_up = sorted((held.get(finding, set()) & graph.endpoints.keys()) - set(finding.endpoints))
        if finding.whole_job:
            finding.held_up = sorted(
                a for a in set(finding.whole_job) - set(finding.culprits) if graph.endpoints[a].stuck
            )
            continue
        if finding in held and finding.kind != "deadlock" and deadlocked.intersection(finding.culprits):
            finding.text = _added(
                finding.text,
                f"This deadlocks {graph.names.brief(held[finding] & graph.endpoints.keys(), job)}",
            )
        elif finding.held_up and finding.kind != "collective":
            finding.text = _added(finding.text, f"It holds up {graph.names.brief(finding.held_up, job)}")
        if (culprit := graph.endpoints[finding.culprits[0]]).mpi:
            finding.text = _added(finding.text, f"Rank {culprit.rank} is {pid_of(culprit)}")
    return [finding for finding in findings if finding not in consequences]


def _added(text: str, sentence: str) -> str:
    return f"{text} {sentence}" if text.endswith("?") else f"{text}. {sentence}"


def _merged(findings: list[Finding]) -> tuple[list[Finding], dict[Finding, set[str]]]:
    """One finding for each mistake, and for each finding the other endpoints that make the same mistake."""
    firsts: dict[object, Finding] = {}
    groups: dict[Finding, list[Finding]] = {}
    for finding in findings:
        keys = [(finding.kind, finding.problem, key) for key in finding.alike]
        first = next((firsts[key] for key in keys if key in firsts), finding)
        firsts |= dict.fromkeys(keys, first)
        groups.setdefault(first, []).append(finding)
    repeats = {}
    for first, group in groups.items():
        culprits = dict.fromkeys(culprit for each in group for culprit in each.culprits)
        repeats[first] = culprits.keys() - first.culprits
        first.culprits = list(culprits)
        first.endpoints = list(dict.fromkeys(address for each in group for address in each.endpoints))
        first.certainty = min(each.certainty for each in group)
    return list(groups), repeats


def _waiters(graph: WaitGraph) -> dict[str, set[str]]:
    """Who waits for each address. A job's name is also a key, and stands for any of the job's ranks."""
    waiters: dict[str, set[str]] = {}
    for endpoint in graph.endpoints.values():
        if endpoint.job:
            waiters.setdefault(endpoint.address, set()).add(endpoint.job)
        if endpoint.ongoing and not endpoint.blocked:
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
