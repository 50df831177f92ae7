"""Has contenders take turns, so that the machine's drift touches all alike."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from benchmarks.kit.report import Rounds

Name = TypeVar("Name")


def take_turns(runs: Mapping[Name, Callable[[], float]], rounds: int, warm_up: int = 1) -> dict[Name, Rounds]:
    """What each returned in each round, after `warm_up` rounds that do not count."""
    taken = [{name: run() for name, run in runs.items()} for _ in range(warm_up + rounds)]
    return {name: [each[name] for each in taken[warm_up:]] for name in runs}
