"""Turns a rank's return addresses into functions and lines, with binutils.

`fabricctl` does this itself, because the daemon cannot read its users' files, and a rank should do as little
as possible to answer.
"""

import contextlib
import os
import pwd
import re
import select
import shutil
import subprocess
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any, Final

from fabric_core.limits import MIB
from fabric_core.waits import Address, Binary, EndpointReport, SourceLine

TIME_LIMIT: Final = 8.0  # seconds for the binaries of one look
AT_ONCE: Final = 8
MAX_OUTPUT: Final = 4 * MIB  # bytes read from one tool; what we need comes first
NO_GROUP: Final = 65534
SYSTEM: Final = re.compile(
    r"/(libc|libpthread|ld(-linux[\w-]*)?|libgomp|libiomp5|libomp|libstdc\+\+)[-.][^/]*$"
)
INTERPRETER: Final = re.compile(r"/(lib)?python[\d.]*[a-z]?(\.so[\d.]*)?$")
MANGLED: Final = re.compile(rb"_Z\w+")


def text_of(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def path_of(binary: Binary) -> str:
    return text_of(binary.path).removesuffix(" (deleted)")


class Unreadable(Exception):
    """Why a binary gives no lines. The text follows "No line from FILE: "."""


@dataclass
class _Table:
    """What is known of one binary."""

    pid: int  # of a process that has loaded it, perhaps on another node
    frames: dict[int, list[SourceLine]] = field(default_factory=dict)  # by offset; several if inlined
    trouble: str = "it has no debug information there. Compile it with -g"


class Symbols:
    def __init__(self) -> None:
        self._tables: dict[tuple[int, Binary], _Table] = {}

    def learn(self, endpoints: Iterable[EndpointReport]) -> None:
        """Reads each binary once, for all of its addresses that are new."""
        new: dict[tuple[int, Binary], dict[int, bytes]] = {}
        for endpoint in endpoints:
            process = endpoint.answer and endpoint.answer.process
            for address in (each for call in (process.calls if process else ()) for each in call.outside):
                key = endpoint.uid, address.binary
                if key not in self._tables:
                    self._tables[key] = _Table(endpoint.pid)
                if address.offset not in self._tables[key].frames:
                    new.setdefault(key, {})[address.offset] = address.symbol
        deadline = time.monotonic() + TIME_LIMIT
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda key: self._read(key[0], key[1], new[key], deadline), new))

    def _read(self, uid: int, binary: Binary, symbols: dict[int, bytes], deadline: float) -> None:
        """Look up some offsets in one binary. `symbols` has the name that the rank itself found for each."""
        table, tools = self._tables[uid, binary], _Binutils(uid, deadline)
        table.frames |= {offset: [] for offset in symbols}
        if SYSTEM.search(path_of(binary)) or INTERPRETER.search(path_of(binary)):
            return
        try:
            table.frames |= tools.frames(binary, table.pid, sorted(symbols))
        except Unreadable as trouble:
            table.trouble = str(trouble)
        mangled = {
            at: name for at, name in symbols.items() if not table.frames[at] and MANGLED.fullmatch(name)
        }
        with contextlib.suppress(Unreadable):
            for offset, name in zip(mangled, tools.demangle(list(mangled.values())), strict=False):
                table.frames[offset] = [SourceLine(path_of(binary), 0, name, offset=offset)]

    def frames(self, uid: int, address: Address) -> list[SourceLine]:
        """The frames at an address, the innermost first. There is always at least one."""
        table = self._tables.get((uid, address.binary))
        known = table and table.frames.get(address.offset)
        return known or [
            SourceLine(path_of(address.binary), 0, text_of(address.symbol), offset=address.offset)
        ]

    def trouble(self, uid: int, binary: Binary) -> str:
        """Why an address in this binary has no line."""
        table = self._tables.get((uid, binary))
        return f"No line from {path_of(binary)}: {table.trouble}." if table else ""


class _Binutils:
    """Runs binutils on a rank's files.

    A rank may name any file, so root runs the tools as the rank's own user, who can also reach the file on
    NFS. That user could take control of such a process, so it gets none of root's terminal, folder or
    environment.
    """

    def __init__(self, uid: int, deadline: float) -> None:
        self._deadline = deadline
        self._identity: dict[str, Any] = {}
        if os.geteuid() == 0 != uid:
            groups = [NO_GROUP]
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(uid)
                groups = [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
            self._identity = {"user": uid, "group": groups[0], "extra_groups": groups}

    def _run(self, tool: str, *arguments: str | bytes) -> str:
        program = shutil.which(tool)
        if program is None:
            raise Unreadable(f"`{tool}` is not installed here. Install binutils")
        try:
            child = subprocess.Popen(
                [os.path.abspath(program), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"LC_ALL": "C"},
                start_new_session=True,
                **self._identity,
            )
        except (OSError, ValueError) as error:
            raise Unreadable(f"cannot run `{tool}`: {error}") from None
        assert child.stdout is not None
        try:
            return text_of(_read_lines(child.stdout, self._deadline))
        except TimeoutError:
            raise Unreadable(f"`{tool}` took over {TIME_LIMIT:g} s") from None
        finally:
            child.stdout.close()
            child.kill()
            # A hung file system may keep even a killed process.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)

    def _is_same(self, binary: Binary, path: bytes, headers: str) -> bool:
        if binary.build_id:
            return f"Build ID: {binary.build_id.hex()}" in headers
        return self._run("stat", "-L", "-c", "%s %Y", path) == f"{binary.size} {binary.modified}\n"

    def _find(self, binary: Binary, pid: int) -> tuple[bytes, str]:
        """The file that the rank loaded, and its headers. /proc has one that is deleted or in a container."""
        path, exists = b"/" + binary.path.lstrip(b"/"), False
        for candidate in (path, b"/proc/%d/root%s" % (pid, path), b"/proc/%d/exe" % pid):
            headers = self._run("readelf", "--wide", "--sections", "--notes", candidate)
            if headers and self._is_same(binary, candidate, headers):
                return candidate, headers
            exists |= bool(headers) and candidate is path
        if exists or binary.path.endswith(b" (deleted)"):
            raise Unreadable("the file here is not the one that the rank has loaded")
        raise Unreadable("it cannot be read here. Run `why` on the rank's own node")

    def frames(self, binary: Binary, pid: int, offsets: list[int]) -> dict[int, list[SourceLine]]:
        path, headers = self._find(binary, pid)
        options = "--addresses", "--functions", "--inlines", "--demangle", "--exe"
        said = self._run("addr2line", *options, path, *map(hex, offsets))
        found = {}
        for offset, answer in zip(offsets, re.split(r"(?m)^0x[0-9a-f]+\n", said)[1:], strict=False):
            rows = answer.splitlines()
            found[offset] = [
                SourceLine(os.path.normpath(location[1]), int(location[2]), function)
                for function, where in zip(rows[::2], rows[1::2], strict=False)
                if (location := re.fullmatch(r"(.+):([1-9]\d{0,8})( \(discriminator \d+\))?", where))
            ]
            # In a stripped file, addr2line names the nearest exported function, which may be the wrong one.
            if not found[offset] and rows and rows[0] != "??" and " .symtab " in headers:
                found[offset] = [SourceLine(path_of(binary), 0, rows[0], offset=offset)]
        return found

    def demangle(self, symbols: list[bytes]) -> list[str]:
        return self._run("c++filt", *symbols).splitlines() if symbols else []


def _read_lines(pipe: IO[bytes], deadline: float) -> bytes:
    """Read to the end, or as many whole lines as fit in `MAX_OUTPUT`. Raises `TimeoutError`."""
    said = bytearray()
    while len(said) < MAX_OUTPUT:
        if not select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
            raise TimeoutError
        if not (more := os.read(pipe.fileno(), MAX_OUTPUT - len(said))):
            break
        said += more
    return bytes(said[: said.rfind(b"\n") + 1])
