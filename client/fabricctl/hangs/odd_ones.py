"""Compares the ranks of a real MPI library's job, and names those that differ from the rest.

Such a job often waits in the library's shared memory, where nothing shows for whom a rank waits. What does
show is which ranks wait, in which call, and what the other ranks do meanwhile.
"""

import re
from collections.abc import Callable, Iterator
from typing import Final

from fabricctl.hangs.causes import Certainty, Finding
from fabricctl.hangs.graph import LONG, Endpoint, WaitGraph
from fabricctl.hangs.groups import by_site, calls_of, location_of, processes, with_pids
from fabricctl.hangs.phrases import at, at_least, have, ranges
from fabricctl.hangs.ranks import is_collective

GROUPS_SHOWN: Final = 3
PLURAL: Final = {"is": "are", "does": "do", "shows": "show"}
# Calls that may wait for a process which is not, or not yet, a rank of the job.
OPEN_ENDED: Final = re.compile(r"MPI_(Init\w*|Session_init|Comm_(accept|connect|join|spawn\w*)|Lookup_name)")
# One-sided calls that not every rank has to make.
NOT_FOR_ALL: Final = re.compile(
    r"MPI_(Win_((un)?lock|flush|sync|post|start|complete|wait)\w*"
    r"|Put|Rput|Get\w*|Rget\w*|Accumulate|Raccumulate|Fetch_and_op|Compare_and_swap)"
)


def odd_ones(graph: WaitGraph) -> Iterator[Finding]:
    jobs: dict[str, list[Endpoint]] = {}
    for endpoint in graph.endpoints.values():
        if endpoint.job and (endpoint.mpi or endpoint.report.answer is None):
            jobs.setdefault(endpoint.job, []).append(endpoint)
    for endpoints in jobs.values():
        if any(each.mpi for each in endpoints) and (finding := _Job(graph, endpoints).examine()):
            yield finding


class _Job:
    def __init__(self, graph: WaitGraph, endpoints: list[Endpoint]) -> None:
        self._graph = graph
        self._endpoints = endpoints
        self._name = endpoints[0].job
        ranks = processes(endpoints)
        self._waiting = [each for each in ranks if each.stuck]
        self._others = [each for each in ranks if not each.stuck]
        self._sites = by_site(self._waiting)
        size = max(each.said.job_size for each in ranks)
        # The size is the rank's own claim, so bound it.
        self._missing = set(range(min(size, 1 << 20))) - {each.rank for each in ranks}

    def examine(self) -> Finding | None:
        if self._waiting and self._others:
            return self._some_wait()
        if self._waiting:
            return self._some_are_missing() if self._missing else self._all_wait()
        return self._none_waits()

    def _none_waits(self) -> Finding | None:
        """No rank polls, but they may hang in MPI_Init, which waits for every rank without polling."""
        blocked = [each for each in self._others if not each.active]
        if self._missing and (blocked or not any(each.said.finished for each in self._others)):
            text = (
                f"{self._absence()}, while {self._describe_others(lead=False)}. "
                "They may be waiting in MPI_Init, which needs every rank"
            )
            return self._finding("missing rank", False, text, self._others, Certainty.ABSENT)
        if len(blocked) < len(self._others):
            return None
        text = f"no rank is at work: {self._describe_others(lead=True)}"
        return self._finding("stall", True, text, self._others, Certainty.STOPPED)

    def _some_wait(self) -> Finding:
        some_work = any(each.at_work for each in self._endpoints)
        stopped = any(each.report.stopped for each in self._others)
        if len(self._others) > len(self._waiting) and some_work and not stopped:
            text = f"{self._describe_waiting(lead=True)}, while {self._describe_others(lead=False)}"
            return self._finding("odd one out", False, text, self._waiting, Certainty.ABSENT)
        text = f"{self._describe_others(lead=True)}, while {self._describe_waiting(lead=False)}"
        problem = stopped or not some_work or max(each.waited for each in self._waiting) > LONG
        if not problem:
            text += ". The job may only be slow"
        return self._finding("odd one out", problem, text, self._others, Certainty.STOPPED)

    def _absence(self) -> str:
        missing = f"rank{'s' * (len(self._missing) > 1)} {ranges(self._missing)}"
        return f"{missing} {have(self._missing)} no endpoint on the nodes examined"

    def _some_are_missing(self) -> Finding:
        absence = self._absence()
        if len(self._missing) < len(self._waiting):
            text = f"{absence}, while {self._describe_waiting(lead=False)}"
        else:
            text = f"{self._describe_waiting(lead=True)}, while {absence}"
        doubt = self._doubt()
        text += f". {doubt or 'A rank closes its endpoint in MPI_Finalize, or when it ends'}"
        return self._finding("missing rank", not doubt, text, self._waiting, Certainty.ABSENT)

    def _all_wait(self) -> Finding:
        most = len(self._sites[-1])
        odd = [each for group in self._sites if len(group) < most for each in group]
        text = f"{self._describe_waiting(lead=True)}. Every rank waits"
        unproven = [each for each in self._waiting if not any(entered.proven for entered in each.ongoing)]
        if doubt := self._doubt():
            kind, problem, text = "stall", False, f"{text}. {doubt}"
        elif unproven:
            kind, problem = (
                "stall",
                len(unproven) < len(self._waiting) or any(each.blocked for each in unproven),
            )
            text += f", unless {self._brief(unproven)} only came back to the same line, with work done unseen"
        else:
            kind, problem, text = "deadlock", True, f"{text}, so none will send{self._advice()}"
        return self._finding(kind, problem, text, odd or self._waiting, Certainty.ABSENT)

    def _doubt(self) -> str:
        """Why the ranks may yet make progress, although all those in sight wait. Empty if they cannot."""
        ranks = [(each, each.mpi) for each in self._waiting if each.mpi]
        if threaded := [each for each, rank in ranks if rank.other_threads]:
            return f"But other threads of {self._brief(threaded)} are at work"
        if any(wait.matched for each in self._endpoints for wait in each.waits):
            return "But a message is still in transfer"
        unheard = any(not each.job and not each.report.answer for each in self._graph.endpoints.values())
        if self._missing and (self._graph.silent or unheard):
            return "But not every node and process has answered"
        if any(OPEN_ENDED.fullmatch(entered.site.call) for _, rank in ranks for entered in rank.ongoing):
            return "But that call may wait for a process that is yet to start"
        if any(rank.connected or each.address in self._graph.may_progress for each, rank in ranks):
            return "But the job also talks to processes outside it"
        return ""

    def _advice(self) -> str:
        calls = {entered.site.call for each in self._waiting for entered in each.ongoing}
        if not all(is_collective(call) and not NOT_FOR_ALL.fullmatch(call) for call in calls):
            return ""
        if len(self._sites) > 1:
            return ". All ranks must call the same collectives in the same order"
        return ". Do all ranks give it the same communicator, root and sizes?"

    def _finding(
        self, kind: str, problem: bool, text: str, culprits: list[Endpoint], sure: Certainty
    ) -> Finding:
        addresses = [each.address for each in culprits]
        everyone = [each.address for each in self._endpoints]
        return Finding(kind, problem, text, addresses, addresses, sure, whole_job=everyone)

    def _brief(self, ranks: list[Endpoint]) -> str:
        return self._graph.names.brief((each.address for each in ranks), self._name)

    def _describe(
        self, groups: list[list[Endpoint]], lead: bool, verb: Callable[[list[Endpoint]], str]
    ) -> str:
        """Describe the smallest groups and the largest. With `lead`, the odd ones get their pids too."""
        shown = groups if len(groups) <= GROUPS_SHOWN else [*groups[: GROUPS_SHOWN - 1], groups[-1]]
        parts = []
        for group in shown:
            in_full = lead and (group is groups[0] or len(group) < len(groups[-1]))
            parts.append(f"{with_pids(group) if in_full else self._brief(group)} {verb(group)}")
        more = len(groups) - len(shown)
        return "; ".join(parts) + f"; and so on in {more} more group{'s' * (more > 1)}" * bool(more)

    def _describe_others(self, lead: bool) -> str:
        states: dict[str, list[Endpoint]] = {}
        for each in self._others:
            states.setdefault(each.state if each.mpi else str(each.report.stopped), []).append(each)

        def verb(group: list[Endpoint]) -> str:
            first = group[0]
            state = first.state if first.mpi else "is stopped" if first.report.stopped else "does not answer"
            if len(group) == 1:
                return state + (first.mpi.detail if first.mpi else "") + at(first.frame)
            return re.sub(r"^(is|does|shows)", lambda verb: PLURAL[verb[0]], state)

        return self._describe(sorted(states.values(), key=len), lead, verb)

    def _describe_waiting(self, lead: bool) -> str:
        def verb(group: list[Endpoint]) -> str:
            waited, location = at_least(max(each.waited for each in group)), location_of(group, self._sites)
            where = f" at {location}" if location else ""
            return f"{have(group)} waited at least {waited}{where} in {calls_of(group)}"

        return self._describe(self._sites, lead, verb)
