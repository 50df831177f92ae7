"""Groups the ranks of an MPI job that wait at the same line, and describes such a group."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Final

from fabricctl.hangs.graph import Endpoint
from fabricctl.hangs.phrases import is_programs_own, line
from fabricctl.hangs.ranks import awaited_by, is_collective

PIDS_SHOWN: Final = 2


def processes(endpoints: Iterable[Endpoint]) -> list[Endpoint]:
    """One endpoint for each process, in the order of rank. Open MPI opens a second one for its windows."""
    chosen: dict[object, Endpoint] = {}
    for each in sorted(endpoints, key=lambda each: (each.rank or 0, not each.blocked, -each.said.finished)):
        chosen.setdefault((each.node, each.report.pid, each.rank), each)
    return list(chosen.values())


def _grouped(ranks: list[Endpoint], key: Callable[[Endpoint], object]) -> list[list[Endpoint]]:
    groups: dict[object, list[Endpoint]] = {}
    for each in ranks:
        groups.setdefault(key(each), []).append(each)
    return sorted(groups.values(), key=len)


def _site(rank: Endpoint) -> object:
    """What groups a rank. In Python it is the line alone, as one mpi4py call may make several MPI calls."""
    site = rank.ongoing[0].site
    return site.frame, "" if site.in_python and site.frame else site.call


def by_site(ranks: list[Endpoint]) -> list[list[Endpoint]]:
    """The groups, smallest first. If all ranks wait at one line, as in a wrapper, they go by their stacks."""
    groups = _grouped(ranks, _site)
    return _grouped(ranks, lambda each: each.ongoing[0].site.stack) if len(groups) == 1 else groups


def location_of(group: list[Endpoint], groups: list[list[Endpoint]]) -> str:
    """`solver.c:9`, or `sum.c:3 from solver.c:9` if the caller is needed to tell the groups apart."""
    site = group[0].ongoing[0].site
    if site.frame is None:
        return ""
    other = groups[0] if group is groups[-1] else groups[-1]
    if other is not group and _site(other[0]) == _site(group[0]):
        pairs = zip_longest(reversed(site.stack), reversed(other[0].ongoing[0].site.stack))
        if caller := next((ours for ours, theirs in pairs if ours != theirs), None):
            return f"{line(site.frame)} from {line(caller)}"
    return line(site.frame)


def calls_of(group: list[Endpoint]) -> str:
    """`MPI_Allreduce on MPI_COMM_WORLD`, or `MPI_Recv (pending: receive from rank 1, tag 7, ...)`."""
    calls = Counter(each.ongoing[0].site.call for each in group)
    name = " or ".join(call for call, _ in calls.most_common())
    pending = [wait for each in group for wait in awaited_by(each.ongoing[0].site.call, each.blocked)]
    if name.startswith(("MPI_Init", "MPI_Finalize")):
        return name
    if all(map(is_collective, calls)):
        # A library splits a communicator internally, by node, so the number of any other would mislead.
        return name + " on MPI_COMM_WORLD" * ({wait.communicator for wait in pending} == {"MPI_COMM_WORLD"})
    if not pending:
        return name
    first = min(pending, key=lambda wait: (not is_programs_own(wait), wait.kind))
    form = first.kind, first.context, first.peer is None, first.tag is None
    alike = [
        wait for wait in pending if (wait.kind, wait.context, wait.peer is None, wait.tag is None) == form
    ]
    more = f"; and {len(pending) - len(alike)} more" * (len(alike) < len(pending))
    return f"{name} (pending: {group[0].names.operation(alike, group[0].job)}{more})"


def pid_of(rank: Endpoint) -> str:
    """`pid 4242 on b`, or only `on b` if the daemon is in another container and cannot see the pid."""
    return f"pid {rank.report.pid} on {rank.node}" if rank.report.pid else f"on {rank.node}"


def with_pids(group: list[Endpoint]) -> str:
    """`rank 3 (solver, pid 4242 on b)`. For a large group, only the first rank's pid is given."""
    first = group[0]
    ranks = first.names.brief((each.address for each in group), first.job)
    if len(group) > PIDS_SHOWN:
        return f"{ranks} ({first.job}; rank {first.rank} is {pid_of(first)})"
    return f"{ranks} ({first.job}, {' and '.join(map(pid_of, group))})"
