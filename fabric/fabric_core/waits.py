"""The reports behind `fabricctl why`: what each endpoint waits for, and what its node adds."""

import re
from typing import Final, Literal

import msgspec

MAX_TEXT: Final = 200  # bytes of a label, a name, a path or a line of source
MAX_STACKS: Final = 32 * 1024  # bytes that one endpoint's stacks take together
INSTALLED: Final = re.compile(r"/(site|dist)-packages/|/bin/[^/.]+$")  # Python that is not the user's own

Kind = Literal["send", "receive", "probe", "lost", "flush"]


class SourceLine(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A line of a program. For compiled code without debug information, it is line 0 of the binary."""

    file: str
    line: int
    function: str
    source: str = ""  # given only in stacks, for the program's own lines
    offset: int = 0  # in that binary


class Stack(msgspec.Struct, omit_defaults=True):
    """Threads, or asyncio tasks, that are at the same lines. The name is the first one's."""

    name: str
    frames: tuple[SourceLine, ...]  # outermost first
    count: int = 1


class Wait(msgspec.Struct, omit_defaults=True):
    """Pending operations that differ at most in size and age. The details are the oldest one's."""

    kind: Kind
    order: int  # identifies the same operation in two reports
    age: float
    peer: str | None = None
    tag: int | None = None
    context: int = 0
    size: int = 0
    count: int = 1
    label: str = ""  # of the collective that it is part of
    blocked: bool = False  # a thread or task waits for it
    absent: bool = False  # the peer's endpoint has not been opened yet
    matched: bool = False  # its payload is on the way
    held_back: bool = False  # a send that waits only because its sender's budget is used up
    communicator: str = ""  # the communicator or torch group that the context stands for
    peer_rank: int | None = None  # in that communicator
    frame: SourceLine | None = None  # where the program waits for it


class Queued(msgspec.Struct, omit_defaults=True):
    """Messages with one envelope that no receive has taken."""

    source: str
    tag: int
    context: int
    count: int = 1
    communicator: str = ""
    collective: bool = False  # sent by a collective, so no receive of the program's own could take it


class Binary(msgspec.Struct, frozen=True, array_like=True):
    """A program or a shared library. Names that C reports are bytes, as they need not be UTF-8."""

    path: bytes
    build_id: bytes
    size: int  # with `modified`, tells two builds apart if there is no build id
    modified: int


class Address(msgspec.Struct, frozen=True, array_like=True):
    """The address of a call instruction."""

    binary: Binary
    offset: int
    symbol: bytes  # of the function, if the binary exports it


class PythonFrame(msgspec.Struct, frozen=True, array_like=True):
    file: bytes
    line: int
    function: bytes


class Call(msgspec.Struct):
    """A thread that has polled the provider, with its stack at that moment, the innermost frame first."""

    thread: int
    main: bool  # this thread started MPI
    cpu: float  # seconds that it has used
    seen: float  # seconds since its last poll
    age: float | None  # seconds since it last returned to the program; None if that is unknown
    inside: tuple[bytes, ...]  # the symbols of the MPI library's frames
    outside: tuple[Address, ...]
    python: tuple[PythonFrame, ...] = ()


class Process(msgspec.Struct):
    """A rank of a real MPI library. `activity`, `io` and `python` are of the thread that started MPI."""

    # "poll", or else what the kernel says: "run", "sleep", "disk", "child", "launcher", "input", "output",
    # "file lock", "thread", "blocked" or "unknown".
    activity: str
    io: int = 0  # bytes read and written
    cpu: float = 0.0
    calls: list[Call] = []
    python: tuple[PythonFrame, ...] = ()  # given if the thread does not poll
    shares_memory: bool = False  # its messages within the node bypass the fabric
    connected: bool = False  # to processes outside its job


class WaitReport(msgspec.Struct, omit_defaults=True):
    waits: list[Wait] = []
    queued: list[Queued] = []
    omitted: int = 0  # the number of waits that did not fit in the report
    finished: int = 0  # the number of operations that have finished so far
    cpu: float = 0.0  # seconds that the program has used
    job: str = ""
    job_size: int = 0
    rank: int | None = None  # if None, the rank is the number at the end of the endpoint's name
    frame: SourceLine | None = None  # where the program is, whether it waits or not
    stacks: list[Stack] = []
    origins: dict[str, SourceLine] = {}  # where the program made each communicator that is named
    process: Process | None = None


class EndpointReport(msgspec.Struct, omit_defaults=True):
    """One endpoint. `answer` is None if its process is stopped or holds the GIL."""

    address: str
    uid: int
    pid: int
    posted: int
    unreceived: dict[str, int]  # messages at its node, by source
    stopped: bool = False
    answer: WaitReport | None = msgspec.field(default=None, name="testimony")


class NodeReport(msgspec.Struct):
    node: str
    endpoints: list[EndpointReport] = msgspec.field(name="witnesses")
    dead_links: dict[str, list[str]]  # by peer: each link that is down or silent, with the reason
    cut_off: list[str]  # peers to which no link works
