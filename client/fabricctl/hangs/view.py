"""Findings and waits on one screen, however many ranks there are."""

from collections import Counter
from typing import Final

from rich.text import Text

from fabric_core.waits import Wait
from fabricctl.common import console, plain, table
from fabricctl.hangs.findings import Finding
from fabricctl.hangs.graph import Endpoint
from fabricctl.hangs.phrases import addresses, duration, operation

FINDINGS_OF_A_KIND: Final = 3
ROWS: Final = 12


def show(findings: list[Finding], endpoints: list[Endpoint], silent: dict[str, str], nodes: int) -> None:
    out = console()
    shown: Counter[str] = Counter()
    for finding in findings:
        shown[finding.kind] += 1
        if shown[finding.kind] <= FINDINGS_OF_A_KIND:
            heading = (finding.kind.upper(), "bold red") if finding.problem else (finding.kind, "yellow")
            out.print(Text.assemble(heading, ": ", plain(finding.text)))
    for kind, count in shown.items():
        if count > FINDINGS_OF_A_KIND:
            out.print(f"{kind}: {count - FINDINGS_OF_A_KIND} more; --json has them all", style="dim")
    for node, reason in list(silent.items())[:FINDINGS_OF_A_KIND]:
        out.print(plain(f'node "{node}" was not examined: {reason}'), style="yellow")
    groups = _groups(endpoints)
    if groups:
        rows = table("ENDPOINTS", "WAITING IN", ">FOR")
        for members in groups[:ROWS]:
            waits = [wait for _, wait in members]
            count = sum(wait.count for wait in waits)
            notes = ([f"{count} operations"] if count > 1 else []) + ["not waited for"] * (
                not waits[0].blocked
            )
            what = operation(waits) + (f" ({', '.join(notes)})" if notes else "")
            age = duration(max(wait.age for wait in waits))
            rows.add_row(plain(addresses(address for address, _ in members)), plain(what), age)
        out.print(*[""] * bool(findings or silent), rows)
        if groups[ROWS:]:
            out.print(f"{len(groups) - ROWS} more kinds of wait; --json has them all", style="dim")
    problems = sum(finding.problem for finding in findings)
    verdict = f"{problems} found" if problems else "none found"
    waiting = sum(bool(endpoint.blocked) for endpoint in endpoints)
    out.print(
        f"Endpoints: {len(endpoints)}, {waiting} waiting. Nodes examined: {nodes}. Problems: {verdict}."
    )


def _groups(endpoints: list[Endpoint]) -> list[list[tuple[str, Wait]]]:
    """Equal waits share a row. Where that would fill the screen, waits of the same form do."""
    groups: dict[object, list[tuple[str, Wait]]] = {}
    crowded = sum(len(endpoint.waits) for endpoint in endpoints) > ROWS
    for endpoint in endpoints:
        for wait in endpoint.waits:
            form = wait.kind, wait.label, wait.context, wait.blocked, wait.absent, wait.matched
            detail = (wait.peer is None, wait.tag is None) if crowded or wait.label else (wait.peer, wait.tag)
            groups.setdefault((endpoint.report.uid, endpoint.job, form, detail), []).append(
                (endpoint.address, wait)
            )
    # The odd one out is the likeliest culprit, so small groups come first.
    return sorted(groups.values(), key=lambda members: (not members[0][1].blocked, len(members)))
