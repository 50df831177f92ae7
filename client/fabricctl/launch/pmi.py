"""One host's server of PMI 1.2, by which MPICH's ranks learn their places and exchange addresses.

It does no I/O. A request and its reply are each a line of `key=value` words. The values that ranks put reach
the other hosts at the next barrier, which is the earliest that PMI promises them. The launcher counts the
ranks in each barrier.
"""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Final

from fabricctl.launch import messages

MAX_KEY: Final = 64
MAX_VALUE: Final = 1024
MAX_LINE: Final = 4 * MAX_VALUE  # not counting the ranks that a group barrier lists
_GROUP: Final = re.compile(r"(WORLD|NODE|\d{1,9}(?:,\d{1,9})*)(?::(-?\d{1,10}))?", re.ASCII)
NO_SPAWNING: Final = "`fabricctl run` cannot spawn processes. Start the job with `fabricctl exec mpiexec`"


class State(Enum):
    UNUSED = auto()
    RUNNING = auto()
    FINALIZED = auto()


def process_mapping(nodes: Sequence[Sequence[int]]) -> str:
    """The value of `PMI_process_mapping`: blocks of (first node, number of nodes, ranks on each)."""
    node_of = {rank: node for node, ranks in enumerate(nodes) for rank in ranks}
    blocks: list[list[int]] = []
    for node, run in groupby(node_of[rank] for rank in sorted(node_of)):
        count = len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (node, count):
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, count])
    mapping = "(vector," + ",".join("({},{},{})".format(*block) for block in blocks) + ")"
    return mapping if len(mapping) < MAX_VALUE else ""  # without a mapping, MPICH compares host names


class PmiServer:
    def __init__(
        self, order: messages.Start, reply: Callable[[int, str], None], tell: Callable[[messages.Event], None]
    ) -> None:
        self.states = {rank: State.UNUSED for ranks in order.ranks for rank in ranks}
        self._job, self._size, self._program_of = order.job, order.size, order.program_of
        self._nodes = order.ranks
        self._reply = reply
        self._tell = tell
        self._values = {"PMI_process_mapping": order.mapping} if order.mapping else {}
        self._fresh: dict[str, str] = {}

    def handle(self, rank: int, line: str) -> None:
        line, _, value = line.partition(" value=")  # the value comes last, and may contain spaces
        words = dict(word.partition("=")[::2] for word in line.split())
        match words.get("cmd") or words.get("mcmd"):
            case "init":
                self.states[rank] = State.RUNNING
                refused = words.get("pmi_version") != "1"
                self._reply(rank, f"cmd=response_to_init pmi_version=1 pmi_subversion=2 rc={-refused}")
            case "get_maxes":
                self._reply(
                    rank, f"cmd=maxes kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE} rc=0"
                )
            case "get_appnum":
                self._reply(rank, f"cmd=appnum appnum={self._program_of(rank)} rc=0")
            case "get_universe_size":
                self._reply(rank, f"cmd=universe_size size={self._size} rc=0")
            case "get_my_kvsname":
                self._reply(rank, f"cmd=my_kvsname kvsname={self._job} rc=0")
            case "put" if "key" in words:
                self._values[words["key"]] = self._fresh[words["key"]] = value
                self._reply(rank, "cmd=put_result rc=0")
            case "get" if words.get("key") in self._values:
                self._reply(rank, f"cmd=get_result rc=0 value={self._values[words['key']]}")
            case "get":
                self._reply(rank, "cmd=get_result rc=-1 msg=key_not_found")
            case "barrier_in" if barrier := self._barrier(rank, words.get("group", "WORLD")):
                self._tell(messages.InBarrier(rank, barrier, self._fresh))
                self._fresh = {}
            case "publish_name" | "unpublish_name" | "lookup_name" as name:
                self._reply(rank, f"cmd={name.removesuffix('_name')}_result rc=1 msg=no_name_service")
            case "finalize":
                self.states[rank] = State.FINALIZED
                self._reply(rank, "cmd=finalize_ack rc=0")
            case "abort":
                code = words.get("exitcode", "")
                self._tell(
                    messages.Aborted(rank, int(code) % 256 if code.removeprefix("-").isdecimal() else 1)
                )
            case "spawn":
                self._tell(messages.Refused(rank, NO_SPAWNING))
            case _:
                self._tell(messages.Refused(rank, f"it sent {line[:60]!r}, which is not PMI-1"))

    def _barrier(self, rank: int, group: str) -> messages.Barrier | None:
        """Parse `group`: WORLD, NODE or a list such as `0,4,8`, with an optional `:TAG`. None if invalid."""
        if not (match := _GROUP.fullmatch(group)):
            return None
        if match[1] == "NODE":
            ranks = next(ranks for ranks in self._nodes if rank in ranks)
        else:
            ranks = [] if match[1] == "WORLD" else list(map(int, match[1].split(",")))
        barrier = messages.Barrier(frozenset(ranks), int(match[2] or 0))
        return barrier if barrier.has(rank) and max(ranks, default=0) < self._size else None

    def release(self, order: messages.Release) -> None:
        # A value that a rank here has put since the barrier is newer than the one in the release.
        self._values |= order.values | self._fresh
        for rank in filter(order.barrier.has, self.states):
            self._reply(rank, f"cmd=barrier_out tag={order.barrier.tag} rc=0")
