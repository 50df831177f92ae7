"""Splits the command line of `run` into its programs: `CMD... [: -n M CMD...]`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_OPTIONS = ("-n", "-np", "--np")
_COUNT = re.compile(rf"(?:{'|'.join(_OPTIONS)})[\0=]?(\d{{1,9}})", re.ASCII)


class Program(NamedTuple):
    size: int | None
    command: list[str]


def split_programs(size: int | None, words: Sequence[str]) -> list[Program]:
    """The programs, of which the first has `size` ranks.

    A colon with no count after it is an ordinary argument, as in `cut -d : -f 1`.
    """
    programs, at = [Program(size, [])], 0
    while at < len(words):
        for length in (1, 2) if words[at] == ":" else ():
            if given := _COUNT.fullmatch("\0".join(words[at + 1 : at + 1 + length])):
                programs.append(Program(int(given[1]), []))
                at += length
                break
        else:
            if words[at] == ":" and words[at + 1 : at + 2] and words[at + 1] in _OPTIONS:
                raise ValueError(f"after the colon, {words[at + 1]} takes the next program's number of ranks")
            programs[-1].command.append(words[at])
        at += 1
    if len(programs) > 1:
        for number, (ranks, command) in enumerate(programs, 1):
            if not ranks or not command:
                raise ValueError(f"program {number} needs -n with at least 1 rank, and then a command")
            if command[0].startswith("-"):
                raise ValueError(f"{command[0]} is for the whole job, so put it before the first command")
    return programs
