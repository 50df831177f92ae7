"""The communicators and torch groups of this process, by context, for `fabricctl why` to name them.

Each has four contexts to itself, from a multiple of four. The first four are the SDK's.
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
    context: int  # of its collectives


class Entry(NamedTuple):
    team: Team
    rank: int  # this process's
    origin: SourceLine | None  # the line that made it


_known: dict[ref[Team], tuple[int, SourceLine | None]] = {}


def register(team: Team, rank: int) -> None:
    _known[ref(team, _known.pop)] = rank, own_frame(thread_frames(sys._getframe().f_back))


def teams_of(core: Core) -> dict[int, Entry]:
    """By `context // 4`, oldest first."""
    return {
        team.context // 4: Entry(team, *details)
        for reference, details in _known.copy().items()
        if (team := reference()) is not None and team.core is core
    }
