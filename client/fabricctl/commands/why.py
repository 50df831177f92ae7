"""`fabricctl why`."""

import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Final

import click
import msgspec

from fabric_core.waits import NodeReport
from fabricctl.common import PROBLEM, Failure, NoDaemon, ask, json_option, print_json, socket_option
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import Endpoint, compare, node_of
from fabricctl.hangs.view import show

AT_ONCE: Final = 64


def _look(socket: str | None, nodes: list[str], silent: dict[str, str]) -> list[NodeReport]:
    """The reports of the nodes that answer. The others are added to `silent`."""

    def fetch(node: str) -> NodeReport | None:
        try:
            report = zlib.decompress(ask("why", socket, node=node, timeout=30.0)["report"])
        except NoDaemon:
            raise
        except Failure as failure:
            silent[node] = failure.message
            return None
        return msgspec.msgpack.decode(report, type=NodeReport)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return [report for report in pool.map(fetch, nodes) if report is not None]


def _as_json(endpoint: Endpoint) -> dict[str, Any]:
    answer = endpoint.report.answer
    return {
        "address": endpoint.address,
        "uid": endpoint.report.uid,
        "pid": endpoint.report.pid,
        "job": endpoint.job or None,
        "state": endpoint.state,
        "waits": [
            {name: value for name, value in msgspec.structs.asdict(wait).items() if name != "order"}
            for wait in endpoint.waits
        ],
        "omitted_waits": answer.omitted if answer else 0,
        "queued": [msgspec.structs.asdict(queued) for queued in endpoint.queued],
    }


@click.command()
@click.option("--job", help="Show only this job's ranks.")
@click.option("--local", is_flag=True, help="Show only this node's endpoints, and what concerns them.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    help="Seconds between the two looks. A shorter wait is not reported.",
)
@socket_option
@json_option
def command(job: str | None, local: bool, interval: float, socket: str | None, as_json: bool) -> None:
    """Say what your endpoints wait for, across nodes, and why.

    Exits with 1 for a deadlock, a likely mismatch or a dead link that holds a job up.
    """
    status = ask("status", socket)
    peers = [peer["node"] for peer in status["peers"] if peer["links"] or peer["listed"]]
    silent: dict[str, str] = {}
    first = second = _look(socket, [status["node"], *peers], silent)
    if any(seen.answer and seen.answer.waits for report in first for seen in report.endpoints):
        time.sleep(interval)
        second = _look(socket, [report.node for report in first], silent)
    graphs = compare(first, second, silent, interval).values()

    members = {each.address for graph in graphs for each in graph.endpoints.values() if each.job == job}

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
    findings = [found for graph in graphs for found in examine(graph) if any(map(wanted, found.endpoints))]
    findings.sort(key=lambda finding: not finding.problem)
    if as_json:
        print_json(
            {
                "schema": 1,
                "findings": [asdict(finding) for finding in findings],
                "endpoints": [_as_json(endpoint) for endpoint in endpoints],
                "silent_nodes": silent,
            }
        )
    else:
        show(findings, endpoints, silent, len(second))
    if any(finding.problem for finding in findings):
        raise SystemExit(PROBLEM)
