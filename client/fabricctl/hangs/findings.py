"""The kinds of hang that can be told from a graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Final

from fabric_core.waits import Queued, Wait
from fabricctl.hangs.graph import Endpoint, WaitGraph, node_of
from fabricctl.hangs.phrases import addresses, context_of, duration, operation

LONG: Final = 300.0  # seconds after which a wait for a busy peer is no longer taken for load imbalance
STEPS_SHOWN: Final = 4


@dataclass
class Finding:
    kind: str
    problem: bool  # false for what a healthy job may show too
    text: str
    endpoints: list[str]


def examine(graph: WaitGraph) -> list[Finding]:
    finders = (_dead_links, _mismatches, _backlogs, _collectives, _cycles, _absences, _stopped)
    return [finding for finder in finders for finding in finder(graph)]


def _blocked(graph: WaitGraph) -> Iterator[tuple[Endpoint, Wait]]:
    return ((endpoint, wait) for endpoint in graph.endpoints.values() for wait in endpoint.blocked)


def _hopeless(graph: WaitGraph, wait: Wait, peer: Endpoint | None) -> bool:
    """Whether the peer shows no sign of ever ending the wait."""
    return peer is None or wait.age > LONG or not _waits_for_activity(graph, peer)


def _dead_links(graph: WaitGraph) -> Iterator[Finding]:
    waiting: dict[tuple[str, str], list[str]] = {}
    for endpoint, wait in _blocked(graph):
        others = [node_of(wait.peer)] if wait.peer else graph.nodes[endpoint.node].cut_off
        for other in others if wait.peer or wait.kind == "flush" else []:
            waiting.setdefault((endpoint.node, other), []).append(endpoint.address)
    for (node, other), waiters in waiting.items():
        report = graph.nodes[node]
        links = "; ".join(report.dead_links.get(other, []))
        if other in report.cut_off or other in graph.silent:
            cause = links or graph.silent.get(other, "no link is up")
            text = f'node "{node}" cannot reach node "{other}" ({cause}). Waiting on it: {addresses(waiters)}'
            yield Finding("dead link", True, text, waiters)
        elif links:
            text = f'a link from "{node}" to "{other}" is down ({links}), and the others carry its traffic'
            yield Finding("dead link", False, text, waiters)


def _difference(wait: Wait, queued: Queued) -> str:
    """The one field in which they differ, or "" if there are more."""
    differing = {
        "tag": wait.tag not in (None, queued.tag),
        "source": wait.peer not in (None, queued.source),
        "context": wait.context != queued.context,
    }
    fields = [name for name, differs in differing.items() if differs]
    return fields[0] if len(fields) == 1 else ""


def _mismatches(graph: WaitGraph) -> Iterator[Finding]:
    # What a collective has sent ahead is no candidate for a program's own receive.
    collective = {wait.context for each in graph.endpoints.values() for wait in each.waits if wait.label}
    for endpoint, wait in _blocked(graph):
        if not endpoint.stuck or wait.kind not in ("receive", "probe") or wait.matched or wait.label:
            continue
        for queued in endpoint.queued:
            if queued.context not in collective and (field := _difference(wait, queued)):
                context = f", {context_of(queued)}" if field == "context" else ""
                field = "communicator" if context and queued.communicator else field
                text = (
                    f"{endpoint.address} has waited {duration(wait.age)} to {operation([wait])}, beside a "
                    f"message from {queued.source} with tag {queued.tag}{context}: only the {field} differs"
                )
                awaited = graph.endpoints.get(wait.peer or queued.source)
                # Messages often overtake the one that is wanted first, while its own sender is held up.
                problem = _hopeless(graph, wait, awaited)
                yield Finding("mismatch", problem, text, [endpoint.address, queued.source])
                break


def _waits_for_activity(graph: WaitGraph, endpoint: Endpoint) -> bool:
    """Whether a chain of waits leads from `endpoint` to an endpoint that is at work."""
    seen, edge = {endpoint}, [endpoint]
    while edge:
        current = edge.pop()
        if current.active:
            return True
        peers = {peer for wait in current.blocked if (peer := graph.peer_of(wait))} - seen
        seen |= peers
        edge += peers
    return False


def _backlogs(graph: WaitGraph) -> Iterator[Finding]:
    for endpoint, wait in _blocked(graph):
        if not wait.held_back:
            continue
        # The budget is the sender's, so the receiver that has used it up may not be this send's.
        held = {other: other.report.unreceived.get(endpoint.address, 0) for other in graph.endpoints.values()}
        receiver = max(held, key=held.__getitem__)
        if held[receiver] > 1:
            text = (
                f"{endpoint.address} has waited {duration(wait.age)} to {operation([wait])}, because "
                f"{receiver.address} has a backlog of {held[receiver]} unreceived messages from it, "
                f"and {receiver.state}"
            )
            yield Finding("backlog", not receiver.progressing, text, [endpoint.address, receiver.address])


def _collectives(graph: WaitGraph) -> Iterator[Finding]:
    inside: dict[tuple[str, str], set[str]] = {}
    missing: dict[tuple[str, str], dict[Endpoint, Wait]] = {}
    for endpoint, wait in _blocked(graph):
        if not wait.label:
            continue
        inside.setdefault((endpoint.job, wait.label), set()).add(endpoint.address)
        peer = graph.peer_of(wait)
        if peer is not None and not any(_same_collective(wait, other) for other in peer.waits):
            missing.setdefault((endpoint.job, wait.label), {})[peer] = wait
    for key, absentees in missing.items():
        first, wait = next(iter(absentees.items()))
        doing = f"waits in {operation(first.blocked[:1])}" if first.stuck else first.state
        names = [endpoint.address for endpoint in absentees]
        text = (
            f"{addresses(names)} {'has' if len(names) == 1 else 'have'} not entered {key[1]}, where "
            f"{addresses(inside[key])} waited for {duration(wait.age)} so far. {first.address} {doing}"
        )
        problem = any(_hopeless(graph, its_wait, absentee) for absentee, its_wait in absentees.items())
        yield Finding("collective", problem, text, names)


def _same_collective(one: Wait, other: Wait) -> bool:
    """By its operation and number: each rank may have its own name for the communicator."""
    return one.context == other.context and one.label.partition(" on ")[0] == other.label.partition(" on ")[0]


def _deadlocked(graph: WaitGraph) -> dict[Endpoint, list[Wait]]:
    """The largest set of stuck endpoints that wait only for each other."""
    doomed = {
        endpoint: endpoint.blocked
        for endpoint in graph.endpoints.values()
        if endpoint.stuck and not any(wait.matched or wait.absent for wait in endpoint.blocked)
    }
    while True:
        ranks = Counter(endpoint.job for endpoint in doomed)
        freed = [
            each
            for each, waits in doomed.items()
            if not all(_held_by(graph, doomed, wait, each.job_size == ranks[each.job]) for wait in waits)
        ]
        if not freed:
            return doomed
        for endpoint in freed:
            del doomed[endpoint]


def _held_by(graph: WaitGraph, doomed: dict[Endpoint, list[Wait]], wait: Wait, whole_job: bool) -> bool:
    if wait.peer is not None:
        return graph.peer_of(wait) in doomed
    # Anyone can end a wildcard receive of the SDK. In any other context, only a rank of the job can.
    return wait.kind == "flush" or (wait.context != 0 and whole_job)


def _cycles(graph: WaitGraph) -> Iterator[Finding]:
    doomed = _deadlocked(graph)
    visited: set[Endpoint] = set()
    for start in doomed:
        path: dict[Endpoint, Wait] = {}
        endpoint: Endpoint | None = start
        while endpoint in doomed and endpoint not in visited:
            visited.add(endpoint)
            waits = doomed[endpoint]
            if waits[0].kind == "flush":  # it waits for the sends before it
                waits = [wait for wait in endpoint.waits if wait.kind == "send"] or waits
            path[endpoint] = next((wait for wait in waits if wait.peer), waits[0])
            endpoint = graph.peer_of(path[endpoint])
        if endpoint in path:
            cycle = list(path)[list(path).index(endpoint) :]
            steps = [
                f"{member.address} waits in {operation([path[member]])}" for member in cycle[:STEPS_SHOWN]
            ]
            rest = f"; and so on through {addresses(m.address for m in cycle)}" if cycle[STEPS_SHOWN:] else ""
            text = f"a cycle of {len(cycle)}: {'; '.join(steps)}{rest}"
            yield Finding("deadlock", True, text, [member.address for member in cycle])
    wildcards = {each.job for each, waits in doomed.items() for w in waits if w.peer is None and w.context}
    for job in wildcards:
        names = [endpoint.address for endpoint in doomed if endpoint.job == job]
        yield Finding("deadlock", True, f"every rank waits, so none will send: {addresses(names)}", names)


def _absences(graph: WaitGraph) -> Iterator[Finding]:
    waiting: dict[str, list[str]] = {}
    for endpoint, wait in _blocked(graph):
        if wait.absent and wait.peer and node_of(wait.peer) not in graph.silent:
            waiting.setdefault(wait.peer, []).append(endpoint.address)
    for peer, waiters in waiting.items():
        name = peer.partition("/")[2]
        # Ranks differ by a digit, which is no misspelling.
        unlike = [a for a in graph.endpoints if a.rstrip("0123456789") != peer.rstrip("0123456789")]
        namesakes = [a for a in graph.endpoints if a.endswith(f"/{name}")]
        meant = namesakes or get_close_matches(peer, unlike, 1, 0.85)
        hint = f". Is {meant[0]} meant?" if meant else ""
        text = f"{peer} is not open. Waiting: {addresses(waiters)}{hint}"
        yield Finding("not open", bool(meant), text, waiters)


def _stopped(graph: WaitGraph) -> Iterator[Finding]:
    awaited = {graph.peer_of(wait) for _, wait in _blocked(graph)}
    for endpoint in graph.endpoints.values():
        if endpoint.report.answer is None:
            text = f"{endpoint.address} {endpoint.state}, with {endpoint.report.posted} receives posted"
            problem = endpoint.report.stopped and endpoint in awaited
            yield Finding("no answer", problem, text, [endpoint.address])
