"""The messages between the launcher and an agent, which travel over the agent's stdin and stdout.

The launcher sends orders, and the agent sends events. The two may be of different releases, so a message's
tag and the order of its fields must not change.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

# A login shell may print anything before the agent starts, so the agent's messages follow this line.
GREETING = b"\0fabricctl keeper 1\n"


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Private(msgspec.Struct):
    """Daemons to start for this job alone."""

    folder: str
    count: int
    settings: str  # TOML


class Prepare(Message):
    """Find the running daemon, or start private ones. Paths and variables are bytes, as the OS has them."""

    exports: dict[bytes, bytes]
    folder: bytes  # the working directory
    private: Private | None
    remote: bool
    mpi4py: bool


class Start(Message):
    """Start this agent's ranks."""

    command: list[bytes]
    job: str
    size: int
    root: str
    ranks: list[list[int]]  # for each of the agent's nodes
    mapping: str  # the value of `PMI_process_mapping`: which ranks of the job are on which node
    master: tuple[str, int]  # where torch's rank 0 is to listen
    first_node: int  # how many of the job's nodes come before this agent's
    others: list[tuple[int, list[bytes]]]  # each further program's first rank, and its command
    bind: bool

    def program_of(self, rank: int) -> int:
        return sum(first <= rank for first, _ in self.others)

    @property
    def commands(self) -> list[list[bytes]]:
        return [self.command, *(command for _, command in self.others)]


class Barrier(msgspec.Struct, frozen=True, array_like=True):
    """Identifies one PMI barrier."""

    ranks: frozenset[int]  # empty for the whole job
    tag: int

    def has(self, rank: int) -> bool:
        return not self.ranks or rank in self.ranks


class Release(Message):
    """All of a barrier's ranks have entered it. `values` are those put since any barrier was released."""

    barrier: Barrier
    values: dict[str, str]


class Input(Message):
    """Data for rank 0's stdin. Empty data means the end of the input."""

    data: bytes


class Signal(Message):
    number: int


class Inspect(Message):
    """Report the status of each of the agent's nodes."""


class Explain(Message):
    """Ask `fabricctl why` about the job."""


class Ready(Message):
    nodes: list[str]
    master: tuple[str, int]  # an address of this host, and a free port


class WantInput(Message, tag="Hungry"):
    """Rank 0 can take more input."""


class Output(Message):
    rank: int
    stream: int  # 1 or 2
    data: bytes


class Exited(Message):
    rank: int
    status: int  # negative: killed by that signal
    unfinalized: bool = False  # it called MPI_Init, and not MPI_Finalize
    uninitialized: bool = False  # it never called MPI_Init


class InMpi(Message):
    """One of the agent's ranks has called MPI_Init, which needs every rank of the job."""


class InBarrier(Message):
    """A rank has entered a barrier. `values` are all that the agent's ranks put since its last such event."""

    rank: int
    barrier: Barrier
    values: dict[str, str]


class Joining(Message):
    """A rank has begun, completed or given up the SDK's `join()`."""

    rank: int
    event: str


class Explained(Message):
    text: bytes


class Aborted(Message):
    rank: int
    status: int


class Refused(Message):
    """A rank has asked for something that `run` cannot provide, so the job must end."""

    rank: int
    text: str


class Inspected(Message):
    statuses: list[dict[str, Any]]


class Notice(Message):
    text: str


class Failed(Message):
    text: str
    status: int


Order = Prepare | Start | Release | Input | Signal | Inspect | Explain
_OfRanks = WantInput | Output | Exited | InMpi | InBarrier | Joining | Aborted | Refused
Event = Ready | _OfRanks | Inspected | Explained | Notice | Failed


def pack(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4) + body


async def receive(reader: asyncio.StreamReader, kinds: Any) -> AsyncIterator[Any]:
    """The messages on a stream, until it ends."""
    decoder = msgspec.msgpack.Decoder(kinds)
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(4))
            yield decoder.decode(await reader.readexactly(length))
