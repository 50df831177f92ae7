"""A registry of this process's communicators and torch groups, so that `fabricctl why` can name them.

Each team owns four consecutive contexts, starting at a multiple of four. Contexts 0 to 3 are the SDK's.
"""

from __future__ import annotations

import sys
from typing import NamedTuple, Protocol
from weakref import ref

from fabric_core.waits import SourceLine
from nodefabric._diagnostics.stacks import own_frame, thread_frames
from nodefabric._libnf.core import Contact, Core


class Team(Protocol):
    core: Core
    name: str
    contacts: list[Contact]
    context: int  # the context of its collectives


class Entry(NamedTuple):
    team: Team
    rank: int  # this process's rank in the team
    origin: SourceLine | None  # the line of the program that made the team


_known: dict[ref[Team], tuple[int, SourceLine | None]] = {}


def register(team: Team, rank: int) -> None:
    _known[ref(team, _known.pop)] = rank, own_frame(thread_frames(sys._getframe().f_back))


def teams_of(core: Core) -> dict[int, Entry]:
    """The teams that use `core`, oldest first, keyed by `context // 4`."""
    return {
        team.context // 4: Entry(team, *details)
        for reference, details in _known.copy().items()
        if (team := reference()) is not None and team.core is core
    }
