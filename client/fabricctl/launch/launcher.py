"""Runs a job from start to end: decides which rank failed first, when to end the rest, and the status."""

import asyncio
import itertools
import os
import re
import secrets
import signal
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from fabricctl.common import PROBLEM
from fabricctl.launch import messages
from fabricctl.launch.barriers import Barriers
from fabricctl.launch.children import allow_many_files
from fabricctl.launch.joins import Joins
from fabricctl.launch.pmi import process_mapping
from fabricctl.launch.programs import Program
from fabricctl.launch.site import HERE, Site
from fabricctl.launch.terminal import Terminal

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)
CAUSE_TIME = 2.0  # seconds to wait for the real culprit, after a rank has died of losing a peer
OUTPUT_TIME = 2.0  # seconds to wait for the last output of killed ranks
CLEAN_UP_TIME = 15.0
EXPLAIN_TIME = 20.0
START_TIME = 10.0  # seconds that the hosts have to get ready, however short the time limit is
TIMED_OUT = 124  # as timeout(1) reports it
LOST_A_PEER = re.compile(rb'PeerLost|nodefabric: \S+: lost "')  # the SDK's wording, and the provider's
LACKS_MPI = re.compile(
    rb"No module named 'mpi4py'|mpi4py.*(cannot load MPI library|cannot open shared)", re.S
)


@dataclass(frozen=True, kw_only=True)
class Job:
    programs: list[Program]
    tagged: bool
    grace: float
    inspect: bool
    timeout: float | None
    bind: bool


@dataclass
class Outcome:
    status: int = 0
    reason: str = ""
    reports: list[dict[str, Any]] = field(default_factory=list)


class Launcher:
    """Turns the agents' events, the time limit and the user's signals into orders and an `Outcome`."""

    def __init__(self, sites: list[Site], job: Job) -> None:
        self._sites = sites
        self._job = job
        self._size = sum(len(ranks) for site in sites for ranks in site.ranks)
        self._terminal = Terminal(job.tagged, alone=self._size == 1)
        self._ready: dict[Site, messages.Ready] = {}
        self._running: dict[int, tuple[Site, str]] = {}  # the site and node of each rank
        self._last_errors: dict[int, bytes] = {}
        self._barriers = Barriers(self._size)
        self._joins = Joins()
        self._deadline: asyncio.TimerHandle | None = None
        self._in_mpi = False  # some rank has called MPI_Init
        self._first_without_mpi = ""  # the first rank that exited without calling MPI_Init
        self._unreported = set(sites)  # `--status` still expects a report from these
        self._outcome = Outcome()
        self._blamed = False  # `_outcome` is final
        self._ending = False  # the ranks have been signalled to end
        self._interrupted = False
        self._over = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> Outcome:
        allow_many_files()
        self._catch_signals()
        self._set_deadline(START_TIME)
        self._tasks += [asyncio.create_task(self._follow(site)) for site in self._sites]
        await self._over.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await asyncio.gather(*(site.dismiss(CLEAN_UP_TIME) for site in self._sites))
        return self._outcome

    # Events from the agents.

    async def _follow(self, site: Site) -> None:
        try:
            async for event in site.events():
                await self._handle(site, event)
            stage = "lost contact with" if site in self._ready else "cannot start ranks on"
            self._fail(PROBLEM, f"{stage} {site.host}")
        except BrokenPipeError:
            self._fail(128 + signal.SIGPIPE, "")
        except Exception as error:  # whatever it is, the job must end, and not with status 0
            self._fail(PROBLEM, f"{site.host}: {error}")
        finally:
            self._forget(site)

    async def _handle(self, site: Site, event: messages.Event) -> None:
        where = f"{site.host}: " if site.host != HERE.name else ""
        match event:
            case messages.Ready():
                self._ready[site] = event
                if len(self._ready) == len(self._sites) and not self._ending:
                    self._start()
            case messages.Output(rank, stream, data):
                if stream == 2:
                    self._last_errors[rank] = (self._last_errors.get(rank, b"") + data)[-4096:]
                await self._terminal.write(rank, stream, data)
            case messages.Exited(rank, status, unfinalized, uninitialized):
                await self._terminal.finish(rank)
                self._exited(rank, status, unfinalized, uninitialized)
            case messages.InMpi():
                self._in_mpi = True
                self._check_barrier()
            case messages.InBarrier():
                if release := self._barriers.enter(event):
                    self._tell_all(release)
                self._check_barrier()
            case messages.Joining(rank, stage):
                self._joins.note(rank, stage)
                self._check_joins()
            case messages.Explained(text):
                await self._terminal.show(text)
                self._end(signal.SIGTERM)
            case messages.Aborted(rank, status) if rank in self._running:
                self._blame(rank, status or PROBLEM, f"{self._name(rank)} aborted the job with code {status}")
            case messages.Refused(rank, text) if rank in self._running:
                self._fail(PROBLEM, f"{self._name(rank)}: {text}")
            case messages.WantInput():
                self._tasks = [task for task in self._tasks if not task.done()]
                self._tasks.append(asyncio.create_task(self._feed(site)))
            case messages.Notice(text):
                await self._terminal.say(where + text)
            case messages.Failed(text, status):
                self._fail(status, where + text)
                self._forget(site)
            case messages.Inspected(statuses):
                self._outcome.reports += statuses
                self._forget(site)

    def _start(self) -> None:
        job, first = f"job-{secrets.token_hex(4)}", self._ready[self._sites[0]]
        master = ("127.0.0.1", first.master[1]) if len(self._sites) == 1 else first.master
        commands = [list(map(os.fsencode, program.command)) for program in self._job.programs]
        firsts = itertools.accumulate(program.size or 0 for program in self._job.programs[:-1])
        others = list(zip(firsts, commands[1:], strict=True))
        mapping = process_mapping([ranks for site in self._sites for ranks in site.ranks])
        start = messages.Start(
            commands[0], job, self._size, first.nodes[0], [], mapping, master, 0, others, self._job.bind
        )
        for number, site in enumerate(self._sites):  # only a job on a single site has several nodes there
            site.tell(replace(start, ranks=site.ranks, first_node=number))
            for node, ranks in zip(self._ready[site].nodes, site.ranks, strict=False):
                self._running |= dict.fromkeys(ranks, (site, node))
        self._set_deadline()

    async def _feed(self, site: Site) -> None:
        site.tell(messages.Input(await self._terminal.read()))

    def _check_barrier(self) -> None:
        # MPI_Init is a barrier too, but MPICH 5 waits for it in shared memory, where PMI does not see it.
        missing = self._barriers.missing() or (self._in_mpi and self._first_without_mpi)
        if missing:
            self._fail(PROBLEM, f"{missing} has exited, and other ranks wait for it in MPI")

    def _check_joins(self) -> None:
        if not self._ending and (missing := self._joins.missing()):
            self._fail(PROBLEM, f"{missing} has exited, and other ranks wait for it to join the job")

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._running[rank][1]}"

    def _blame(self, rank: int, status: int, reason: str) -> None:
        """End the job for a rank's failure, unless the failure may only be a consequence of another's."""
        # A failing rank closes its endpoint before it exits, so a peer that dies of `PeerLost` often exits
        # first. Blame that peer only if no other rank fails soon.
        if not LOST_A_PEER.search(self._last_errors.get(rank, b"")) or self._ending:
            self._fail(status, reason)
        elif not self._outcome.status:
            self._outcome = Outcome(status, reason)
            asyncio.get_running_loop().call_later(CAUSE_TIME, self._fail, status, reason)

    def _exited(self, rank: int, status: int, unfinalized: bool, uninitialized: bool) -> None:
        if rank not in self._running:
            return
        name = self._name(rank)
        del self._running[rank]
        if status > 0:
            errors = self._last_errors.get(rank, b"")
            lacks_mpi = not self._sites[0].prepare.mpi4py and LACKS_MPI.search(errors)
            fix = ". To run an mpi4py program with no MPI installed, add --mpi4py" if lacks_mpi else ""
            self._blame(rank, status, f"{name} exited with status {status}{fix}")
        elif status < 0:
            self._blame(rank, 128 - status, f"{name} was killed by {_signal_name(-status)}")
        elif unfinalized and self._running and not self._ending:
            self._blame(rank, PROBLEM, f"{name} exited without calling MPI_Finalize")
        elif not self._ending:
            self._barriers.exited(rank, name)
            if uninitialized:
                self._first_without_mpi = self._first_without_mpi or name
            self._check_barrier()
            self._joins.exited(rank, name)
            self._check_joins()
        if not self._running and self._job.inspect and not self._ending:
            self._tell_all(messages.Inspect())
        self._check_over()

    def _forget(self, site: Site) -> None:
        """Expect nothing more from a site."""
        self._running = {rank: entry for rank, entry in self._running.items() if entry[0] is not site}
        self._unreported.discard(site)
        self._check_over()

    def _check_over(self) -> None:
        if not self._running and (self._ending or not (self._job.inspect and self._unreported)):
            self._over.set()

    # Ending.

    def _set_deadline(self, least: float = 0.0) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        if self._job.timeout is not None:
            self._deadline = asyncio.get_running_loop().call_later(
                max(self._job.timeout, least), self._time_out
            )

    def _time_out(self) -> None:
        """Have an agent run `fabricctl why` while the ranks still wait, and then end them."""
        if (
            self._ending
            or self._outcome.status
            or (len(self._ready) == len(self._sites) and not self._running)
        ):
            return
        self._blamed = True
        self._outcome = Outcome(TIMED_OUT, f"the job was ended at its time limit of {self._job.timeout:g} s")
        if not self._running:
            late = next(site.host for site in self._sites if site not in self._ready)
            self._outcome.reason += f", before {late} was ready"
            self._ending = True
            self._over.set()
        else:
            site, _ = next(iter(self._running.values()))
            site.tell(messages.Explain())
            asyncio.get_running_loop().call_later(EXPLAIN_TIME, self._end, signal.SIGTERM)

    def _fail(self, status: int, reason: str) -> None:
        if not self._blamed and not self._over.is_set():
            self._blamed = True
            self._outcome = Outcome(status, reason)
        self._end(signal.SIGTERM)

    def _end(self, number: int) -> None:
        """Send every rank this signal, and SIGKILL after the grace time."""
        if not self._ending:
            self._ending = True
            self._tell_all(messages.Signal(number))
            self._tell_all(messages.Signal(signal.SIGCONT))
            asyncio.get_running_loop().call_later(self._job.grace, self._kill)

    def _kill(self) -> None:
        self._tell_all(messages.Signal(signal.SIGKILL))
        asyncio.get_running_loop().call_later(OUTPUT_TIME, self._give_up)

    def _give_up(self) -> None:
        self._fail(128 + signal.SIGKILL, "killed the job without waiting for its output")
        self._over.set()

    def _tell_all(self, order: messages.Order) -> None:
        for site in self._sites:
            site.tell(order)

    # Signals.

    def _catch_signals(self) -> None:
        loop = asyncio.get_running_loop()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in ENDING_SIGNALS:
            if not (number == signal.SIGHUP and under_nohup):
                loop.add_signal_handler(number, self._interrupt, number)
        for number in PASSING_SIGNALS:
            loop.add_signal_handler(number, self._tell_all, messages.Signal(number))
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)

    def _interrupt(self, number: int) -> None:
        if not self._running:
            self._fail(128 + number, f"ended by {_signal_name(number)}")
            self._over.set()
        elif self._interrupted:
            self._kill()
        self._interrupted = True
        self._end(number)

    def _suspend(self) -> None:
        self._tell_all(messages.Signal(signal.SIGSTOP))
        os.kill(os.getpid(), signal.SIGSTOP)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
