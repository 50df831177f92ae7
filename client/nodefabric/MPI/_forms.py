"""The blocking, non-blocking and persistent forms of a collective, all made from one definition.

A definition reads its arguments, raising if they are wrong, and returns what makes its schedule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from nodefabric._collectives.team import Plan, Team
from nodefabric.MPI._channel import Channel
from nodefabric.MPI._info import Info
from nodefabric.MPI._operations import Operation, Persistent
from nodefabric.MPI._point_to_point import PointToPoint
from nodefabric.MPI._request import Prequest, Request

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Definition: TypeAlias = Callable[Concatenate[Channel, Arguments], Plan[Result]]
Method: TypeAlias = Callable[Concatenate[PointToPoint, Arguments], Result]


def complete(channel: Channel, name: str, plan: Plan[Result]) -> Result:
    result: Result = channel.complete(name, plan).result
    return result


def _start(channel: Channel, team: Team, name: str, plan: Plan[object]) -> Operation:
    run = team.begin(name)
    return Operation(channel, run.start(plan(run)))


def blocking(definition: Definition[Arguments, Result]) -> Method[Arguments, Result]:
    name = definition.__name__

    @functools.wraps(definition)
    def method(self: PointToPoint, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        channel = self._live.check()
        return complete(channel, name, definition(channel, *args, **kwargs))

    return method


def forms(
    definition: Definition[Arguments, None],
) -> tuple[Method[Arguments, None], Method[Arguments, Request], Callable[..., Prequest]]:
    """`Name`, `Iname` and `Name_init`."""
    name = definition.__name__

    @functools.wraps(definition, assigned=["__doc__"])
    def immediate(self: PointToPoint, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Request:
        channel = self._channel
        return Request._of(
            _start(channel, channel.team, f"I{name.lower()}", definition(channel, *args, **kwargs))
        )

    def persistent(self: PointToPoint, /, *args: Any, info: Info | None = None, **kwargs: Any) -> Prequest:
        channel = self._channel
        plan = definition(channel, *(args[:-1] if args and isinstance(args[-1], Info) else args), **kwargs)
        # Ranks may start persistent collectives in different orders, so each counts in its own context.
        team = channel.twin(f"{name}_init").team
        return Prequest._of(Persistent(channel, lambda: _start(channel, team, name, plan)))

    return blocking(definition), immediate, persistent
