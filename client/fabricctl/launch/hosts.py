"""Reads lists of hosts, as MPI launchers and batch systems write them, and decides which rank runs where."""

import itertools
import math
import re
from typing import NamedTuple

from fabric_core.limits import MAX_ENDPOINTS_PER_USER

MAX_EXPANDED = 100_000  # hosts that the ranges of one list may stand for

_RANGES = r"\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\]"
_USER = r"[\w.][\w.-]*"
_ENTRY = re.compile(
    rf"""(?: (?P<user>{_USER})@ )?
        (?: \[(?P<bracketed>[0-9a-f:.]+)\] | (?P<bare>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)
          | (?P<name>\w(?:[\w.-]|{_RANGES})*) )
        (?: \ ?[:*]\ ?(?P<slots>\d{{1,9}})
          | \ (?P<column>\d{{1,9}}) (?: \ [\w.-]+@\S+ (?:\ \S+)? | \ [\w.-]+\.q (?:\ \S+)? )? )?
        (?P<settings> (?:\ [\w-]+\ ?=\ ?\S+)* )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_COUNTS = ("slots", "cpu", "count", "ncpus")
_SETTINGS = {
    **dict.fromkeys(_COUNTS, "slots"),
    **{name: "most" for count in _COUNTS for name in (f"max_{count}", f"{count}_max")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "port": "port",
    # These are accepted and ignored, since the daemon's rails choose the NICs, and --bind-to the cores.
    **dict.fromkeys(("ifhn", "binding", "boards", "sockets", "sockets_per_board"), ""),
    **dict.fromkeys(("cores", "cores_per_socket"), ""),
}
_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|(?:#|//)[^\n]*", re.DOTALL)
# A comma ends an entry, but not inside brackets or in the cores that MPICH or Grid Engine binds to.
# Within those, a comma separates ranges or cores.
_LISTED = re.compile(r"(?:\[[^][]*\]|binding\s*=\s*\S+|@\S+\s+\d+,[\d,:]+|[^,])+", re.IGNORECASE)


class Host(NamedTuple):
    name: str  # as ssh takes it, perhaps with `user@`
    slots: int | None = None
    port: int | None = None  # of ssh


def parse_hosts(text: str) -> list[Host]:
    """The hosts in `a,b:4,n[01-04]`."""
    return _read([("", text)])


def parse_hostfile(text: str) -> list[Host]:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), "\n".join(text.splitlines()))
    return _read([(f"line {number}: ", line) for number, line in enumerate(text.split("\n"), 1)])


def _read(lines: list[tuple[str, str]]) -> list[Host]:
    hosts: list[Host] = []
    spellings: dict[tuple[str, str], str] = {}
    ports: dict[str, int] = {}
    room = MAX_EXPANDED
    for where, line in lines:
        for entry in filter(None, (" ".join(each.split()) for each in _LISTED.findall(line))):
            try:
                host = _parse(entry)
                names = _expand(host.name, room)
            except ValueError as error:
                raise ValueError(f"{where}{error}") from None
            room -= len(names) - 1
            for name in names:  # keep the first spelling, since ssh's aliases are case-sensitive
                user, _, machine = name.rpartition("@")
                first = spellings.setdefault((user, machine.lower()), name)
                if host.port and ports.setdefault(first, host.port) != host.port:
                    raise ValueError(
                        f"{where}{first} has the ports {ports[first]} and {host.port}, but one name is one "
                        "host. Give each an alias in ssh's config"
                    )
                hosts.append(host._replace(name=first))
    if not hosts:
        raise ValueError("it names no host")
    return hosts


def _parse(entry: str) -> Host:
    wrong = ValueError(f'expected "host", "host:N" or "host slots=N", not {entry[:60]!r}')
    match = _ENTRY.fullmatch(entry)
    if match is None:
        raise wrong
    given = {"user": match["user"], "slots": match["slots"] or match["column"]}
    for key, value in re.findall(r"([\w-]+) ?= ?(\S+)", match["settings"]):
        setting = _SETTINGS.get(key.lower().replace("-", "_"))
        if setting is None:
            raise wrong
        if setting and not re.fullmatch(_USER if setting == "user" else r"\d{1,9}", value, re.ASCII):
            raise wrong
        if setting and (given.get(setting) or value) != value:
            raise ValueError(f"{entry[:60]!r} gives its {setting} twice, as {given[setting]} and {value}")
        given[setting] = value
    name = match["name"] or match["bracketed"] or match["bare"]
    slots, port = given["slots"] or given.get("most"), given.get("port")
    return Host(
        f"{given['user']}@{name}" if given["user"] else name,
        int(slots) if slots else None,
        int(port) if port else None,
    )


def _expand(name: str, room: int) -> list[str]:
    """The names that a pattern such as `r[1-2]n[08-10]` stands for, with the ranges' leading zeros."""
    parts = re.split(r"\[(.*?)\]", name)
    groups = [[_range(text) for text in part.split(",")] for part in parts[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) - 1 > room:
        raise ValueError(f"{name[:60]} takes the list over the limit of {MAX_EXPANDED} hosts")
    choices = [[part] for part in parts]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in groups]
    return ["".join(choice) for choice in itertools.product(*choices)]


def _range(text: str) -> tuple[range, int]:
    first, _, last = text.partition("-")
    if int(last or first) < int(first):
        raise ValueError(f"the range {text} runs backwards")
    return range(int(first), int(last or first) + 1), len(first)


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
    for name, slots, _ in hosts:
        if slots is None:
            slots, extra = share + (extra > 0), extra - 1
        ranks = range(first, min(first + slots, size))
        if (count := len(placed.get(name, ())) + len(ranks)) > MAX_ENDPOINTS_PER_USER:
            raise ValueError(f"{count} ranks on {name} are over the limit of {MAX_ENDPOINTS_PER_USER} a node")
        if ranks:
            placed.setdefault(name, []).extend(ranks)
        first += len(ranks)
    return placed
