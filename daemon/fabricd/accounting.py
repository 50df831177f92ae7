"""Adds up the traffic of each job and each user, and remembers the jobs that have ended.

The client library keeps the counts in its arena's header, whichever route a message takes. So the daemon's
message path does no counting, and the counts of a killed process can still be read.
"""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Annotated, Final

import msgspec

from fabric_core.addresses import check_name
from fabric_core.jobs import JobPart, JobsReport, Traffic
from fabric_core.limits import MAX_ENDPOINTS
from fabric_core.node.mailbox import Mailbox
from fabric_core.ring.layout import RECEIVED_BYTES, SENT_BYTES, SENT_MESSAGES

REMEMBERED: Final = 1000  # jobs that have ended
GRACE: Final = 0.5  # seconds after its last endpoint closes in which a process may go on with its job
SCHEDULERS: Final = {"SLURM_JOB_ID": "slurm", "PBS_JOBID": "pbs", "LSB_JOBID": "lsf"}
SCHEDULER_ID: Final = re.compile(r"[\w.\[\]-]{1,64}", re.ASCII)

log = logging.getLogger(__name__)

Word = Annotated[str, msgspec.Meta(max_length=256)]


class Membership(msgspec.Struct):
    """What a client says of its job as it opens an endpoint."""

    name: Word = ""
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    batch: dict[str, str] = {}  # its batch system's variables
    command: Annotated[list[Word], msgspec.Meta(max_length=16)] = []

    def __post_init__(self) -> None:
        self.batch = {name: value for name, value in self.batch.items() if SCHEDULER_ID.fullmatch(value)}
        if self.name:
            check_name(self.name, "job name")
        elif variable := self._scheduler():  # no launcher named it, but it runs in a batch job
            self.name = re.sub(r"[\[\]]", "_", f"{SCHEDULERS[variable]}-{self.batch[variable]}")

    def _scheduler(self) -> str:
        return next((variable for variable in SCHEDULERS if variable in self.batch), "")

    def scheduler_ids(self) -> list[str]:
        """The job's ids. For Slurm: the job `41`, its step `41.2`, and in an array `40` and `40_3`."""
        if not (variable := self._scheduler()):
            return []
        ids = [self.batch[variable]]
        if step := self.batch.get("SLURM_STEP_ID"):
            ids.append(f"{ids[0]}.{step}")
        if array := self.batch.get("SLURM_ARRAY_JOB_ID"):
            ids += [array, f"{array}_{self.batch.get('SLURM_ARRAY_TASK_ID', '')}"]
        return ids


class RunningJob(msgspec.Struct):
    """A job that is running here."""

    part: JobPart
    pids: set[int]


class Meter(msgspec.Struct, array_like=True):
    """The count of one open endpoint."""

    job: str  # empty if the endpoint is not part of a job
    counted: Traffic = Traffic()  # the highest counts so far; putting a message back lowers a count


class Accounts(msgspec.Struct):
    """All that a restart hands over."""

    running: list[RunningJob] = []
    finished: list[JobPart] = []
    meters: dict[int, Meter] = {}  # by life
    users: dict[int, Traffic] = {}


class Ledger:
    def __init__(self, node: str, peer_timeout: float, inherited: Accounts | None = None) -> None:
        accounts = inherited or Accounts()
        self._node = node
        self._peer_timeout = peer_timeout
        # The recent failures of links: when, to which peer, and the jobs that were affected.
        self._failures: deque[tuple[float, str, list[JobPart]]] = deque()
        self._running = {(job.part.uid, job.part.name): job for job in accounts.running}
        self._ending: dict[tuple[int, str], tuple[RunningJob, asyncio.TimerHandle]] = {}
        self._finished = deque(accounts.finished, REMEMBERED)
        self._meters = accounts.meters
        self._users = accounts.users
        self._mailboxes: dict[int, Mailbox] = {}

    # Endpoints.

    def enter(self, mailbox: Mailbox, membership: Membership) -> None:
        """Add a new endpoint to its job. Call it before `watch`."""
        self._meters[mailbox.life] = Meter(membership.name)
        if not membership.name:
            return
        job = self._running_job(mailbox, membership)
        job.part.endpoints.append(mailbox.name)
        job.part.size = max(job.part.size, membership.size)
        if not mailbox.pid or mailbox.pid not in job.pids:  # pid 0: in another PID namespace
            job.part.ranks += 1
        if len(job.pids) < MAX_ENDPOINTS:
            job.pids.add(mailbox.pid)

    def _running_job(self, mailbox: Mailbox, membership: Membership) -> RunningJob:
        key = mailbox.uid, membership.name
        if key in self._ending and mailbox.pid in self._ending[key][0].pids:
            self._running[key], timer = self._ending.pop(key)
            self._running[key].part.ended = None
            timer.cancel()
        elif key in self._ending:
            self._finish(key)
        if key not in self._running:
            ids, command = membership.scheduler_ids(), membership.command
            part = JobPart(membership.name, mailbox.uid, time.time(), scheduler_ids=ids, command=command)
            self._running[key] = RunningJob(part, set())
        return self._running[key]

    def watch(self, mailbox: Mailbox) -> None:
        """Start to read the counters of an endpoint, which is new or inherited from a restart."""
        self._mailboxes[mailbox.life] = mailbox
        self._meters.setdefault(mailbox.life, Meter(""))

    def leave(self, mailbox: Mailbox) -> None:
        """Take an endpoint's last counts. Call it while the endpoint still has its arena."""
        self._read(mailbox)
        del self._mailboxes[mailbox.life]
        key = mailbox.uid, self._meters.pop(mailbox.life).job
        if key not in self._running:
            return
        part = self._running[key].part
        part.endpoints.remove(mailbox.name)
        if not part.endpoints:
            part.ended = time.time()
            timer = asyncio.get_running_loop().call_later(GRACE, self._finish, key)
            self._ending[key] = self._running.pop(key), timer

    def _read(self, mailbox: Mailbox) -> None:
        meter, memory = self._meters[mailbox.life], mailbox.arena.memory
        shown = Traffic(*map(memory.acquire, (SENT_BYTES, RECEIVED_BYTES, SENT_MESSAGES)))
        news = shown.beyond(meter.counted)
        meter.counted += news
        self._users[mailbox.uid] = self._users.get(mailbox.uid, Traffic()) + news
        if job := self._running.get((mailbox.uid, meter.job)):
            job.part.traffic += news

    def _finish(self, key: tuple[int, str]) -> None:
        job, timer = self._ending.pop(key)
        timer.cancel()
        part = job.part
        self._finished.append(part)
        fields = {
            "scheduler_id": part.scheduler_ids[0] if part.scheduler_ids else "none",
            "uid": part.uid,
            "ranks": part.ranks,
            "seconds": f"{(part.ended or part.began) - part.began:.1f}",
            **msgspec.structs.asdict(part.traffic),
            "link_failures": sum(part.link_failures.values()),
        }
        log.info('job "%s" ended: %s', part.name, " ".join(f"{name}={n}" for name, n in fields.items()))

    # The network.

    def link_failed(self, peer: str, lives: Iterable[int]) -> None:
        """Count a link's failure for the jobs of `lives`, the endpoints that have talked to the peer."""
        keys = {
            (self._mailboxes[life].uid, self._meters[life].job) for life in self._mailboxes.keys() & lives
        }
        parts = [self._running[key].part for key in keys if key in self._running]
        for part in parts:
            part.link_failures[peer] = part.link_failures.get(peer, 0) + 1
        self._forget_old_failures()
        self._failures.append((time.monotonic(), peer, parts))

    def peer_lost(self, peer: str) -> None:
        """Stop counting the recent link failures to this peer, because no job has survived them."""
        self._forget_old_failures()
        for _, _, parts in (failure for failure in self._failures if failure[1] == peer):
            while parts:
                parts.pop().link_failures[peer] -= 1

    def _forget_old_failures(self) -> None:
        while self._failures and self._failures[0][0] < time.monotonic() - 2 * self._peer_timeout:
            self._failures.popleft()

    # Reports.

    def report(self, viewer: int, history: float) -> JobsReport:
        """The jobs that the uid `viewer` may see, with those that ended in the last `history` seconds."""
        self._read_all()
        now = time.time()
        ended = [*self._finished, *(job.part for job, _ in self._ending.values())][-REMEMBERED:]
        parts = [part for part in ended if min(part.ended or now, now) > now - history]
        parts += [job.part for job in self._running.values()]
        return JobsReport(self._node, now, [part for part in parts if viewer in (0, part.uid)])

    def by_user(self) -> dict[int, Traffic]:
        """The traffic of each uid, in a job or not."""
        self._read_all()
        return self._users

    def jobs_by_user(self) -> Counter[int]:
        return Counter(uid for uid, _ in self._running)

    def _read_all(self) -> None:
        for mailbox in self._mailboxes.values():
            self._read(mailbox)

    def final_accounts(self) -> Accounts:
        """Finish the jobs that are in their `GRACE` now, because the daemon is stopping or restarting."""
        for key in list(self._ending):
            self._finish(key)
        return Accounts(list(self._running.values()), list(self._finished), self._meters, self._users)
