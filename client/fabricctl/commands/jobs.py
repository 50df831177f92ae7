"""`fabricctl jobs`."""

import contextlib
import json
import pwd
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Final

import click
from rich.console import Group, RenderableType

from fabricctl.common import (
    PROBLEM,
    Failure,
    bytes_text,
    console,
    json_option,
    plain,
    print_json,
    socket_option,
    table,
)
from fabricctl.hangs.phrases import duration
from fabricctl.job_list import Job, Lister, Listing
from fabricctl.watch import display, interval_option, repeat

NODES_SHOWN: Final = 4
COMMAND_SHOWN: Final = 60


@click.command()
@click.option("--job", metavar="NAME|ID", help="Show only the job of this name, or of this scheduler's id.")
@click.option("--finished", is_flag=True, help="List the jobs that have ended, newest first.")
@click.option("--watch", "-w", is_flag=True, help="Keep watching.")
@interval_option
@socket_option
@json_option
def command(
    job: str | None, finished: bool, watch: bool, interval: float, socket: str | None, as_json: bool
) -> None:
    """List your jobs and their traffic, on this node and its peers, and on your private daemons.

    Exits with 1 if a node does not answer.
    """
    lister = Lister(socket, job, finished)
    listing = lister.take()
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            updates = repeat(listing, lister.take, interval)
            if as_json:
                for each in updates:
                    each.show() if isinstance(each, Failure) else click.echo(json.dumps(_as_json(each)))
            display(each if isinstance(each, Failure) else _render(each, job, finished) for each in updates)
        return
    if as_json:
        print_json(_as_json(listing))
    else:
        console().print(_render(listing, job, finished))
    if listing.silent:
        raise SystemExit(PROBLEM)


def _as_json(listing: Listing) -> dict[str, Any]:
    return {"schema": 1, "jobs": [asdict(job) for job in listing.jobs], "silent_nodes": listing.silent}


def _render(listing: Listing, wanted: str | None, finished: bool) -> RenderableType:
    # Leave out a column that is empty for every job.
    columns = {heading: [cell(job) for job in listing.jobs] for heading, cell in COLUMNS.items()}
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = table(*columns)
    for cells in zip(*columns.values(), strict=True):
        rows.add_row(*map(plain, cells))
    if wanted is None:
        nothing = "No finished jobs." if finished else "No jobs."
    else:
        nothing = f'No job "{wanted}" ' + ("has ended." if finished else "is running. Try --finished.")
    left_out = [plain(f"node {node} is left out: {reason}") for node, reason in listing.silent.items()]
    return Group(rows if listing.jobs else plain(nothing), *left_out)


def _user(job: Job) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(job.uid).pw_name
    return str(job.uid)


def _command(job: Job) -> str:
    words = [job.command[0].rpartition("/")[2], *job.command[1:]] if job.command else []
    return shlex.join(words)[:COMMAND_SHOWN]


def _bytes(count: int | None, unit: str = "") -> str:
    return "" if count is None else bytes_text(count) + unit


COLUMNS: Final[dict[str, Callable[[Job], str]]] = {
    "JOB": lambda job: job.job,
    "ID": lambda job: job.scheduler_id or "",
    "USER": _user,
    ">RANKS": lambda job: f"{job.ranks} of {job.size}" if job.ranks < (job.size or 0) else str(job.ranks),
    "NODES": lambda job: ", ".join(job.nodes) if len(job.nodes) <= NODES_SHOWN else f"{len(job.nodes)} nodes",
    "STATE": lambda job: ", ".join(f"{count} {state}" for state, count in job.states.items()),
    ">AGE": lambda job: "" if job.ended or job.age is None else duration(job.age),
    "ENDED": lambda job: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.ended)) if job.ended else "",
    ">TOOK": lambda job: duration(job.age or 0) if job.ended else "",
    ">SENT": lambda job: _bytes(job.tx_bytes),
    ">RECEIVED": lambda job: _bytes(job.rx_bytes),
    ">MESSAGES": lambda job: "" if job.messages is None else f"{job.messages:,}",
    ">RATE": lambda job: "" if job.ended else _bytes(job.tx_bytes_per_s, "/s"),
    ">LINK FAILURES": lambda job: str(job.link_failures or ""),
    "SOCKET": lambda job: job.socket or "",
    "COMMAND": _command,
}
