"""`fabricctl why`."""

import time
from concurrent.futures import ThreadPoolExecutor

import click

from fabric_core.waits import EndpointReport, NodeReport
from fabricctl.accounts import addresses_of
from fabricctl.common import PROBLEM, Failure, ask, json_option, print_json, socket_option
from fabricctl.daemons import socket_with_jobs
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import compare
from fabricctl.hangs.json_view import report_as_json
from fabricctl.hangs.phrases import node_of
from fabricctl.hangs.survey import look, nodes_in
from fabricctl.hangs.symbols import Symbols
from fabricctl.hangs.view import show


def _of_job(reports: list[NodeReport], job: str | None, accounted: set[str]) -> list[EndpointReport]:
    """The endpoints whose binaries to read. On a busy cluster, other jobs' would use up the time limit."""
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
    job: str | None, local: bool, interval: float, socket: str | None, as_json: bool, stacks: bool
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
    # A stopped rank of torch cannot say which job it is in, so include whoever the job's ranks wait for.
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
        print_json(report_as_json(findings, endpoints, silent, stacks))
    else:
        show(findings, endpoints, silent, len(second), stacks)
    if any(finding.problem for finding in findings):
        raise SystemExit(PROBLEM)
