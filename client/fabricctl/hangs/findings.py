"""The kinds of hang that can be told from a scene."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Final

from fabric_core.testimony import Queued, Wait
from fabricctl.hangs.phrases import addresses, duration, operation
from fabricctl.hangs.scene import Actor, Scene, node_of

LONG: Final = 300.0  # seconds after which a wait for a busy peer is no longer taken for load imbalance
STEPS_SHOWN: Final = 4


@dataclass
class Finding:
    kind: str
    problem: bool  # false for what a healthy job may show too
    text: str
    endpoints: list[str]


def examine(scene: Scene) -> list[Finding]:
    finders = (_dead_links, _mismatches, _backlogs, _collectives, _cycles, _absences, _stopped)
    return [finding for finder in finders for finding in finder(scene)]


def _blocked(scene: Scene) -> Iterator[tuple[Actor, Wait]]:
    return ((actor, wait) for actor in scene.actors.values() for wait in actor.blocked)


def _hopeless(scene: Scene, wait: Wait, peer: Actor | None) -> bool:
    """Whether the peer shows no sign of ever ending the wait."""
    return peer is None or wait.age > LONG or not _waits_for_activity(scene, peer)


def _dead_links(scene: Scene) -> Iterator[Finding]:
    waiting: dict[tuple[str, str], list[str]] = {}
    for actor, wait in _blocked(scene):
        others = [node_of(wait.peer)] if wait.peer else scene.nodes[actor.node].cut_off
        for other in others if wait.peer or wait.kind == "flush" else []:
            waiting.setdefault((actor.node, other), []).append(actor.address)
    for (node, other), waiters in waiting.items():
        report = scene.nodes[node]
        links = "; ".join(report.dead_links.get(other, []))
        who = f"Waiting on it: {addresses(waiters)}"
        if other in report.cut_off or other in scene.silent:
            cause = links or scene.silent.get(other, "no link is up")
            yield Finding(
                "dead link", True, f'node "{node}" cannot reach node "{other}" ({cause}). {who}', waiters
            )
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


def _mismatches(scene: Scene) -> Iterator[Finding]:
    # What a collective has sent ahead is no candidate for a program's own receive.
    collective = {wait.context for actor in scene.actors.values() for wait in actor.waits if wait.label}
    for actor, wait in _blocked(scene):
        if not actor.stuck or wait.kind not in ("receive", "probe") or wait.matched or wait.label:
            continue
        for queued in actor.queued:
            if queued.context not in collective and (field := _difference(wait, queued)):
                context = f", context {queued.context}" if field == "context" else ""
                text = (
                    f"{actor.address} has waited {duration(wait.age)} to {operation([wait])}, beside a "
                    f"message from {queued.source} with tag {queued.tag}{context}: only the {field} differs"
                )
                awaited = scene.actors.get(wait.peer or queued.source)
                # Messages often overtake the one that is wanted first, while its own sender is held up.
                problem = _hopeless(scene, wait, awaited)
                yield Finding("mismatch", problem, text, [actor.address, queued.source])
                break


def _waits_for_activity(scene: Scene, actor: Actor) -> bool:
    """Whether a chain of waits leads from `actor` to an endpoint that is at work."""
    seen, edge = {actor}, [actor]
    while edge:
        current = edge.pop()
        if current.active:
            return True
        peers = {peer for wait in current.blocked if (peer := scene.peer_of(wait))} - seen
        seen |= peers
        edge += peers
    return False


def _backlogs(scene: Scene) -> Iterator[Finding]:
    for actor, wait in _blocked(scene):
        if not wait.held_back:
            continue
        # The budget is the sender's, so the receiver that has used it up may not be this send's.
        held = {other: other.witness.unreceived.get(actor.address, 0) for other in scene.actors.values()}
        receiver = max(held, key=held.__getitem__)
        if held[receiver] > 1:
            text = (
                f"{actor.address} has waited {duration(wait.age)} to {operation([wait])}, because "
                f"{receiver.address} has a backlog of {held[receiver]} unreceived messages from it, "
                f"and {receiver.state}"
            )
            yield Finding("backlog", not receiver.progressing, text, [actor.address, receiver.address])


def _collectives(scene: Scene) -> Iterator[Finding]:
    inside: dict[tuple[str, str], set[str]] = {}
    missing: dict[tuple[str, str], dict[Actor, Wait]] = {}
    for actor, wait in _blocked(scene):
        if not wait.label:
            continue
        inside.setdefault((actor.job, wait.label), set()).add(actor.address)
        peer = scene.peer_of(wait)
        if peer is not None and not any(_same_collective(wait, other) for other in peer.waits):
            missing.setdefault((actor.job, wait.label), {})[peer] = wait
    for key, absentees in missing.items():
        first, wait = next(iter(absentees.items()))
        doing = f"waits in {operation(first.blocked[:1])}" if first.stuck else first.state
        names = [actor.address for actor in absentees]
        text = (
            f"{addresses(names)} {'has' if len(names) == 1 else 'have'} not entered {key[1]}, where "
            f"{addresses(inside[key])} waited for {duration(wait.age)} so far. {first.address} {doing}"
        )
        problem = any(_hopeless(scene, its_wait, absentee) for absentee, its_wait in absentees.items())
        yield Finding("collective", problem, text, names)


def _same_collective(one: Wait, other: Wait) -> bool:
    """By its operation and number: each rank may have its own name for the communicator."""
    return one.context == other.context and one.label.partition(" on ")[0] == other.label.partition(" on ")[0]


def _deadlocked(scene: Scene) -> dict[Actor, list[Wait]]:
    """The largest set of stuck endpoints that wait only for each other."""
    doomed = {
        actor: actor.blocked
        for actor in scene.actors.values()
        if actor.stuck and not any(wait.matched or wait.absent for wait in actor.blocked)
    }
    while True:
        ranks: dict[str, int] = {}
        for actor in doomed:
            ranks[actor.job] = ranks.get(actor.job, 0) + 1
        freed = [
            actor
            for actor, waits in doomed.items()
            if not all(_held_by(scene, doomed, wait, actor.job_size == ranks[actor.job]) for wait in waits)
        ]
        if not freed:
            return doomed
        for actor in freed:
            del doomed[actor]


def _held_by(scene: Scene, doomed: dict[Actor, list[Wait]], wait: Wait, whole_job: bool) -> bool:
    if wait.peer is not None:
        return scene.peer_of(wait) in doomed
    # Anyone can end a wildcard receive of the SDK. In any other context, only a rank of the job can.
    return wait.kind == "flush" or (wait.context != 0 and whole_job)


def _cycles(scene: Scene) -> Iterator[Finding]:
    doomed = _deadlocked(scene)
    visited: set[Actor] = set()
    for start in doomed:
        path: dict[Actor, Wait] = {}
        actor: Actor | None = start
        while actor in doomed and actor not in visited:
            visited.add(actor)
            waits = doomed[actor]
            if waits[0].kind == "flush":  # it waits for the sends before it
                waits = [wait for wait in actor.waits if wait.kind == "send"] or waits
            path[actor] = next((wait for wait in waits if wait.peer), waits[0])
            actor = scene.peer_of(path[actor])
        if actor in path:
            cycle = list(path)[list(path).index(actor) :]
            steps = [
                f"{member.address} waits in {operation([path[member]])}" for member in cycle[:STEPS_SHOWN]
            ]
            rest = f"; and so on through {addresses(m.address for m in cycle)}" if cycle[STEPS_SHOWN:] else ""
            text = f"a cycle of {len(cycle)}: {'; '.join(steps)}{rest}"
            yield Finding("deadlock", True, text, [member.address for member in cycle])
    for job in {
        actor.job for actor, waits in doomed.items() if any(w.peer is None and w.context for w in waits)
    }:
        names = [actor.address for actor in doomed if actor.job == job]
        yield Finding("deadlock", True, f"every rank waits, so none will send: {addresses(names)}", names)


def _absences(scene: Scene) -> Iterator[Finding]:
    waiting: dict[str, list[str]] = {}
    for actor, wait in _blocked(scene):
        if wait.absent and wait.peer and node_of(wait.peer) not in scene.silent:
            waiting.setdefault(wait.peer, []).append(actor.address)
    for peer, waiters in waiting.items():
        name = peer.partition("/")[2]
        # Ranks differ by a digit, which is no misspelling.
        unlike = [a for a in scene.actors if a.rstrip("0123456789") != peer.rstrip("0123456789")]
        meant = [a for a in scene.actors if a.endswith(f"/{name}")] or get_close_matches(
            peer, unlike, 1, 0.85
        )
        hint = f". Is {meant[0]} meant?" if meant else ""
        yield Finding(
            "not open", bool(meant), f"{peer} is not open. Waiting: {addresses(waiters)}{hint}", waiters
        )


def _stopped(scene: Scene) -> Iterator[Finding]:
    awaited = {scene.peer_of(wait) for _, wait in _blocked(scene)}
    for actor in scene.actors.values():
        if actor.witness.testimony is None:
            text = f"{actor.address} {actor.state}, with {actor.witness.posted} receives posted"
            yield Finding("no answer", actor.witness.stopped and actor in awaited, text, [actor.address])
