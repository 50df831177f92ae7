"""Reads a thread's stack as the user would: which MPI call is this, and which line of mine made it?"""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Final

from fabric_core.waits import INSTALLED, Address, Call, PythonFrame, SourceLine
from fabricctl.hangs.symbols import INTERPRETER, SYSTEM, Symbols, path_of, text_of

UNNAMED: Final = "an MPI call"
# The names of an MPI entry point, such as `PMPI_Recv`, `pmpi_recv_`, `mpi_recv_f08ts_` and `ompi_recv_f`.
# Open MPI's MPI_Finalize jumps to `ompi_mpi_finalize`.
ENTRY: Final = re.compile(
    r"(?i)(?:p?mpir?(?=_\w+_f08)|p?mpi|ompi_mpi|ompi(?=_\w+_f$))_(\w+?)(?:_f|_f08\w*|_c)?_*"
)
# Outside the library only these are MPI's, since `mpi_halo_` may be the program's.
RESERVED: Final = re.compile(r"P?MPI_[A-Z][a-z_]+")
PYTHONS_OWN: Final = re.compile(r"^<frozen |/lib(64)?/python[\d.]+/(?!(site|dist)-packages/)|/mpi4py/")
HEADERS: Final = re.compile(r"^/usr/(include|lib)/|/include/(c\+\+|boost)/")


@dataclass(frozen=True)
class Site:
    """Where a program has called MPI."""

    call: str  # "MPI_Allreduce"; empty for a thread of the library's own
    frame: SourceLine | None
    stack: tuple[SourceLine, ...]  # the program's frames, the outermost first
    trouble: str = ""  # why `frame` has no line
    in_python: bool = False


def _entry(symbol: str) -> str:
    match = ENTRY.fullmatch(symbol)
    return f"MPI_{match[1].capitalize()}" if match else ""


def python_stack(frames: tuple[PythonFrame, ...]) -> tuple[SourceLine, ...]:
    """The frames, with the outermost first."""
    return tuple(
        SourceLine(text_of(each.file), each.line, text_of(each.function)) for each in reversed(frames)
    )


def python_line(stack: tuple[SourceLine, ...]) -> SourceLine | None:
    """The program's innermost line. One in an installed package is chosen only if there is no other."""
    own = [frame for frame in reversed(stack) if not PYTHONS_OWN.search(frame.file)]
    return next((frame for frame in own if not INSTALLED.search(frame.file)), own[0] if own else None)


class Sites:
    """A cache of the `Site` of each stack, since most ranks have the same stack."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._known: dict[object, Site] = {}

    def of(self, uid: int, call: Call) -> Site:
        key = uid, call.inside, call.outside, call.python
        if key not in self._known:
            self._known[key] = self._read(uid, call)
        return self._known[key]

    def _read(self, uid: int, call: Call) -> Site:
        name = next(filter(None, (_entry(text_of(symbol)) for symbol in reversed(call.inside))), "")
        addresses = [each for each in call.outside if not SYSTEM.search(path_of(each.binary))]
        native = [(each, frame) for each in addresses for frame in self._symbols.frames(uid, each)]
        # The call may also appear outside the library: in a profiler's wrapper, or if MPI is linked
        # statically.
        for index, (_, frame) in reversed(list(enumerate(native))):
            if RESERVED.fullmatch(frame.function) and name in ("", _entry(frame.function)):
                name, native = _entry(frame.function), native[index + 1 :]
                break
        name = name or UNNAMED * bool(native)
        if python := python_stack(call.python):
            extensions = takewhile(lambda pair: not _interprets(pair[0]), native)
            compiled = [frame for _, frame in extensions if frame.line and "mpi4py" not in frame.file]
            return Site(name, python_line(python), python + tuple(reversed(compiled)), in_python=True)
        stack = tuple(frame for _, frame in reversed(native) if frame.function != "_start")
        if own := next((frame for _, frame in native if frame.line and not HEADERS.search(frame.file)), None):
            return Site(name, own, stack)
        if not native:
            return Site(name, None, ())
        address, frame = native[0]
        interpreted = any(map(_interprets, addresses))
        return Site(name, frame, stack, "" if interpreted else self._symbols.trouble(uid, address.binary))


def _interprets(address: Address) -> bool:
    return bool(INTERPRETER.search(path_of(address.binary)))
