"""Compiles a schedule: runs it once on placeholders, and records its steps for the core to repeat in C.

A schedule cannot be compiled if it takes messages of unknown size, or if its reduction is Python code. Its
`Run` then drives it step by step. Either way it sends the same messages.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from fabric_core.native.memory import Memory, allocate
from nodefabric._collectives.schedule import Executor, Reduction, Schedule, Ticket
from nodefabric._collectives.team import CachedPlan, Run, Team
from nodefabric._libnf.core import (
    DO_COPY,
    DO_EXPECT,
    DO_NOTE,
    DO_RECEIVE,
    DO_REDUCE,
    DO_SEND,
    DO_WAIT,
    Contact,
    Reducer,
    Steps,
)

ALIGNMENT = 64  # of scratch memory
NOT_CACHED: Any = object()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unsized(Exception):
    """The schedule takes a message of any size."""


class Transfer(NamedTuple):
    number: int
    peer: Contact
    buffer: Memory | None  # of a receive


class Recorder(Executor):
    """An executor that only records the steps. Its spans are placeholders, which hold no bytes."""

    def __init__(self, team: Team) -> None:
        self.layout = team.layout
        self.steps: list[tuple[int, Contact | None, int, int, Memory | None, Memory | None]] = []
        self.scratch = 0
        self.reducer: Reducer | None = None
        self._contacts = team.contacts
        self._started = 0
        self._unawaited: dict[int, Transfer] = {}

    def follow(self, schedule: Schedule[Result]) -> Result:
        while True:
            try:
                self._wait(next(schedule))
            except StopIteration as end:
                self._wait(None)
                result: Result = end.value
                return result

    def _wait(self, ticket: Transfer | None) -> None:
        for number, peer, _ in list(self._unawaited.values()) if ticket is None else [ticket]:
            if self._unawaited.pop(number, None):
                self.steps.append((DO_WAIT, peer, number, 0, None, None))

    def _start(self, action: int, rank: int, size: int, data: Memory | None, buffer: Memory | None) -> Ticket:
        transfer = self._unawaited[self._started] = Transfer(self._started, self._contacts[rank], buffer)
        self.steps.append((action, transfer.peer, transfer.number, size, data, buffer))
        self._started += 1
        return transfer

    def send(self, rank: int, data: Memory) -> Ticket:
        return self._start(DO_SEND, rank, data.size, data, None)

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        if buffer is None:
            raise Unsized
        return self._start(DO_RECEIVE, rank, buffer.size, None, buffer)

    def payload(self, ticket: Ticket) -> Memory:
        buffer: Memory = ticket.buffer
        return buffer

    def new_buffer(self, size: int) -> Memory:
        start = self.scratch + -self.scratch % ALIGNMENT
        self.scratch = start + size
        return Steps.placeholder(0, self.scratch).part(start, size)

    def copy(self, data: Memory, target: Memory) -> None:
        if data.size and data.address() != target.address():
            self.steps.append((DO_COPY, None, 0, data.size, data, target))

    def note(self, size: int, notice: Memory) -> None:
        self.steps.append((DO_NOTE, None, size, notice.size, None, notice))

    def expect(self, size: int, notice: Memory) -> None:
        self.steps.append((DO_EXPECT, None, size, notice.size, notice, None))

    def combine(self, reduction: Reduction, left: Memory, right: Memory) -> Memory:
        if reduction.reducer is None or left.size != right.size:
            return reduction.apply(left, right)  # allgather's `join` records copies; unequal sizes raise
        self.reducer = reduction.reducer
        self.steps.append((DO_REDUCE, None, 0, right.size, left, right))
        return right


class Compiled(Generic[Arguments, Result]):
    """Decorates a schedule whose steps depend on the sizes of its spans, and not on their bytes.

    The schedule returns None or a span. Its arguments are spans, hashable values, or sequences of either.
    """

    def __init__(self, pattern: Callable[Concatenate[Executor, Arguments], Schedule[Result]]) -> None:
        self._pattern: Callable[..., Schedule[Any]] = pattern
        self.__doc__ = pattern.__doc__

    def __call__(
        self, executor: Executor, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Schedule[Result]:
        if isinstance(executor, Run):
            return self._run(executor, args, kwargs)
        return self._pattern(executor, *args, **kwargs)

    def _run(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Schedule[Any]:
        buffers: list[Memory] = []
        key = self._key(args, kwargs, buffers)
        plan = None if key is None else run.team.cached_plans.get(key, NOT_CACHED)
        if plan is NOT_CACHED:
            plan = self._trace(run.team, args, kwargs, buffers)
            run.team.cache(key, plan)
        if plan is None:
            return (yield from self._pattern(run, *args, **kwargs))
        if plan.extra is not None:
            buffers.append(allocate(plan.extra))
        yield run.launch(key, plan, buffers)
        return None if plan.result is None else buffers[plan.result]

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], buffers: list[Memory]) -> Hashable:
        """All that the steps depend on, or None if the reduction is Python code. Fills in `buffers`."""
        shapes: list[Hashable] = [self, *kwargs]
        for argument in (*args, *kwargs.values()):
            if type(argument) is Reduction and argument.reducer is None:
                return None
            shapes.append(_shape(argument, buffers))
        return (*shapes, _is_in_place(buffers))

    def _trace(
        self, team: Team, args: tuple[Any, ...], kwargs: dict[str, Any], buffers: list[Memory]
    ) -> CachedPlan | None:
        numbers = list(range(1, 1 + len(buffers)))  # buffer 0 is the scratch memory
        if _is_in_place(buffers):
            numbers[1] = numbers[0]
        spans = list(map(Steps.placeholder, numbers, [buffer.size for buffer in buffers]))
        recorder, unused = Recorder(team), iter(spans)
        args = tuple(_stand_in(argument, unused) for argument in args)
        kwargs = {name: _stand_in(argument, unused) for name, argument in kwargs.items()}
        try:
            result = recorder.follow(self._pattern(recorder, *args, **kwargs))
        except Unsized:
            return None
        extra = None
        if result is not None and result not in spans:
            extra = result.size
            spans.append(Steps.placeholder(1 + len(spans), extra))
            result = recorder.deliver(result, spans[-1])
        sizes = [recorder.scratch, *(span.size for span in spans)]
        steps = Steps(team.core, recorder.steps, sizes, recorder.reducer)
        return CachedPlan(steps, None if result is None else spans.index(result), extra)


def _is_in_place(buffers: list[Memory]) -> bool:
    """Whether the source is the target. That is the only overlap that an algorithm looks for."""
    return len(buffers) > 1 and buffers[0].address() == buffers[1].address()


def _shape(argument: Any, buffers: list[Memory]) -> Hashable:
    """The argument's part of the cache key. Its spans are added to `buffers`."""
    if type(argument) is Memory:
        buffers.append(argument)
        return Memory, argument.size
    if isinstance(argument, list | tuple):
        return tuple([_shape(item, buffers) for item in argument])
    shape: Hashable = argument
    return shape


def _stand_in(argument: Any, placeholders: Iterator[Memory]) -> Any:
    if type(argument) is Memory:
        return next(placeholders)
    if isinstance(argument, list | tuple):
        return [_stand_in(item, placeholders) for item in argument]
    return argument
