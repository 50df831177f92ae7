"""Looks through a wait graph for each kind of hang."""

from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Final

from fabric_core.reasons import cause_of
from fabric_core.waits import Queued, Wait
from fabricctl.hangs.causes import Certainty, Finding, root_causes
from fabricctl.hangs.graph import LONG, Endpoint, WaitGraph, behind
from fabricctl.hangs.odd_ones import odd_ones
from fabricctl.hangs.phrases import at, collective_of, duration, have, is_programs_own, node_of
from fabricctl.hangs.ranks import is_collective

STEPS_SHOWN: Final = 4


def examine(graph: WaitGraph) -> list[Finding]:
    finders = (_dead_links, odd_ones, _mismatches, _backlogs, _collectives, _cycles, _absences, _stopped)
    findings = [finding for finder in finders for finding in finder(graph)]
    # Where a finding describes a whole job, drop the cycles inside its library's collective algorithms.
    told = {address for each in findings if each.problem for address in each.whole_job}
    return root_causes(
        graph,
        [each for each in findings if each.certainty < Certainty.IMPLIED or each.culprits[0] not in told],
    )


def _blocked(graph: WaitGraph) -> Iterator[tuple[Endpoint, Wait]]:
    return ((endpoint, wait) for endpoint in graph.endpoints.values() for wait in endpoint.blocked)


def _seems_endless(graph: WaitGraph, wait: Wait, peer: Endpoint | None) -> bool:
    """Whether the peer shows no sign that it will ever end the wait."""
    return peer is None or wait.age > LONG or peer.address not in graph.may_progress


def _dead_links(graph: WaitGraph) -> Iterator[Finding]:
    waiting: dict[tuple[str, str], list[str]] = {}
    for endpoint, wait in _blocked(graph):
        others = [node_of(wait.peer)] if wait.peer else graph.nodes[endpoint.node].cut_off
        for other in others if wait.peer or wait.kind == "flush" else []:
            waiting.setdefault((endpoint.node, other), []).append(endpoint.address)
    for (node, other), waiters in waiting.items():
        report = graph.nodes[node]
        links = _reasons(report.dead_links.get(other, []))
        if other in report.cut_off or other in graph.silent:
            cause = links or graph.silent.get(other, "no link is up")
            who = graph.names.full(waiters)
            text = f'node "{node}" cannot reach node "{other}" ({cause}). Waiting on it: {who}'
            alike = [frozenset((node, other))]  # both nodes may report the same failure
            yield Finding("dead link", True, text, waiters, waiters, Certainty.SEEN, alike)
        elif links:
            text = f'a link from "{node}" to "{other}" is down ({links}), and the others carry its traffic'
            yield Finding("dead link", False, text, waiters, waiters, Certainty.SEEN)


def _reasons(dead_links: list[str]) -> str:
    """`r0, r1: connection refused`, from lines of the form `RAIL: REASON`."""
    rails: dict[str, dict[str, None]] = {}
    for rail, _, reason in (link.partition(": ") for link in dead_links):
        rails.setdefault(cause_of(reason), {})[rail] = None
    return "; ".join(f"{', '.join(names)}: {cause}" for cause, names in rails.items())


def _difference(wait: Wait, queued: Queued) -> str:
    """The one field in which a receive and a queued message differ, or "" unless there is exactly one."""
    differing = {
        "tag": wait.tag not in (None, queued.tag),
        "source": wait.peer not in (None, queued.source),
        "communicator": wait.context != queued.context,
    }
    fields = [name for name, differs in differing.items() if differs]
    return fields[0] if len(fields) == 1 else ""


def _mismatches(graph: WaitGraph) -> Iterator[Finding]:
    # A message that a collective has sent early cannot be meant for one of the program's own receives.
    internal = {w.context for each in graph.endpoints.values() for w in each.waits if not is_programs_own(w)}
    offered = {(each.address, w.peer, w.tag, w.context) for each, w in _blocked(graph) if w.kind == "send"}
    for endpoint in (each for each in graph.endpoints.values() if each.stuck):
        candidates = [q for q in endpoint.queued if not q.collective and q.context not in internal]
        # `Waitall` may be blocked on a send, so that the wrong receive is posted but not yet waited for.
        blocking = [q for q in candidates if (q.source, endpoint.address, q.tag, q.context) in offered]
        for wait in filter(_wants_a_message, endpoint.waits):
            near = [
                (field, queued)
                for queued in (candidates if wait.blocked else blocking)
                if (field := _difference(wait, queued)) and (wait.blocked or field != "source")
            ]
            if near:  # prefer a message from the awaited sender to one from another
                yield _mismatch(graph, endpoint, wait, *min(near, key=lambda pair: pair[0] == "source"))


def _wants_a_message(wait: Wait) -> bool:
    return wait.kind in ("receive", "probe") and not wait.matched and is_programs_own(wait)


def _waits_for_one_unseen(endpoint: Endpoint) -> bool:
    """Whether a real MPI's rank is in a point-to-point call for which the fabric shows no operation."""
    return not endpoint.blocked and not all(is_collective(entered.site.call) for entered in endpoint.ongoing)


def _mismatch(graph: WaitGraph, endpoint: Endpoint, wait: Wait, field: str, queued: Queued) -> Finding:
    names, job = graph.names, endpoint.job
    awaited = graph.endpoints.get(wait.peer or queued.source)
    within = f" on {queued.communicator}" if queued.communicator else " outside any communicator"
    frame = wait.frame if wait.blocked else next((its.frame for its in endpoint.blocked), endpoint.frame)
    call = f" in {endpoint.ongoing[0].site.call}" if endpoint.ongoing else ""
    text = (
        f"{endpoint.name} has waited {duration(wait.age)}{at(frame)}{call} to "
        f"{names.operation([wait], job)}, "
        f"beside a message from {names.brief([queued.source], job)} with tag {queued.tag}"
        f"{within * (field == 'communicator')}: only the {field} differs"
    )
    if awaited is not None and awaited is not endpoint:
        text += f". Meanwhile {names.brief([awaited.address], job)} {awaited.doing}"
    # A queued message is often just early, while the sender of the wanted one is held up by a third party.
    if field == "source":
        certainty = Certainty.GUESSED
    elif awaited is None or awaited.report.answer is None or _waits_for_one_unseen(awaited):
        certainty = Certainty.LIKELY
    elif all(collective_of(its) or its.peer == endpoint.address for its in awaited.blocked):
        certainty = Certainty.SEEN
    else:
        certainty = Certainty.LIKELY
    alike: list[object] = [(job, field, wait.tag, queued.tag, wait.context, queued.context)]
    alike += [(job, field, frame)] * bool(frame)
    involved = [endpoint.address, queued.source]
    return Finding(
        "mismatch", _seems_endless(graph, wait, awaited), text, involved, involved[:1], certainty, alike
    )


def _backlogs(graph: WaitGraph) -> Iterator[Finding]:
    for endpoint, wait in _blocked(graph):
        if not wait.held_back:
            continue
        # The budget is shared by all of the sender's receivers, so another receiver may have used it up.
        held = {other: other.report.unreceived.get(endpoint.address, 0) for other in graph.endpoints.values()}
        receiver = max(held, key=held.__getitem__)
        if held[receiver] > 1:
            text = (
                f"{endpoint.name} has waited {duration(wait.age)}{at(wait.frame)} to "
                f"{graph.names.operation([wait], endpoint.job)}, because "
                f"{graph.names.brief([receiver.address], endpoint.job)} has a backlog of {held[receiver]} "
                f"unreceived messages from it, and {receiver.doing}"
            )
            involved = [endpoint.address, receiver.address]
            yield Finding(
                "backlog",
                not receiver.progressing,
                text,
                involved,
                involved[1:],
                Certainty.COUNTED,
                [receiver],
            )


def _collectives(graph: WaitGraph) -> Iterator[Finding]:
    inside: dict[tuple[str, int, str], set[str]] = {}
    missing: dict[tuple[str, int, str], dict[Endpoint, Wait]] = {}
    for endpoint, wait in _blocked(graph):
        # A real MPI's peer may be in the same call, but waiting in shared memory.
        if not collective_of(wait) or endpoint.mpi:
            continue
        key = endpoint.job, wait.context, collective_of(wait)
        inside.setdefault(key, set()).add(endpoint.address)
        peer = graph.peer_of(wait)
        if peer is not None and not any((its.context, collective_of(its)) == key[1:] for its in peer.waits):
            missing.setdefault(key, {})[peer] = wait
    # An absent rank that itself waits may only be held up, so such findings come last. Among those, the
    # collective with the most ranks is taken to be the intended one.
    for key in sorted(missing, key=lambda key: (any(each.stuck for each in missing[key]), -len(inside[key]))):
        absentees = missing[key]
        first, wait = next(iter(absentees.items()))
        names = [endpoint.address for endpoint in absentees]
        text = (
            f"{graph.names.full(names)} {have(names)} not entered {wait.label}, where "
            f"{graph.names.brief(inside[key], key[0])} {have(inside[key])} waited "
            f"{duration(wait.age)}{at(wait.frame)}. "
            f"Meanwhile {graph.names.brief([first.address], key[0])} {first.doing}"
        )
        if any(its.label and (its.context, its.tag) == (wait.context, wait.tag) for its in first.blocked):
            text += ". All ranks must call the same collectives in the same order"
        problem = any(_seems_endless(graph, its_wait, absentee) for absentee, its_wait in absentees.items())
        yield Finding("collective", problem, text, names, names, Certainty.ABSENT)


def _deadlocked(graph: WaitGraph) -> dict[Endpoint, list[Wait]]:
    """The largest set of stuck endpoints that wait only for each other."""
    trapped = {
        endpoint: endpoint.blocked
        for endpoint in graph.endpoints.values()
        if endpoint.stuck
        and endpoint.blocked
        and not any(wait.matched or wait.absent for wait in endpoint.blocked)
    }
    while True:
        places = {(each.job, each.rank) for each in trapped if each.said.job_size}
        ranks = Counter(job for job, _ in places)
        freed = [
            each.address
            for each, waits in trapped.items()
            if not all(
                _held_by(graph, trapped, wait, 0 < each.said.job_size == ranks[each.job]) for wait in waits
            )
        ]
        if not freed:
            return trapped
        for address in behind(freed, graph.waiters):
            trapped.pop(graph.endpoints[address], None)


def _held_by(graph: WaitGraph, trapped: dict[Endpoint, list[Wait]], wait: Wait, whole_job: bool) -> bool:
    """Whether only endpoints in `trapped` could end the wait. `whole_job`: all ranks of its job are."""
    if wait.peer is not None:
        return graph.peer_of(wait) in trapped
    # Anyone can end a wildcard receive of the SDK. In any other context, only a rank of the job can.
    return wait.kind == "flush" or (wait.context != 0 and whole_job)


def _cycles(graph: WaitGraph) -> Iterator[Finding]:
    trapped = _deadlocked(graph)
    visited: set[Endpoint] = set()
    for start in trapped:
        path: dict[Endpoint, Wait] = {}
        endpoint: Endpoint | None = start
        while endpoint in trapped and endpoint not in visited:
            visited.add(endpoint)
            waits = trapped[endpoint]
            if waits[0].kind == "flush":  # a flush waits for the sends before it
                waits = [wait for wait in endpoint.waits if wait.kind == "send"] or waits
            path[endpoint] = next((wait for wait in waits if wait.peer), waits[0])
            endpoint = graph.peer_of(path[endpoint])
        if endpoint in path:
            members = list(path)[list(path).index(endpoint) :]
            found = _cycle(graph, {member: path[member] for member in members})
            if found.problem or found.certainty is Certainty.CYCLE:
                yield found
    wildcards = {
        each.job: each for each, waits in trapped.items() for w in waits if w.peer is None and w.context
    }
    for job, one in wildcards.items():
        if one.mpi:  # `odd_ones` judges such a job as a whole
            continue
        names = [endpoint.address for endpoint in trapped if endpoint.job == job]
        text = (
            f"every rank waits, so none will send: {graph.names.full(names)}. "
            f"For one, {graph.names.brief([one.address], job)} {one.doing}"
        )
        yield Finding("deadlock", True, text, names, names, Certainty.IMPLIED)


def _cycle(graph: WaitGraph, cycle: dict[Endpoint, Wait]) -> Finding:
    first, *others = cycle
    names = [member.address for member in cycle]
    steps = [f"{first.name} {first.waiting(cycle[first])}"] + [
        f"{graph.names.brief([member.address], first.job)} {member.waiting(cycle[member])}"
        for member in others[: STEPS_SHOWN - 1]
    ]
    rest = f"; and so on through {graph.names.brief(names, first.job)}" if names[STEPS_SHOWN:] else ""
    text = f"a cycle of {len(cycle)}: {'; '.join(steps)}{rest}"
    collectives = {(wait.context, collective_of(wait)) for wait in cycle.values()}
    in_collective = any(name for _, name in collectives)
    if in_collective and len(collectives) == 1:
        text += ". Do all ranks give it the same root and sizes?"
    elif all(wait.kind == "send" for wait in cycle.values()) and not in_collective:
        text += ". A send may wait for its receive, so post the receives first"
    shape = frozenset((wait.kind, wait.context, wait.frame or wait.tag) for wait in cycle.values())
    certainty = Certainty.IMPLIED if in_collective else Certainty.CYCLE
    if any(member.mpi and member.address in graph.may_progress for member in cycle):
        text = f"{text}. But one of these calls may be waiting for a rank or thread that is at work instead"
        return Finding("cycle", False, text, names, names, certainty, [(first.job, shape)])
    return Finding("deadlock", True, text, names, names, certainty, [(first.job, shape)])


def _absences(graph: WaitGraph) -> Iterator[Finding]:
    waiting: dict[str, list[str]] = {}
    for endpoint, wait in _blocked(graph):
        if wait.absent and wait.peer and node_of(wait.peer) not in graph.silent:
            waiting.setdefault(wait.peer, []).append(endpoint.address)
    for peer, waiters in waiting.items():
        name = peer.partition("/")[2]
        # The names of ranks differ only in their number, which is not a misspelling.
        unlike = [a for a in graph.endpoints if a.rstrip("0123456789") != peer.rstrip("0123456789")]
        namesakes = [a for a in graph.endpoints if a.endswith(f"/{name}")]
        meant = namesakes or get_close_matches(peer, unlike, 1, 0.85)
        hint = f". Is {meant[0]} meant?" if meant else ""
        text = f"{graph.names.full([peer])} is not open. Waiting: {graph.names.full(waiters)}{hint}"
        yield Finding("not open", bool(meant), text, waiters, waiters, Certainty.SEEN)


def _stopped(graph: WaitGraph) -> Iterator[Finding]:
    awaited = {graph.peer_of(wait) for _, wait in _blocked(graph)}
    for endpoint in graph.endpoints.values():
        if endpoint.report.answer is None:
            text = f"{endpoint.name} {endpoint.state}, with {endpoint.report.posted} receives posted"
            problem = endpoint.report.stopped and endpoint in awaited
            yield Finding(
                "no answer", problem, text, [endpoint.address], [endpoint.address], Certainty.STOPPED
            )
