"""Makes the rows of `fabricctl jobs`, from what the ranks say of themselves and the daemons' accounts."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final

import psutil

from fabric_core.waits import EndpointReport
from fabricctl.accounts import Account, Tally
from fabricctl.common import NoDaemon, ask
from fabricctl.daemons import private_sockets
from fabricctl.hangs.phrases import node_of
from fabricctl.hangs.survey import look, nodes_in

RATE_TIME: Final = 0.5  # seconds over which a job's rate is first measured


@dataclass
class Job:
    job: str
    uid: int
    size: int | None = None  # unknown until its ranks have met, unless its launcher says
    ranks: int = 0  # how many are open or, for a job that has ended, how many there were in all
    nodes: list[str] = field(default_factory=list)
    states: dict[str, int] = field(default_factory=dict)  # how many ranks are in each
    command: list[str] | None = None
    age: float | None = None  # in seconds; for a job that has ended, how long it ran
    socket: str | None = None  # of its private daemon
    # The fields below are None if the job's programs or daemons are of a release that keeps no accounts.
    scheduler_id: str | None = None
    tx_bytes: int | None = None
    rx_bytes: int | None = None
    messages: int | None = None
    tx_bytes_per_s: int | None = None
    rx_bytes_per_s: int | None = None
    link_failures: int | None = None
    ended: float | None = None  # in seconds since 1970


@dataclass
class Listing:
    jobs: list[Job] = field(default_factory=list)
    silent: dict[str, str] = field(default_factory=dict)


class Lister:
    """Lists the user's jobs, or those called `wanted`. Rates are measured since the previous listing."""

    def __init__(self, socket: str | None, wanted: str | None, finished: bool) -> None:
        self._socket = socket
        self._wanted = wanted
        self._finished = finished
        self._tallies: dict[str | None, Tally] = {}

    def take(self) -> Listing:
        listing = Listing()
        private = private_sockets(self._socket)
        self._tallies = {
            path: tally for path, tally in self._tallies.items() if path in (self._socket, *private)
        }
        try:
            listing.jobs += self._list(self._socket, listing.silent, private=False)
        except NoDaemon:
            if not private:
                raise
        for path in private:
            with contextlib.suppress(NoDaemon):  # the daemon has just ended, with its job
                listing.jobs += self._list(path, listing.silent, private=True)
        listing.jobs.sort(key=lambda job: -(job.ended or 0))
        return listing

    def _list(self, socket: str | None, silent: dict[str, str], private: bool) -> list[Job]:
        nodes = nodes_in(ask("status", socket))
        # Kept apart from `silent`, since the private daemons of different jobs share node names.
        unheard: dict[str, str] = {}
        if self._finished:
            accounts = Tally(socket, nodes, unheard, math.inf).accounts()
            jobs = [_ended(each) for each in accounts if not each.is_running and self._is_wanted(each)]
        else:
            jobs = self._running(socket, nodes, unheard, local=set(nodes if private else nodes[:1]))
        silent |= unheard
        for job in jobs:
            job.socket = socket if private else None
        return jobs

    def _is_wanted(self, account: Account) -> bool:
        return self._wanted is None or account.is_called(self._wanted)

    def _running(
        self, socket: str | None, nodes: list[str], silent: dict[str, str], local: set[str]
    ) -> list[Job]:
        def answering() -> list[str]:
            return [node for node in nodes if node not in silent]

        earlier = self._tallies.get(socket) or Tally(socket, nodes, silent, 0.0)
        endpoints = [each for report in look(socket, answering(), silent) for each in report.endpoints]
        if earlier.parts and socket not in self._tallies:
            time.sleep(max(earlier.taken + RATE_TIME - time.monotonic(), 0))
        tally = self._tallies[socket] = Tally(socket, answering(), silent, earlier.longest_run())
        tally.measure_rates(earlier)
        groups = _group(endpoints, [each for each in tally.accounts() if each.is_running])
        jobs = [_open(account, members, local) for account, members in groups if self._is_wanted(account)]
        return sorted(jobs, key=lambda job: (job.job, job.uid))


def _group(
    endpoints: list[EndpointReport], accounts: list[Account]
) -> list[tuple[Account, list[EndpointReport]]]:
    """The endpoints of each job. An endpoint that no account lists goes by the job that it names itself."""
    accounts = list(accounts)
    by_address = {(each.uid, address): n for n, each in enumerate(accounts) for address in each.addresses}
    by_name = {(each.uid, each.name): n for n, each in enumerate(accounts)}
    members: defaultdict[int, list[EndpointReport]] = defaultdict(list)
    for endpoint in endpoints:
        if (endpoint.uid, endpoint.address) in by_address:
            members[by_address[endpoint.uid, endpoint.address]].append(endpoint)
        elif name := _job_of(endpoint):
            if by_name.setdefault((endpoint.uid, name), len(accounts)) == len(accounts):
                accounts.append(Account(name, endpoint.uid, 0.0))
            members[by_name[endpoint.uid, name]].append(endpoint)
    return [(accounts[number], its_own) for number, its_own in members.items()]


def _job_of(endpoint: EndpointReport) -> str:
    """The endpoint's job, or "". A rank that is still joining, or cannot answer, is known by its address."""
    if endpoint.answer and endpoint.answer.job:
        return endpoint.answer.job
    named = re.fullmatch(r"[^/]*/(.+)\.\d+", endpoint.address)
    return named[1] if named and (endpoint.answer is None or _state(endpoint) == "joining") else ""


def _accounted(account: Account) -> Job:
    job, parts = Job(account.name, account.uid), account.parts
    if parts:
        traffic = account.traffic
        job.size = max(part.reported.size for part in parts) or None
        job.command = parts[0].reported.command or None
        job.age = round(account.ended - account.began, 1)
        job.scheduler_id, job.link_failures = account.scheduler_id, account.link_failures
        job.tx_bytes, job.rx_bytes, job.messages = traffic.tx_bytes, traffic.rx_bytes, traffic.messages
        job.tx_bytes_per_s = round(sum(part.tx_rate for part in parts))
        job.rx_bytes_per_s = round(sum(part.rx_rate for part in parts))
    return job


def _ended(account: Account) -> Job:
    job = _accounted(account)
    job.ranks = sum(part.reported.ranks for part in account.parts)
    job.nodes, job.ended = sorted(account.nodes), round(account.ended, 3)
    return job


def _open(account: Account, endpoints: list[EndpointReport], local: set[str]) -> Job:
    job = _accounted(account)
    # Count each process once, since it may have other endpoints besides its rank's.
    sized = [each for each in endpoints if each.answer and each.answer.job_size]
    ranks = list({(node_of(each.address), each.pid): each for each in endpoints + sized}.values())
    job.size = max((each.answer.job_size for each in sized if each.answer), default=job.size)
    job.ranks, job.nodes = len(ranks), sorted({node_of(each.address) for each in ranks})
    job.states = dict(Counter(map(_state, ranks)).most_common())
    for pid in sorted(each.pid for each in ranks if node_of(each.address) in local):
        with contextlib.suppress(psutil.Error, ValueError):  # show the first process that we may look at
            process = psutil.Process(pid)
            job.command, job.age = process.cmdline(), round(time.time() - process.create_time(), 1)
            break
    return job


def _state(rank: EndpointReport) -> str:
    if rank.answer is None:
        return "stopped" if rank.stopped else "running"  # a rank that holds the GIL cannot answer
    if any(wait.label.startswith("join()") for wait in rank.answer.waits):
        return "joining"
    # It may be waiting on the library's shared memory.
    polls = rank.answer.process and rank.answer.process.activity == "poll"
    return "waiting" if polls or any(wait.blocked for wait in rank.answer.waits) else "running"
