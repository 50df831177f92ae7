"""Reads lists of hosts, and decides which rank runs where."""

import re
from typing import NamedTuple

from fabric_core.limits import MAX_ENDPOINTS_PER_USER

_ENTRY = re.compile(
    r"""(?P<user>[\w.][\w.-]*@)?
        (?: \[(?P<bracketed>[0-9a-f:.]+)\] | (?P<bare>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*) | (?P<name>\w[\w.-]*) )
        (?: \s*:\s*(?P<count>\d{1,9}) | \s+slots\s*=\s*(?P<slots>\d{1,9}) )?
        (?: \s+max[-_]slots\s*=\s*(?P<most>\d{1,9}) )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


class Host(NamedTuple):
    name: str
    slots: int | None = None


def parse_hosts(text: str) -> list[Host]:
    """The hosts in `a,b:4`."""
    return _nonempty([_parse(entry, "") for entry in text.split(",") if entry.strip()])


def parse_hostfile(text: str) -> list[Host]:
    entries = (line.partition("#")[0] for line in text.splitlines())
    return _nonempty([_parse(entry, f"line {n}: ") for n, entry in enumerate(entries, 1) if entry.strip()])


def _parse(entry: str, where: str) -> Host:
    entry = " ".join(entry.split())
    match = _ENTRY.fullmatch(entry)
    if match is None:
        raise ValueError(f'{where}expected "host", "host:N" or "host slots=N", not {entry[:60]!r}')
    slots = match["count"] or match["slots"] or match["most"]
    name = match["name"] or match["bracketed"] or match["bare"]
    return Host((match["user"] or "") + name.lower(), int(slots) if slots else None)


def _nonempty(hosts: list[Host]) -> list[Host]:
    if not hosts:
        raise ValueError("it names no host")
    return hosts


def place_ranks(hosts: list[Host], size: int | None, per_host: int | None) -> dict[str, list[int]]:
    """Each host's ranks. They fill the hosts in order; hosts without a count share the rest evenly."""
    if per_host is not None:
        hosts = [Host(name, per_host) for name in dict.fromkeys(host.name for host in hosts)]
    counted = sum(host.slots or 0 for host in hosts)
    open_hosts = sum(host.slots is None for host in hosts)
    if size is None:
        size = counted + open_hosts
    if not size or (size > counted and not open_hosts):
        raise ValueError(f"there are slots for {counted} ranks, and the job needs {max(size, 1)}")
    share, extra = divmod(max(size - counted, open_hosts), open_hosts or 1)
    placed: dict[str, list[int]] = {}
    first = 0
    for name, slots in hosts:
        if slots is None:
            slots, extra = share + (extra > 0), extra - 1
        ranks = range(first, min(first + slots, size))
        if (count := len(placed.get(name, ())) + len(ranks)) > MAX_ENDPOINTS_PER_USER:
            raise ValueError(f"{count} ranks on {name} are over the limit of {MAX_ENDPOINTS_PER_USER} a node")
        if ranks:
            placed.setdefault(name, []).extend(ranks)
        first += len(ranks)
    return placed
