"""Answers `fabricctl why` for one endpoint, on its background thread."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter, defaultdict
from itertools import islice
from typing import TYPE_CHECKING, Final

import msgspec

from fabric_core.control import Body
from fabric_core.waits import MAX_GROUPS, Frame, Kind, Queued, Wait, WaitReport
from nodefabric._core import ANY, CLAIM, FLUSH, PROBE, RECEIVE, SEND, WATCH, Core, Request
from nodefabric._stacks import Snapshot, clipped
from nodefabric._teams import Entry, teams_of

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

KINDS: Final[dict[int, Kind]] = {
    SEND: "send",
    RECEIVE: "receive",
    PROBE: "probe",
    CLAIM: "probe",
    WATCH: "lost",
    FLUSH: "flush",
}
STANDING: Final = "watch"  # starts the label of a receive that a library keeps posted for bad news
MAX_ORIGINS: Final = 16

# Each endpoint's thread answers at the same moment. What that costs must not pass for the program's work.
_answering = threading.Lock()
_spent: defaultdict[int, float] = defaultdict(float)  # processor time, by thread


def _after_fork() -> None:
    if _answering.locked():
        _answering.release()


os.register_at_fork(after_in_child=_after_fork)


def describe(core: Core, loop: AbstractEventLoop | None) -> Body:
    core.poll()
    with _answering:
        began, thread = time.thread_time(), threading.get_ident()
        others = sum(_spent.values()) - _spent[thread]
        report = WaitReport(finished=core.finishes, cpu=time.process_time() - began - others)
        _fill(report, core, loop)
        body: Body = msgspec.to_builtins(report)
        _spent[thread] += time.thread_time() - began
    return body


def _fill(report: WaitReport, core: Core, loop: AbstractEventLoop | None) -> None:
    blocked, teams = _add_waits(report, core), teams_of(core)
    groups = islice(Counter(core.unexpected()).items(), MAX_GROUPS)
    report.queued = [Queued(*envelope, count) for envelope, count in groups]
    _name_communicators(report, core, teams)
    _add_place(report, core, teams)
    # This reads the program's objects as they change. Better no lines than an endpoint without its thread.
    with contextlib.suppress(Exception):
        snapshot = Snapshot(loop)
        for wait, request in blocked:
            wait.frame = _waiter(request, snapshot)
        report.frame, report.stacks = snapshot.program(), snapshot.stacks()


def _add_waits(report: WaitReport, core: Core) -> list[tuple[Wait, Request]]:
    """Returns those that block the program, each with the request on which it blocks."""
    pending = core.pending()
    # Whoever waits for one part of a collective, or for the whole, waits for all its parts.
    awaited = {request.label: request for request in pending if request.waiters and request.label}
    waits: dict[object, Wait] = {}
    blocked = []
    for request in sorted(pending, key=lambda request: not request.waiters):
        if request.kind not in KINDS or request.label.startswith(STANDING):
            continue
        key = request.kind, request.contact, request.tag, request.context
        if key in waits:
            waits[key].count += 1
        elif len(waits) < MAX_GROUPS:
            held = request if request.waiters else awaited.get(request.label)
            waits[key] = Wait(
                KINDS[request.kind],
                tag=None if request.tag == ANY or request.kind > CLAIM else request.tag,
                context=request.context,
                size=request.size,
                label=clipped(request.label),
                blocked=held is not None,
                **request.inspect(),
            )
            if held is not None:
                blocked.append((waits[key], held))
        else:
            report.omitted += 1
    report.waits = list(waits.values())
    return blocked


def _waiter(request: Request, snapshot: Snapshot) -> Frame | None:
    """A task waits through a callback that has a future, and a thread leaves its number."""
    for callback in request._callbacks or ():
        if (future := getattr(callback, "future", None)) is not None:
            return snapshot.awaiting(future)
    return snapshot.thread(request.thread)


def _name_communicators(report: WaitReport, core: Core, teams: dict[int, Entry]) -> None:
    envelopes: list[Wait | Queued] = [*report.waits, *report.queued]
    for envelope in envelopes:
        if (entry := teams.get(envelope.context // 4)) is None:
            continue
        team = entry.team
        if isinstance(envelope, Queued):
            envelope.collective = envelope.context - team.context in (0, 1)
        if envelope.context < 4:
            continue
        name = envelope.communicator = clipped(team.name)
        if entry.origin and not name.startswith("MPI_COMM_") and len(report.origins) < MAX_ORIGINS:
            report.origins[name] = entry.origin
        if (
            isinstance(envelope, Wait)
            and envelope.peer
            and (peer := core.contact(envelope.peer)) in team.contacts
        ):
            envelope.peer_rank = team.contacts.index(peer)


def _add_place(report: WaitReport, core: Core, teams: dict[int, Entry]) -> None:
    """An endpoint that `join` did not open, such as torch's, is of the job that `fabricctl run` started."""
    report.job = clipped(os.environ.get("FABRIC_JOB", ""))
    if core.ranks:
        report.job = core.ranks[0].address.partition("/")[2].rpartition(".")[0]
        report.job_size = len(core.ranks)
    elif teams:
        world = max(teams.values(), key=lambda entry: len(entry.team.contacts))
        report.job = report.job or world.team.contacts[0].address.partition("/")[2]
        report.job_size, report.rank = len(world.team.contacts), world.rank
