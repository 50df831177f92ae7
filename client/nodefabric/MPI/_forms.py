"""The blocking, non-blocking and persistent forms of a collective, all made from one definition.

A definition checks its arguments, and returns a `Plan`: a function that makes the schedule for one run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from nodefabric._collectives.team import Plan, Team
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._info import Info
from nodefabric.MPI._operations import Operation, Persistent
from nodefabric.MPI._point_to_point import PointToPoint
from nodefabric.MPI._request import Prequest, Request

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Definition: TypeAlias = Callable[Concatenate[Communicator, Arguments], Plan[Result]]
Method: TypeAlias = Callable[Concatenate[PointToPoint, Arguments], Result]


def complete(communicator: Communicator, name: str, plan: Plan[Result]) -> Result:
    result: Result = communicator.complete(name, plan).result
    return result


def _start(communicator: Communicator, team: Team, name: str, plan: Plan[object]) -> Operation:
    run = team.begin(name)
    return Operation(communicator, run.start(plan(run)))


def blocking(definition: Definition[Arguments, Result]) -> Method[Arguments, Result]:
    name = definition.__name__

    @functools.wraps(definition)
    def method(self: PointToPoint, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        communicator = self._live.check()
        return complete(communicator, name, definition(communicator, *args, **kwargs))

    return method


def forms(
    definition: Definition[Arguments, None],
) -> tuple[Method[Arguments, None], Method[Arguments, Request], Callable[..., Prequest]]:
    """The three methods for a definition, such as `Bcast`, `Ibcast` and `Bcast_init`."""
    name = definition.__name__

    @functools.wraps(definition, assigned=["__doc__"])
    def immediate(self: PointToPoint, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Request:
        communicator = self._communicator
        return Request._of(
            _start(
                communicator, communicator.team, f"I{name.lower()}", definition(communicator, *args, **kwargs)
            )
        )

    def persistent(self: PointToPoint, /, *args: Any, info: Info | None = None, **kwargs: Any) -> Prequest:
        communicator = self._communicator
        plan = definition(
            communicator, *(args[:-1] if args and isinstance(args[-1], Info) else args), **kwargs
        )
        # Ranks may start persistent collectives in different orders, so each gets a context of its own.
        team = communicator.twin(f"{name}_init").team
        return Prequest._of(Persistent(communicator, lambda: _start(communicator, team, name, plan)))

    return blocking(definition), immediate, persistent
