"""`monitored_barrier`: every rank reports to rank 0, which answers with its verdict.

The error messages begin as gloo's do, since programs and log searches look for those words.
"""

from __future__ import annotations

from time import monotonic

from torch.distributed import DistBackendError

from nodefabric._collectives.team import Team
from nodefabric._libnf.core import Request


def monitored_barrier(team: Team, timeout: float, group_timeout: float, name_all: bool) -> None:
    run = team.begin("monitored_barrier")
    try:
        if team.layout.rank:
            _report(team, run.tag, run.label, timeout + group_timeout)
        else:
            _collect(team, run.tag, run.label, timeout, name_all)
    finally:
        team.end(run)


def _expect(team: Team, rank: int, tag: int, label: str) -> Request:
    request = team.core.receive(team.contacts[rank], tag, team.context)
    request.label = label
    return request


def _arrives(team: Team, request: Request, timeout: float) -> bool:
    if not team.core.wait(request, max(timeout, 0.0)):
        team.core.abandon(request)
    return request.error is None and not request.cancelled


def _collect(team: Team, tag: int, label: str, timeout: float, name_all: bool) -> None:
    deadline = monotonic() + timeout
    reports = {rank: _expect(team, rank, tag, label) for rank in range(1, team.layout.size)}
    missing = [rank for rank, report in reports.items() if not _arrives(team, report, deadline - monotonic())]
    verdict = ""
    if missing:
        named = missing if name_all else missing[:1]
        cause = f": {error}" if (error := reports[missing[0]].error) else ""
        verdict = (
            f"Rank{'s' * name_all} {', '.join(map(str, named))} failed to pass monitoredBarrier "
            f"in {timeout:g} s ({label}){cause}"
        )
    for contact in team.contacts[1:]:  # also to the missing ranks, in case they come late
        team.core.send(contact, verdict.encode(), tag, team.context).seen = True
    if verdict:
        raise DistBackendError(verdict)


def _report(team: Team, tag: int, label: str, timeout: float) -> None:
    team.core.send(team.contacts[0], b"", tag, team.context).seen = True
    verdict = _expect(team, 0, tag, label)
    if not _arrives(team, verdict, timeout):
        cause = str(verdict.error or f"no answer in {timeout:g} s")
    elif not (cause := str(verdict.data, "utf-8")):
        return
    raise DistBackendError(
        f"Rank {team.layout.rank} successfully reached monitoredBarrier, but received errors while waiting "
        f"for send/recv from rank 0: {cause}"
    )
