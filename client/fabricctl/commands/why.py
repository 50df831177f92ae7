"""`fabricctl why`."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import msgspec

from fabric_core.waits import EndpointReport, NodeReport, SourceLine
from fabricctl.accounts import addresses_of
from fabricctl.common import PROBLEM, Failure, ask, json_option, print_json, socket_option
from fabricctl.daemons import socket_with_jobs
from fabricctl.hangs.causes import Finding
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import Endpoint, compare, node_of
from fabricctl.hangs.survey import look, nodes_in
from fabricctl.hangs.symbols import Symbols
from fabricctl.hangs.view import show


def _line_as_json(frame: SourceLine | None) -> dict[str, Any]:
    if frame and frame.offset:
        return {
            "file": None,
            "line": None,
            "function": frame.function or None,
            "binary": frame.file,
            "offset": frame.offset,
        }
    return {name: getattr(frame, name, None) for name in ("file", "line", "function")}


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in ("kind", "problem", "text", "endpoints", "held_up")}


def _as_json(endpoint: Endpoint, stacks: bool) -> dict[str, Any]:
    asdict = msgspec.structs.asdict
    described = {
        "address": endpoint.address,
        "uid": endpoint.report.uid,
        "pid": endpoint.report.pid,
        "job": endpoint.job or None,
        "rank": endpoint.rank,
        "state": endpoint.state,
        "call": endpoint.stays[0].site.call if endpoint.stays else None,
        **_line_as_json(endpoint.frame),
        "waits": [
            {name: value for name, value in asdict(wait).items() if name not in ("order", "frame")}
            | _line_as_json(wait.frame)
            for wait in endpoint.waits
        ],
        "omitted_waits": endpoint.said.omitted,
        "queued": [asdict(queued) for queued in endpoint.queued],
    }
    if stacks:
        described["stacks"] = [
            asdict(stack) | {"frames": list(map(_line_as_json, stack.frames))} for stack in endpoint.stacks
        ]
    return described


def _of_job(reports: list[NodeReport], job: str | None, accounted: set[str]) -> list[EndpointReport]:
    """On a busy cluster, other jobs' binaries would use up the time that there is for reading lines."""
    return [
        each
        for report in reports
        for each in report.endpoints
        if each.answer and (job in (None, each.answer.job) or each.address in accounted)
    ]


@click.command()
@click.option("--job", metavar="NAME|ID", help="Show only this job's ranks. It may be the scheduler's id.")
@click.option("--local", is_flag=True, help="Show only this node's endpoints, and what concerns them.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    help="Seconds between the two looks. A shorter wait is not reported.",
)
@click.option(
    "--stacks", is_flag=True, help="Also show the stacks, native or Python, with like ranks merged."
)
@socket_option
@json_option
def command(
    job: str | None, local: bool, interval: float, socket: str | None, as_json: bool, stacks: bool = False
) -> None:
    """Say what your endpoints wait for, across nodes, and why.

    Exits with 1 for a deadlock, a likely mismatch or a dead link that holds a job up.
    """
    socket = socket_with_jobs(socket)
    status = ask("status", socket)
    silent: dict[str, str] = {}
    first = second = look(socket, nodes_in(status), silent)
    accounted = addresses_of(job, socket, [report.node for report in first]) if job else set()
    symbols = Symbols()
    answers = [seen.answer for report in first for seen in report.endpoints if seen.answer]
    if any(answer.waits or answer.process for answer in answers):
        with ThreadPoolExecutor(1) as meanwhile:
            meanwhile.submit(symbols.learn, _of_job(first, job, accounted))
            time.sleep(interval)
            second = look(socket, [report.node for report in first], silent)
        symbols.learn(_of_job(first + second, job, accounted))
    graphs = compare(first, second, silent, interval, symbols).values()

    ranks = [
        each
        for graph in graphs
        for each in graph.endpoints.values()
        if each.job == job or each.address in accounted
    ]
    # A stopped rank of torch cannot say which job it is in, but those that wait for it can.
    awaited = {wait.peer for each in ranks for wait in each.waits if wait.context}
    members = {each.address for each in ranks} | awaited

    def wanted(address: str) -> bool:
        in_job = job is None or address in members or address.partition("/")[2].rpartition(".")[0] == job
        return in_job and (not local or node_of(address) == status["node"])

    endpoints = [
        endpoint for graph in graphs for endpoint in graph.endpoints.values() if wanted(endpoint.address)
    ]
    if job is not None and not endpoints:
        jobs = sorted(
            {endpoint.job for graph in graphs for endpoint in graph.endpoints.values() if endpoint.job}
        )
        raise Failure(f'no rank of a job "{job}" is open. Running: {", ".join(jobs) or "none"}')
    findings = [
        found
        for graph in graphs
        for found in examine(graph)
        if any(map(wanted, found.endpoints + found.held_up))
    ]
    findings.sort(key=lambda finding: not finding.problem)
    if as_json:
        print_json(
            {
                "schema": 1,
                "findings": [_finding_as_json(finding) for finding in findings],
                "endpoints": [_as_json(endpoint, stacks) for endpoint in endpoints],
                "silent_nodes": silent,
            }
        )
    else:
        show(findings, endpoints, silent, len(second), stacks)
    if any(finding.problem for finding in findings):
        raise SystemExit(PROBLEM)
