"""Prints the findings and waits on one screen, however many ranks there are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from rich.console import Console
from rich.text import Text

from fabric_core.waits import SourceLine, Stack, Wait
from fabricctl.common import console, plain, table
from fabricctl.hangs.causes import Finding
from fabricctl.hangs.graph import Endpoint
from fabricctl.hangs.groups import by_site, calls_of, location_of, processes
from fabricctl.hangs.phrases import at_least, collective_of, duration, line

FINDINGS_OF_A_KIND: Final = 3
ROWS: Final = 12

Row = tuple[str, str, str, str]


def show(
    findings: list[Finding],
    endpoints: list[Endpoint],
    silent: dict[str, str],
    nodes: int,
    stacks: bool = False,
) -> None:
    out = console()
    _show_findings(out, findings)
    for node, reason in list(silent.items())[:FINDINGS_OF_A_KIND]:
        out.print(plain(f'node "{node}" was not examined: {reason}'), style="yellow")
    if any(endpoint.waits or endpoint.mpi for endpoint in endpoints):
        if findings or silent:
            out.print()
        _show_waits(out, endpoints)
    if stacks:
        _show_stacks(out, endpoints)
    problems = sum(finding.problem for finding in findings)
    verdict = f"{problems} found" if problems else "none found"
    unseen = any(endpoint.report.answer is None for endpoint in endpoints)
    if not problems and (unseen or any(finding.whole_job for finding in findings)):
        verdict = "none certain; ask again to see whether the job moves"
    waiting = sum(endpoint.stuck if endpoint.mpi else bool(endpoint.blocked) for endpoint in endpoints)
    out.print(
        f"Endpoints: {len(endpoints)}, {waiting} waiting. Nodes examined: {nodes}. Problems: {verdict}."
    )


def _show_findings(out: Console, findings: list[Finding]) -> None:
    shown: Counter[str] = Counter()
    for finding in findings:
        shown[finding.kind] += 1
        if shown[finding.kind] <= FINDINGS_OF_A_KIND:
            heading = (finding.kind.upper(), "bold red") if finding.problem else (finding.kind, "yellow")
            out.print(Text.assemble(heading, ": ", plain(finding.text)))
    for kind, count in shown.items():
        if count > FINDINGS_OF_A_KIND:
            out.print(f"{kind}: {count - FINDINGS_OF_A_KIND} more; --json has them all", style="dim")


def _show_waits(out: Console, endpoints: list[Endpoint]) -> None:
    every = [*_bystanders(endpoints)][: ROWS // 3]
    every += [*_calls(endpoints), *map(_row, _groups(endpoints))]
    columns = [0, 1, 2, 3] if any(row[2] for row in every) else [0, 1, 3]
    rows = table(*(("WHO", "WAITING IN", "AT", ">FOR")[column] for column in columns))
    for row in every[:ROWS]:
        rows.add_row(*(plain(row[column]) for column in columns))
    out.print(rows)
    if every[ROWS:]:
        out.print(f"{len(every) - ROWS} more kinds of wait; --json has them all", style="dim")
    origins = {name: frame for each in endpoints for name, frame in each.said.origins.items()}
    for name, frame in list(origins.items())[:FINDINGS_OF_A_KIND]:
        out.print(plain(f"{name} was made at {line(frame)}"), style="dim")
    troubles = {
        entered.site.trouble: None for each in endpoints for entered in each.ongoing if entered.site.trouble
    }
    for trouble in list(troubles)[:FINDINGS_OF_A_KIND]:
        out.print(plain(trouble), style="dim")


def _who(endpoints: list[Endpoint]) -> str:
    return endpoints[0].names.full(endpoint.address for endpoint in endpoints)


def _lines(frames: Iterable[SourceLine | None]) -> str:
    """The commonest line, and how many others there are."""
    counts = Counter(line(frame) for frame in frames if frame)
    more = f" and {len(counts) - 1} more" if len(counts) > 1 else ""
    return counts.most_common(1)[0][0] + more if counts else ""


def _bystanders(endpoints: list[Endpoint]) -> Iterator[Row]:
    """Rows for the endpoints that do not wait although their peers do. Of a real MPI, for all such ranks."""
    awaited = {wait.peer for endpoint in endpoints for wait in endpoint.blocked}
    jobs = {endpoint.job for endpoint in endpoints if (endpoint.blocked or endpoint.mpi) and endpoint.job}
    waiting = {
        (endpoint.node, endpoint.report.pid, endpoint.rank) for endpoint in endpoints if endpoint.blocked
    }
    groups: dict[object, list[Endpoint]] = {}
    for each in [each for each in endpoints if not each.mpi] + processes(
        each for each in endpoints if each.mpi
    ):
        concerned = each.job in jobs and (each.node, each.report.pid, each.rank) not in waiting
        free = not each.blocked and (each.address in awaited or (concerned and each.rank is not None))
        if not each.stuck if each.mpi else free:
            location = None if each.active else each.frame  # a busy endpoint is at a different line each time
            groups.setdefault((each.report.uid, each.job, each.state, location), []).append(each)
    for members in sorted(groups.values(), key=len):
        state = members[0].state.removeprefix("is ")
        # A real MPI's rank may be waiting where it does not poll, so it is not said to wait for nothing.
        what = f"({state})" if members[0].mpi else f"nothing: {state}"
        yield _who(members), what, _lines(each.frame for each in members), ""


def _calls(endpoints: list[Endpoint]) -> Iterator[Row]:
    """The ranks that wait in a real MPI library, by job and line."""
    jobs: dict[object, list[Endpoint]] = {}
    for each in endpoints:
        if each.ongoing and each.stuck:
            jobs.setdefault((each.report.uid, each.job), []).append(each)
    for members in jobs.values():
        groups = by_site(processes(members))
        for group in groups:
            waited = at_least(max(each.waited for each in group))
            yield _who(group), calls_of(group), location_of(group, groups), f">{waited}"


def _groups(endpoints: list[Endpoint]) -> list[list[tuple[Endpoint, Wait]]]:
    """Equal waits share a row. Where that would fill the screen, waits of the same form do."""
    groups: dict[object, list[tuple[Endpoint, Wait]]] = {}
    crowded = sum(len(endpoint.waits) for endpoint in endpoints) > ROWS
    for endpoint in endpoints:
        for wait in endpoint.waits:
            if endpoint.mpi and (wait.blocked or collective_of(wait)):
                continue  # `_calls` gives it a row
            form = wait.kind, wait.label, wait.context, wait.blocked, wait.absent, wait.matched, wait.frame
            detail = (wait.peer is None, wait.tag is None) if crowded else (wait.peer, wait.tag)
            key = (
                (wait.label, wait.context, wait.blocked, wait.frame)
                if collective_of(wait)
                else (form, detail)
            )
            groups.setdefault((endpoint.report.uid, endpoint.job, key), []).append((endpoint, wait))
    # The odd one out is the likeliest culprit, so small groups come first.
    return sorted(groups.values(), key=lambda members: (not members[0][1].blocked, len(members)))


def _row(members: list[tuple[Endpoint, Wait]]) -> Row:
    endpoints, waits = [endpoint for endpoint, _ in members], [wait for _, wait in members]
    what = endpoints[0].names.operation(waits, endpoints[0].job, (each.address for each in endpoints))
    count = sum(wait.count for wait in waits)
    notes = [f"{count} operations"] * (count > len(set(endpoints)) and not collective_of(waits[0]))
    notes += ["not waited for"] * (not waits[0].blocked)
    what += f" ({', '.join(notes)})" if notes else ""
    return _who(endpoints), what, _lines([waits[0].frame]), duration(max(wait.age for wait in waits))


def _show_stacks(out: Console, endpoints: list[Endpoint]) -> None:
    groups: dict[object, list[tuple[Endpoint, Stack]]] = {}
    reporters: dict[object, Endpoint] = {}
    # The endpoints of one process report the same stacks. Keep one, and prefer a rank for its name.
    for endpoint in sorted(endpoints, key=lambda each: (each.rank is None, not each.blocked)):
        process = (endpoint.job, endpoint.rank) if endpoint.mpi else endpoint.report.pid or endpoint.address
        reporters.setdefault((endpoint.node, process), endpoint)
    for endpoint in reporters.values():
        for stack in endpoint.stacks:
            lines = tuple((frame.file, frame.line, frame.offset, frame.function) for frame in stack.frames)
            groups.setdefault((endpoint.report.uid, endpoint.job, lines), []).append((endpoint, stack))
    for members in sorted(groups.values(), key=len):
        stack = members[0][1]
        others = max(each.count for _, each in members) - 1
        heading = f"{_who([endpoint for endpoint, _ in members])}, {stack.name}"
        out.print()
        out.print(plain(heading + f" and {others} like it" * bool(others)), style="bold")
        for frame in stack.frames:
            out.print(plain(f"  {_in_stack(frame)}"), soft_wrap=True)
            if frame.source:
                out.print(plain(f"    {frame.source}"), style="cyan", soft_wrap=True)
    if stackless := [endpoint for endpoint in reporters.values() if not endpoint.stacks]:
        out.print()
        out.print(plain(f"No stack from {_who(stackless)}."), style="dim")
        if rank := next((each for each in stackless if each.mpi and each.report.pid), None):
            hint = f"A rank gives it only while MPI polls. On {rank.node}, try `gdb -p {rank.report.pid}`."
            out.print(plain(hint), style="dim")
    out.print()


def _in_stack(frame: SourceLine) -> str:
    location = (
        f"{frame.file}+{frame.offset:#x}" if frame.offset else frame.file and f"{frame.file}:{frame.line}"
    )
    return " in ".join(filter(None, (location, frame.function)))
