"""What a process of MPICH, Open MPI or Intel MPI did between the two looks."""

import re
from dataclasses import dataclass, field
from typing import Final

from fabric_core.waits import Call, Process, SourceLine, Stack, Wait
from fabricctl.common import bytes_text
from fabricctl.hangs.phrases import is_programs_own
from fabricctl.hangs.sites import UNNAMED, Site, Sites, python_line, python_stack

BUSY: Final = 0.02  # the fraction of a core above which a process counts as computing
BUSY_BESIDE_POLLS: Final = 0.1  # higher, since the time that its polls take is only an estimate
BUSY_BESIDE_NAPS: Final = 0.25  # higher still for a process that wakes often, as Open MPI does in MPI_Init
LEAST_IO: Final = 1024  # bytes
ANSWER_TIME: Final = 0.5  # seconds that a look may add to the interval

TESTS: Final = re.compile(r"MPI_(Test\w*|Im?probe|Request_get_status\w*|Win_test|Parrived)")
# The kinds of pending operation that a call may wait for. A call that matches neither these nor
# `ANY_OPERATION` is collective or one-sided.
OWN_OPERATIONS: Final = {
    re.compile(r"MPI_(Recv|Mrecv)"): ("receive",),
    re.compile(r"MPI_([SRB]send|Send)"): ("send",),
    re.compile(r"MPI_Sendrecv\w*"): ("receive", "send"),
    re.compile(r"MPI_(Probe|Mprobe)"): ("probe",),
}
ANY_OPERATION: Final = re.compile(rf"MPI_(Wait\w*|Buffer_\w+)|{TESTS.pattern}|{UNNAMED}")

COMPUTING: Final = "is computing"
# The words for each `Process.activity`. A thread that does not poll may still be inside MPI, so none of them
# claims that it is outside.
AT_WORK: Final = {
    "run": COMPUTING,
    "sleep": "is asleep, or in a system call with a time-out",
    "disk": "is waiting for a file system",
    "child": "is waiting for a child process",
}
BLOCKED: Final = {
    "launcher": "is waiting for the launcher, as MPI_Init and MPI_Finalize do",
    "input": "is blocked reading a terminal, pipe or socket",
    "output": "is blocked writing to a terminal, pipe or socket",
    "file lock": "is waiting for a file lock",
    "thread": "is waiting for a lock or another thread",
    "blocked": "is blocked in a system call",
}
CALLING: Final = "is making MPI calls"
FILES: Final = "is reading or writing files"
UNSEEN: Final = "shows no MPI call"


@dataclass(frozen=True)
class OngoingCall:
    """A thread that has been in one MPI call, or has kept testing, since the first look."""

    site: Site
    main: bool
    age: float  # a lower bound, in seconds
    proven: bool  # the call has not returned; otherwise the thread was only seen at the same line twice


@dataclass
class Rank:
    """The verdict on one process of a real MPI library."""

    ongoing: list[OngoingCall] = field(default_factory=list)
    state: str = ""  # what it does, or "" if it only waits
    at_work: bool = False
    io_rate: float = 0.0  # bytes a second
    other_threads: bool = False  # other threads are at work, beside those that wait
    frame: SourceLine | None = None
    stacks: list[Stack] = field(default_factory=list)
    shares_memory: bool = False
    connected: bool = False

    @property
    def main_in_call(self) -> bool:
        return any(entered.main for entered in self.ongoing)

    @property
    def detail(self) -> str:
        return f" ({bytes_text(self.io_rate)}/s)" if self.state == FILES else ""


def is_collective(call: str) -> bool:
    return not any(pattern.fullmatch(call) for pattern in (*OWN_OPERATIONS, ANY_OPERATION))


def observe(uid: int, before: Process, now: Process, work: float, interval: float, sites: Sites) -> Rank:
    """Judge a process from two reports. `work` is its processor time between them, less that of its polls."""
    rank = Rank(shares_memory=now.shares_memory, connected=now.connected)
    earlier = {call.thread: sites.of(uid, call) for call in before.calls}
    stacks: dict[int, Stack] = {}  # by thread, with 0 for the main one
    calling = False
    for call in sorted(now.calls, key=lambda call: not call.main):
        site = sites.of(uid, call)
        entered = _ongoing_call(call, site, earlier.get(call.thread), interval)
        if site.call and (entered or call.seen <= interval + ANSWER_TIME):
            name = "main thread" if call.main else "another thread"
            stacks[0 if call.main else call.thread] = Stack(name, (*site.stack, SourceLine("", 0, site.call)))
            rank.ongoing += [entered] if entered else []
            calling |= entered is None
    if not rank.main_in_call and (python := python_stack(now.python)):
        rank.frame, stacks[0] = python_line(python), Stack("main thread", python)
    rank.stacks = list(stacks.values())
    rank.io_rate = (now.io - before.io) / interval if now.activity != "poll" else 0
    if rank.ongoing:
        rank.frame = rank.ongoing[0].site.frame
        _judge_waiting(rank, before, now, work, interval, calling)
    else:
        _judge_free(rank, before, now, work, interval, calling)
    return rank


def _main_work(rank: Rank, now: Process, interval: float) -> str:
    return FILES if rank.io_rate * interval >= LEAST_IO else AT_WORK.get(now.activity, "")


def _judge_waiting(
    rank: Rank, before: Process, now: Process, work: float, interval: float, calling: bool
) -> None:
    """Judge a rank that is in an MPI call. It may be at work there, as in MPI-IO, or on other threads."""
    earlier = {call.thread: call.cpu for call in before.calls}
    used, busy = now.cpu - before.cpu, BUSY_BESIDE_POLLS * interval
    # A thread that was not in the first report may have used all of the process's time.
    polling = sum(call.cpu - earlier[call.thread] if call.thread in earlier else used for call in now.calls)
    main = _main_work(rank, now, interval)
    rank.other_threads = used - polling > busy or (bool(main) and not rank.main_in_call)
    if rank.main_in_call and main in (FILES, AT_WORK["disk"]):
        rank.state = main
    elif min(work, polling) > busy:
        rank.state = COMPUTING
    elif calling:
        rank.state = CALLING
    rank.at_work = bool(rank.state)


def _judge_free(
    rank: Rank, before: Process, now: Process, work: float, interval: float, calling: bool
) -> None:
    main = _main_work(rank, now, interval)
    rank.at_work = True
    busy = (BUSY_BESIDE_NAPS if now.activity == "sleep" else BUSY) * interval
    if main != FILES and min(work, now.cpu - before.cpu) > busy:
        rank.state = COMPUTING
    elif main != FILES and calling:
        rank.state = CALLING
    elif main:
        rank.state = main
    else:
        rank.state = BLOCKED.get(now.activity, UNSEEN)
        rank.at_work = now.activity not in BLOCKED or (now.activity, now.io) != (before.activity, before.io)


def _ongoing_call(call: Call, site: Site, before: Site | None, interval: float) -> OngoingCall | None:
    recent = before is not None and call.seen <= interval + ANSWER_TIME
    if TESTS.fullmatch(site.call):
        return (
            OngoingCall(site, call.main, interval, False)
            if recent and before and TESTS.fullmatch(before.call)
            else None
        )
    if call.age is None:
        return OngoingCall(site, call.main, interval, False) if recent and site == before else None
    return OngoingCall(site, call.main, call.age, True) if call.age >= interval / 2 else None


def mark_blocked(rank: Rank, waits: list[Wait]) -> None:
    """Mark the operations that the rank's calls may wait for. Only the call's name narrows them down."""
    for wait in waits:
        wait.blocked = False
    for entered in reversed(rank.ongoing):
        for wait in awaited_by(entered.site.call, waits):
            wait.blocked, wait.frame = True, entered.site.frame


def awaited_by(call: str, waits: list[Wait]) -> list[Wait]:
    if ANY_OPERATION.fullmatch(call):
        return waits
    for pattern, kinds in OWN_OPERATIONS.items():
        if pattern.fullmatch(call):  # a blocking call's own operation is the one that was started last
            own = [[w for w in waits if w.kind == kind and is_programs_own(w)] for kind in kinds]
            return [min(alike, key=lambda wait: wait.age) for alike in own if alike]
    return [wait for wait in waits if not is_programs_own(wait)]
