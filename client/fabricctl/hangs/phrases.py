"""Words for ranks, communicators, waits and lines, which stay short however many there are."""

import re
from collections.abc import Iterable, Sized
from itertools import groupby
from pathlib import PurePath
from typing import Final, NamedTuple

from fabric_core.waits import SourceLine, Wait

SPELLED_OUT: Final = 4


def _few(items: list[str], what: str) -> str:
    more = len(items) - SPELLED_OUT
    return ", ".join(items[:SPELLED_OUT]) + (f" and {more} more{what}" if more > 0 else "")


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 7`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])]
    return _few([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], " runs")


def addresses(many: Iterable[str]) -> str:
    """A few addresses in full, or many by their numbers: `job.[0-999] on 16 nodes`."""
    distinct = sorted(set(many), key=lambda address: (len(address), address))
    if len(distinct) <= SPELLED_OUT:
        return ", ".join(distinct)
    numbered: dict[str, dict[str, int]] = {}
    others = []
    for address in distinct:
        if match := re.fullmatch(r"[^/]*/(.*?)(0|[1-9]\d*)", address):
            numbered.setdefault(match[1], {})[address] = int(match[2])
        else:
            others.append(address)
    stems = [
        f"{stem}[{ranges(members.values())}]" if len(members) > 1 else next(iter(members))
        for stem, members in numbered.items()
    ]
    return f"{_few(stems + others, '')} on {_nodes(distinct)}"


def node_of(address: str) -> str:
    return address.partition("/")[0]


def _nodes(many: Iterable[str]) -> str:
    nodes = sorted(set(map(node_of, many)))
    return ", ".join(nodes) if len(nodes) <= SPELLED_OUT else f"{len(nodes)} nodes"


def have(subjects: Sized) -> str:
    return "has" if len(subjects) == 1 else "have"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def at_least(seconds: float) -> str:
    """A duration that is rounded down."""
    return duration(int(seconds)) if seconds >= 1 else f"{int(seconds * 10) / 10:g} s"


def line(frame: SourceLine) -> str:
    """`solver.py:3`, or `package/__init__.py:3`, or without debug information `halo (solver+0x11c4)`."""
    path = PurePath(frame.file)
    if frame.offset:
        code = f"{path.name}+{frame.offset:#x}"
        return f"{frame.function} ({code})" if frame.function else code
    return f"{'/'.join(path.parts[-2:]) if path.name.startswith('__') else path.name}:{frame.line}"


def at(frame: SourceLine | None) -> str:
    return f" at {line(frame)}" if frame else ""


def communicator_of(context: int) -> str:
    """The name that a context implies. A client gives none for a communicator that it has freed."""
    if context >> 62:
        return "" if context % 4 else f"communicator {context >> 2 & 0xFFFFFF:06x}"
    if context >> 61:
        return f"torch group {context >> 2 & 0xFFFFFF:06x}" if context % 4 == 3 else ""
    return {8: "MPI_COMM_WORLD", 12: "MPI_COMM_SELF", 66: "Dask", 67: "Dask"}.get(context, "")


def collective_of(wait: Wait) -> str:
    """The collective that a wait is part of, such as `Allreduce #4`, or "".

    The communicator is left out, since each rank may have its own name for it.
    """
    match = re.match(r"(.+? #\d+|a collective) on ", wait.label)
    return match[1] if match else ""


def is_programs_own(wait: Wait) -> bool:
    """Whether the program itself, and not a collective, chose the operation's peer and tag."""
    return not wait.label or (bool(wait.communicator) and not collective_of(wait))


class Place(NamedTuple):
    job: str
    rank: int


class Names:
    """Calls the endpoints of a job by their ranks, and others by their addresses."""

    def __init__(self) -> None:
        self.jobs: set[str] = set()
        self.places: dict[str, Place] = {}

    def learn(self, address: str, job: str, size: int, rank: int | None) -> None:
        self.jobs.add(job)
        if rank is None and size and (number := address.rpartition(".")[2]).isdecimal():
            rank = int(number)
        if rank is not None:
            self.places[address] = Place(job, rank)

    def place(self, address: str) -> Place | None:
        """An endpoint's job and rank. For one that has not answered, they are inferred from its name."""
        job, _, number = address.partition("/")[2].rpartition(".")
        implied = Place(job, int(number)) if job in self.jobs and number.isdecimal() else None
        return self.places.get(address, implied)

    def _ranks(self, many: set[str]) -> tuple[str, str]:
        """The job and `ranks 0-3`, if all the addresses are ranks of one job. Otherwise two empty strings."""
        places = [place for address in many if (place := self.place(address))]
        if len(places) < len(many) or len({place.job for place in places}) != 1:
            return "", ""
        numbers = {place.rank for place in places}
        return places[0].job, f"rank{'s' * (len(numbers) > 1)} {ranges(numbers)}"

    def full(self, many: Iterable[str]) -> str:
        """`rank 3 (b/job.3)`, or `ranks 0-3 (job on a, b)`."""
        distinct = set(many)
        job, ranks = self._ranks(distinct)
        if not ranks:
            return addresses(distinct)
        return f"{ranks} ({min(distinct) if len(distinct) == 1 else f'{job} on {_nodes(distinct)}'})"

    def brief(self, many: Iterable[str], job: str) -> str:
        """`rank 3` for ranks of `job`, which the text has already named. Otherwise the same as `full`."""
        distinct = set(many)
        theirs, ranks = self._ranks(distinct)
        return ranks if ranks and theirs == job else self.full(distinct)

    def operation(self, waits: list[Wait], job: str, waiters: Iterable[str] = ()) -> str:
        """What similar waits of one job wait for. For a collective, the `waiters` themselves are left out."""
        first = waits[0]
        awaited = {wait.peer for wait in waits if wait.peer}
        if not is_programs_own(first):
            others = self.brief(awaited.difference(waiters) or awaited, job)
            return first.label if others in first.label else f"{first.label}, for {others}"
        peers = self.brief(awaited, job) or "any source"
        if first.kind == "flush":
            return "flush"
        if first.kind == "lost":
            return f"the end of {peers}"
        tags = "any tag" if first.tag is None else f"tag {ranges(wait.tag or 0 for wait in waits)}"
        within = f", {first.communicator}" if first.communicator else ""
        place = self.place(first.peer or "")
        if place and len(awaited) == 1 and first.peer_rank not in (None, place.rank):
            within += f" (its rank {first.peer_rank})"
        detail = " (not open)" if first.absent else " (matched, in transfer)" if first.matched else ""
        return f"{first.kind} {'to' if first.kind == 'send' else 'from'} {peers}{detail}, {tags}{within}"
