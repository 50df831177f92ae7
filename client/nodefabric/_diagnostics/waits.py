"""Answers `fabricctl why` for one endpoint, on its background thread."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Final

import msgspec

from fabric_core.control import Body
from fabric_core.waits import Queued, SourceLine, Wait, WaitReport
from nodefabric._diagnostics.stacks import Snapshot, clipped
from nodefabric._diagnostics.teams import Entry, teams_of
from nodefabric._libnf.core import Core, Request

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

STANDING: Final = "watch"  # the label's prefix for a receive that a library keeps posted to hear of failures
MAX_ORIGINS: Final = 16

# All the endpoints of a process are asked at once, each on its own thread. The processor time that they spend
# on answering is subtracted from the report, or an idle program would seem to be computing.
_answering = threading.Lock()
_spent: defaultdict[int, float] = defaultdict(float)  # seconds of processor time, by thread


def _after_fork() -> None:
    """The thread that held the lock does not exist in the child, which may open endpoints of its own."""
    if _answering.locked():
        _answering.release()


os.register_at_fork(after_in_child=_after_fork)


def describe(core: Core, loop: AbstractEventLoop | None) -> Body:
    """The endpoint's `WaitReport`, as the body of a control message."""
    core.poll()
    with _answering:
        began, thread = time.thread_time(), threading.get_ident()
        others = sum(_spent.values()) - _spent[thread]
        cpu = time.process_time() - began - others
        report = _report(core, loop)
        report.cpu = cpu
        body: Body = msgspec.to_builtins(report)
        _spent[thread] += time.thread_time() - began
    return body


def _report(core: Core, loop: AbstractEventLoop | None) -> WaitReport:
    pending, teams = core.pending(), teams_of(core)
    shown = [request for request in pending if not request.label.startswith(STANDING)]
    packed, firsts = core.report(sorted(shown, key=lambda request: not request.waiters))
    report = msgspec.msgpack.decode(packed, type=WaitReport)
    blocked = _mark_blocked(report.waits, firsts, pending)
    _name_communicators(report, core, teams)
    _add_place(report, core, teams)
    # The program keeps changing the objects that this reads, so any error is possible. A report without lines
    # is better than an exception that ends the endpoint's background thread.
    with contextlib.suppress(Exception):
        snapshot = Snapshot(loop)
        for wait, request in blocked:
            wait.frame = _waiter(request, snapshot)
        report.frame, report.stacks = snapshot.program(), snapshot.stacks()
    return report


def _mark_blocked(
    waits: list[Wait], firsts: list[Request], pending: list[Request]
) -> list[tuple[Wait, Request]]:
    """Mark the waits that block the program, and return each with the request that its caller waits on.

    `firsts` has the first request of each wait, since a wait stands for a group of similar requests.
    """
    # The parts of a collective share a label. A caller that waits for any of them waits for all.
    awaited = {request.label: request for request in pending if request.waiters and request.label}
    blocked = []
    for wait, request in zip(waits, firsts, strict=True):
        held = request if request.waiters else awaited.get(request.label)
        wait.label, wait.blocked = clipped(request.label), held is not None
        if held is not None:
            blocked.append((wait, held))
    return blocked


def _waiter(request: Request, snapshot: Snapshot) -> SourceLine | None:
    """The line that waits for `request`. A task is found by its callback, and a thread by its id."""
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
    """Fill in the endpoint's job, and that job's size.

    An endpoint that `join` did not open, such as torch's, counts as part of the job that `fabricctl run`
    started, and its largest team stands for the whole job.
    """
    report.job = clipped(os.environ.get("FABRIC_JOB", ""))
    if core.ranks:
        report.job = core.ranks[0].address.partition("/")[2].rpartition(".")[0]
        report.job_size = len(core.ranks)
    elif teams:
        world = max(teams.values(), key=lambda entry: len(entry.team.contacts))
        report.job = report.job or world.team.contacts[0].address.partition("/")[2]
        report.job_size, report.rank = len(world.team.contacts), world.rank
