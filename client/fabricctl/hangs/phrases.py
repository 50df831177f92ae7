"""Words for waits, and for many addresses at once."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Final

from fabric_core.waits import Queued, Wait

SPELLED_OUT: Final = 4


def _few(items: list[str], what: str) -> str:
    more = len(items) - SPELLED_OUT
    return ", ".join(items[:SPELLED_OUT]) + (f" and {more} more{what}" if more > 0 else "")


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 7`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])]
    return _few([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], " runs")


def addresses(many: Iterable[str]) -> str:
    """A few in full, and more by their numbers: `job.[0-999] on 16 nodes`."""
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
    nodes = sorted({address.partition("/")[0] for address in distinct})
    where = ", ".join(nodes) if len(nodes) <= SPELLED_OUT else f"{len(nodes)} nodes"
    return f"{_few(stems + others, '')} on {where}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def context_of(envelope: Wait | Queued) -> str:
    return envelope.communicator or f"context {envelope.context}"


def operation(waits: list[Wait]) -> str:
    """What alike waits wait for."""
    first = waits[0]
    peers = addresses(wait.peer for wait in waits if wait.peer) or "any source"
    if first.label:
        return f"{first.label}, for {peers}"
    if first.kind == "flush":
        return "flush"
    if first.kind == "lost":
        return f"the end of {peers}"
    tags = "any tag" if first.tag is None else f"tag {ranges(wait.tag or 0 for wait in waits)}"
    context = f", {context_of(first)}" if first.context else ""
    detail = " (not open)" if first.absent else " (matched, in transfer)" if first.matched else ""
    return f"{first.kind} {'to' if first.kind == 'send' else 'from'} {peers}{detail}, {tags}{context}"
