# compile: cython
"""Runs schedules on an endpoint's core, as blocking or as non-blocking collectives."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, Final, TypeAlias

from fabric_core.limits import MILLISECOND, SECOND
from fabric_core.native.memory import Memory
from fabric_core.native.system import clock
from nodefabric._collectives.layout import Layout
from nodefabric._collectives.schedule import Executor, Result, Schedule, Ticket
from nodefabric._collectives.spans import ReportedMismatch, SizeMismatch
from nodefabric._diagnostics.teams import register
from nodefabric._errors import Cancelled, FabricError, PeerLost, Truncated
from nodefabric._libnf.core import CUSTOM, Contact, Core, Request, Steps

ALARM_DELAY: Final = 50 * MILLISECOND  # how long a blocking, unguarded collective waits before it listens
MAX_CACHED_PLANS: Final = 128  # of one team


class CachedPlan:
    """A schedule that `tracing` has compiled for buffers of certain sizes."""

    def __init__(self, steps: Steps, result: int | None, extra: int | None) -> None:
        self.steps = steps
        self.result = result  # the index of the buffer that the schedule returns
        self.extra = extra  # the size of one more buffer, for a result that the caller gave no buffer for


class Team:
    """Ranks that start the same collectives in the same order. Their messages use `context`.

    A rank whose collective fails sends the others an *alarm* on `context + 1`, since they might otherwise
    wait for it for ever. In a *guarded* team, any failure sends an alarm, and every collective listens.

    MPI's teams are unguarded, because a lost rank ends the whole job anyway. Only a size mismatch sends an
    alarm there, and a blocking collective starts to listen only after `ALARM_DELAY`.
    """

    __weakref__: object

    def __init__(
        self,
        core: Core,
        contacts: list[Contact],
        rank: int,
        context: int,
        name: str,
        guarded: bool = True,
    ) -> None:
        self.core = core
        self.contacts = contacts
        self.layout: Layout = Layout.of([contact.address.partition("/")[0] for contact in contacts], rank)
        self.context = context
        self.name = name
        self.guarded = guarded
        self.sequence = 0
        self._running: list[int] = []  # the tags of the collectives under way, in rising order
        # By a key that describes the call. None marks a schedule that cannot be compiled.
        self.cached_plans: dict[Hashable, CachedPlan | None] = {}
        register(self, rank)

    def cache(self, key: Hashable, plan: CachedPlan | None) -> None:
        if len(self.cached_plans) >= MAX_CACHED_PLANS:
            self.cached_plans.clear()
        self.cached_plans[key] = plan

    def begin(self, name: str) -> Run:
        """Take the next sequence number. It tags the messages, so that collectives can overlap."""
        self.sequence += 1
        if self.guarded:
            self._running.append(self.sequence)
        return Run(self, self.sequence, f"{name} #{self.sequence} on {self.name}")

    def open(self, run: Run) -> None:
        """An unguarded run counts only from here, since MPI also takes numbers just to derive contexts."""
        if not self.guarded:
            self._running.append(run.tag)

    def end(self, run: Run, failed: bool = False) -> None:
        """Have the core discard late messages of ended runs, which would use up their senders' budgets."""
        if run.tag not in self._running:
            return
        self._running.remove(run.tag)
        if not (self.guarded or failed):
            return
        below: int = self._running[0] if self._running else self.sequence + 1
        self.core.retire(self.context, below)
        self.core.retire(self.context + 1, below)

    def complete(self, name: str, plan: CachedPlan, buffers: list[Memory]) -> None:
        """Run a cached plan to its end, making a `Run` only if it is slow or fails. For unguarded teams."""
        self.sequence += 1
        tag: int = self.sequence
        request = self.core.run(plan.steps, buffers, tag, self.context)
        if not request.finished:
            try:
                request.label = f"{name} #{tag} on {self.name}"
                self.core.wait_until(request, clock() + ALARM_DELAY)
            except BaseException:
                self.core.abandon(request)
                raise
        if not request.succeeded:
            run = Run(self, tag, f"{name} #{tag} on {self.name}")
            run.complete(_await(run._track(request)))


class Run(Executor):
    """One collective on one rank: it drives the schedule, and is that schedule's executor."""

    def __init__(self, team: Team, tag: int, label: str) -> None:
        self.team = team
        self.layout = team.layout
        self._plan_key: Hashable = None  # of the last cached plan that was launched
        self._plan_spans: list[tuple[int, int]] = []  # the address and size of each of that plan's buffers
        self.tag = tag
        self.label = label
        self.result: Any = None
        self._schedule: Any = None
        self._posted: list[Request] = []
        self._awaited: list[Request] = []  # in reverse order, so that `pop` gives the next
        self._ended = False
        self._alarm: Request | None = None
        self._whole: Request | None = None  # stands for the entire run, if it is non-blocking
        self._working = False
        self._run_again = False
        self._error: BaseException | None = None

    def send(self, rank: int, data: Memory) -> Ticket:
        team = self.team
        return self._track(team.core.send(team.contacts[rank], data, self.tag, team.context, False))

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        team = self.team
        return self._track(team.core.receive(team.contacts[rank], self.tag, team.context, buffer))

    def launch(self, key: Hashable, plan: CachedPlan, buffers: list[Memory]) -> Ticket:
        """Start the plan that is cached under `key`."""
        self._plan_key, self._plan_spans = key, _spans_of(buffers)
        return self._track(self.team.core.run(plan.steps, buffers, self.tag, self.team.context))

    def rekey_plan(self, key: Hashable, buffers: list[Memory]) -> None:
        """If a cached plan ran directly on `buffers`, move it to `key`, which the caller can make faster."""
        if self._plan_key is not None and self._plan_spans == _spans_of(buffers):
            plan = self.team.cached_plans.pop(self._plan_key, None)
            if plan is not None:
                self.team.cache(key, plan)

    def payload(self, ticket: Ticket) -> Memory:
        request: Request = ticket
        if request.memory is not None:
            return request.memory
        buffer: Memory = request.buffer  # type: ignore[assignment]
        return buffer

    def _track(self, request: Request) -> Request:
        if request is not self.team.core.sent:
            request.label = self.label
            self._posted.append(request)
        return request

    def complete(self, schedule: Schedule[Any], timeout: float | None = None) -> Any:
        """Run the schedule on this thread, and return its result."""
        deadline = None if timeout is None else monotonic() + timeout
        self._open(schedule)
        try:
            while (request := self._advance()) is not None:
                left = None if deadline is None else max(deadline - monotonic(), 0.0)
                if not self._wait(request, left):
                    raise TimeoutError(
                        f"{self.label} timed out after {timeout} s, waiting for {_address(request)}"
                    )
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)
        return self.result

    def _wait(self, request: Request, timeout: float | None) -> bool:
        if self._alarm is not None:
            return self.team.core.wait_any([request, self._alarm], timeout) is not None
        if not self.team.core.wait(request, ALARM_DELAY / SECOND):
            self._listen()
        return True

    def start(self, schedule: Schedule[Any]) -> Request:
        """Run the schedule wherever progress is made. Once the request has finished, `result` is set."""
        whole = self._whole = self.team.core.begin(CUSTOM, None, self.label)
        self._open(schedule)
        alarm = self._listen()
        self._resume(None)
        self.team.core.on_done(alarm, self._resume)
        return whole

    def abandon(self, error: BaseException) -> None:
        """Fail a started collective, unless it has finished. Its buffers stay in use until it finishes."""
        self._error = error
        self._resume(None)

    def _resume(self, finished: Request | None) -> None:
        """Any thread may call this. If another is advancing the run already, that thread runs again."""
        self._run_again = True
        if self._working:
            return
        self._working = True
        try:
            while self._run_again and self._schedule is not None:
                self._run_again = False
                self._work()
        finally:
            self._working = False

    def _work(self) -> None:
        if self._error is not None:
            self._close(self._error)
            return
        try:
            request = self._advance()
        except BaseException as error:
            self._close(error)
            if not isinstance(error, Exception):
                raise
        else:
            if request is None:
                self._close(None)
            else:
                self.team.core.on_done(request, self._resume)

    def _open(self, schedule: Any) -> None:
        self._schedule = schedule
        self.team.open(self)
        if self.team.guarded:
            self._listen()

    def _listen(self) -> Request:
        if self._alarm is None:
            self._alarm = self.team.core.receive(None, self.tag, self.team.context + 1, None)
            self._alarm.label = f"watch over {self.label}"
        return self._alarm

    def _advance(self) -> Request | None:
        """Run the schedule until it must wait. Returns the request to wait for, or None at the end."""
        request: Request
        while True:
            while self._awaited:
                request = self._awaited[-1]
                if not request.finished:
                    self._heed_alarm()
                    return request
                if isinstance(request.error, PeerLost):  # the lost rank may have sent an alarm with the cause
                    self._listen()
                    self._heed_alarm()
                self._check(self._awaited.pop())
            if self._ended:
                return None
            try:
                ticket = next(self._schedule)
            except StopIteration as end:
                self.result, self._ended, ticket = end.value, True, None
            if ticket is None:
                self._awaited, self._posted = self._posted[::-1], []
            else:
                self._awaited.append(ticket)

    def _check(self, request: Request) -> None:
        if not request.succeeded or request.cancelled:
            _raise_failure(request, self.label)
        if request.buffer is not None and request.size != request.capacity:
            raise SizeMismatch(request.size, request.capacity)

    def _heed_alarm(self) -> None:
        alarm = self._alarm
        if alarm is None or not alarm.finished:
            return
        self._check(alarm)
        lost, _, reason = str(alarm.data, "utf-8").partition(" ")
        text = f"{self.label} failed on {_address(alarm)}: {reason}"
        if not self.team.guarded:
            raise ReportedMismatch(text)
        raise PeerLost(text, lost) if lost else FabricError(text)

    def _close(self, error: BaseException | None) -> None:
        core = self.team.core
        self._schedule = None
        self._awaited = [] if error is None else self._posted + self._awaited
        self._posted = []
        for request in self._awaited:
            core.release(request)
        if self._alarm is None or not self._alarm.finished:
            if self._alarm is not None:
                core.cancel(self._alarm)
            if error is not None and (self.team.guarded or isinstance(error, SizeMismatch)):
                self._raise_alarm(error)
        self.team.end(self, error is not None)
        self._error = error
        self._finish(None)

    def _finish(self, finished: Request | None) -> None:
        """Finish once the daemon has released every buffer. A non-blocking run must not block for that."""
        while self._awaited:
            request = self._awaited.pop()
            if self._whole is None:
                self.team.core.wait(request, None)
            elif not request.finished:
                self.team.core.on_done(request, self._finish)
                return
        if self._whole is not None:
            self.team.core.finish(self._whole, self._error)

    def _raise_alarm(self, error: BaseException) -> None:
        team = self.team
        lost = error.address if isinstance(error, PeerLost) else ""
        note = f"{lost} {str(error) or type(error).__name__}".encode()
        for rank, contact in enumerate(team.contacts):
            if rank != self.layout.rank:
                try:
                    team.core.send(contact, note, self.tag, team.context + 1, False).seen = True
                except FabricError:
                    return  # the endpoint is closed, which the others will see


Plan: TypeAlias = Callable[[Run], Schedule[Result]]  # makes the schedule of a call with checked arguments


def _spans_of(buffers: list[Memory]) -> list[tuple[int, int]]:
    return [(buffer.address() if buffer.size else 0, buffer.size) for buffer in buffers]


def _await(request: Request) -> Schedule[None]:
    yield request


def _raise_failure(request: Request, label: str) -> None:
    request.seen = True
    if isinstance(request.error, Truncated):
        raise SizeMismatch(request.size, request.capacity)
    raise request.error or Cancelled(f"{label} was cut short, as the endpoint closed")


def _address(request: Request) -> str:
    return "" if request.contact is None else request.contact.address
