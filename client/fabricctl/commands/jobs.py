"""`fabricctl jobs`."""

import contextlib
import pwd
import re
import shlex
import time
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Final

import click
import psutil

from fabric_core.waits import EndpointReport
from fabricctl.common import (
    PROBLEM,
    NoDaemon,
    ask,
    console,
    json_option,
    plain,
    print_json,
    socket_option,
    table,
)
from fabricctl.daemons import private_sockets
from fabricctl.hangs.graph import node_of
from fabricctl.hangs.phrases import duration
from fabricctl.hangs.survey import look, nodes_in

NODES_SHOWN: Final = 4
COMMAND_SHOWN: Final = 60


@dataclass
class Job:
    job: str
    uid: int
    size: int | None  # unknown until its ranks have met
    ranks: int  # those that are open
    nodes: list[str]
    states: dict[str, int]  # how many ranks are in each
    command: list[str] | None  # of a rank on this node
    age: float | None
    socket: str | None  # of its private daemon


@click.command()
@socket_option
@json_option
def command(socket: str | None, as_json: bool) -> None:
    """List your jobs on this node and its peers, and on your private daemons.

    Exits with 1 if a node does not answer.
    """
    jobs: list[Job] = []
    silent: dict[str, str] = {}
    private = private_sockets(socket)
    try:
        jobs += _list(socket, silent, private=False)
    except NoDaemon:
        if not private:
            raise
    for path in private:
        with contextlib.suppress(NoDaemon):  # it has just ended, with its job
            jobs += _list(path, silent, private=True)
    if as_json:
        print_json({"schema": 1, "jobs": [asdict(job) for job in jobs], "silent_nodes": silent})
    else:
        _show(jobs, silent)
    if silent:
        raise SystemExit(PROBLEM)


def _list(socket: str | None, silent: dict[str, str], private: bool) -> list[Job]:
    nodes = nodes_in(ask("status", socket))
    members: defaultdict[tuple[str, int], list[EndpointReport]] = defaultdict(list)
    for report in look(socket, nodes, silent):
        for endpoint in report.endpoints:
            if name := _job_of(endpoint):
                members[name, endpoint.uid].append(endpoint)
    jobs = []
    for (name, uid), endpoints in sorted(members.items()):
        # A process may have more endpoints than the one that makes it a rank.
        sized = [each for each in endpoints if each.answer and each.answer.job_size]
        ranks = list({(node_of(each.address), each.pid): each for each in endpoints + sized}.values())
        size = max((each.answer.job_size for each in sized if each.answer), default=None)
        its_nodes = sorted({node_of(each.address) for each in ranks})
        states = dict(Counter(map(_state, ranks)).most_common())
        here = [each.pid for each in ranks if private or node_of(each.address) == nodes[0]]
        words, age = _describe_process(here)
        jobs.append(
            Job(name, uid, size, len(ranks), its_nodes, states, words, age, socket if private else None)
        )
    return jobs


def _job_of(endpoint: EndpointReport) -> str:
    """A rank that is joining, or cannot answer, is known by its name."""
    if endpoint.answer and endpoint.answer.job:
        return endpoint.answer.job
    named = re.fullmatch(r"[^/]*/(.+)\.\d+", endpoint.address)
    return named[1] if named and (endpoint.answer is None or _state(endpoint) == "joining") else ""


def _state(rank: EndpointReport) -> str:
    if rank.answer is None:
        return "stopped" if rank.stopped else "running"  # it holds the GIL
    if any(wait.label.startswith("join()") for wait in rank.answer.waits):
        return "joining"
    return "waiting" if any(wait.blocked for wait in rank.answer.waits) else "running"


def _describe_process(pids: list[int]) -> tuple[list[str] | None, float | None]:
    """The command and the age of the first that can be seen."""
    for pid in sorted(pids):
        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(pid)
            return process.cmdline(), round(time.time() - process.create_time(), 1)
    return None, None


def _show(jobs: list[Job], silent: dict[str, str]) -> None:
    any_private = any(job.socket for job in jobs)
    rows = table("JOB", "USER", ">RANKS", "NODES", "STATE", ">AGE", *["SOCKET"] * any_private, "COMMAND")
    for job in jobs:
        cells = (
            job.job,
            _user(job.uid),
            job.ranks if job.size in (None, job.ranks) else f"{job.ranks} of {job.size}",
            ", ".join(job.nodes) if len(job.nodes) <= NODES_SHOWN else f"{len(job.nodes)} nodes",
            ", ".join(f"{count} {state}" for state, count in job.states.items()),
            "" if job.age is None else duration(job.age),
            *[job.socket or ""] * any_private,
            shlex.join([job.command[0].rpartition("/")[2], *job.command[1:]])[:COMMAND_SHOWN]
            if job.command
            else "",
        )
        rows.add_row(*map(plain, cells))
    console().print(rows if jobs else "No jobs.")
    for node, reason in silent.items():
        console().print(plain(f"node {node} is left out: {reason}"))


def _user(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
