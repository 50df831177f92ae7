"""The format of a snapshot.

Records are nested by ownership, and refer to each other by the protocol's own numbers: lives, handles,
messages and offsets. Whatever can be derived is left out: indexes, queues, free lists, counts of loans.

Records are stored as arrays. A new field goes last and has a default. Any other change needs a new
`STATE_VERSION`, and a migration.
"""

from typing import Annotated

from msgspec import Meta, Struct

from fabric_core.limits import MAX_ARENA, MIN_ARENA
from fabric_core.node.states import MailboxState, PairState, ReceiveState, SendState

Count = Annotated[int, Meta(ge=0)]
Key = tuple[int, str]  # a uid and a name


class SnapshotError(Exception):
    """The snapshot cannot be used."""


class Saved(Struct, array_like=True, gc=False):
    pass


class Mapped(Saved):
    """A payload in the shared memory of an attached client. Any other payload is stored as its bytes."""

    life: int
    region: int
    start: Count


Payload = Mapped | bytes


class SavedOutgoing(Saved):
    message: int
    size: Count
    batch: int
    state: SendState
    source: Payload
    supplied: Count
    stride: Count
    wanted: int
    served: int


class SavedIncoming(Saved):
    ticket: int
    message: int
    size: Count
    state: ReceiveState
    target: Payload
    asked: int
    # By offset: the number of bytes missing, and the memory of those that have arrived.
    strides: dict[int, tuple[int, Payload | None]]
    short: bool = False


class SavedChannel(Saved):
    # Tables may be large, and a view is decoded without a copy.
    pending: memoryview  # rows of three words: message, size, shared offset
    outgoing: list[SavedOutgoing]
    handed: int
    unreleased: tuple[int, int]  # count and size
    even: memoryview  # rows: ticket, message, size
    odd: memoryview
    incoming: list[SavedIncoming]
    untaken: tuple[int, int]
    owed: tuple[int, int, int]  # count, size and credit


class SavedArena(Saved):
    size: Annotated[int, Meta(ge=MIN_ARENA, le=MAX_ARENA)]
    regions: dict[int, int]  # their sizes, by number
    bounce_offset: int  # where the bounce buffers start
    charged: tuple[int, int]  # the number of bounce buffers, for sending and for receiving
    head: Count  # of the submission ring
    tail: Count  # of the completion ring
    overflow: list[tuple[int, bytes]]  # blocks of records, each with the last ticket so far


class SavedMailbox(Saved):
    uid: int
    pid: int
    name: str
    state: MailboxState
    arena: SavedArena
    eager_limit: int
    buffered: tuple[int, int]  # count and size
    refunded: tuple[int, int]
    last_offer: int
    last_own: int
    last_ticket: int
    # The request and the last offer of each flush. A send's `batch` is the number of flushes before it.
    flushes: list[tuple[int, int]]
    channels: dict[int, SavedChannel]  # by handle
    filling: list[tuple[int, int, int, int, int]]  # handle, message, offset, length, bounce offset
    draining: list[tuple[int, int]]  # handle, and bounce offset or -1


class SavedFrame(Saved):
    header: bytes  # as on the wire
    payload: Payload
    batch: int | None = None  # of a MESSAGE
    handle: int | None = None  # for a CHUNK, the channel that owns its memory
    bounce_offset: int | None = None  # set if that memory is a bounce buffer, and not the message's own


class SavedSequence(Saved):
    """Both ends of one sequence."""

    next: int
    open: list[SavedFrame | None]  # the numbers just below `next`; None where acknowledged
    expected: int
    early: dict[int, SavedFrame | None]


class SavedRemote(Saved):
    uid: int
    name: str
    life: int
    handle: int
    credit: int
    ended: bool
    lost: bool  # it belongs to an earlier epoch


class SavedPeer(Saved):
    epoch: int
    incarnation: int
    generation: int
    failure: str
    counters: tuple[int, int, int]  # strays, repeats, resent
    ordered: SavedSequence
    chunks: SavedSequence
    lanes: list[list[SavedFrame]]  # in the order of their turns; the fields below index this list
    lane: Count
    egresses: dict[int, tuple[Count, Count, int, bool]]  # by local life: lane, bulk, granted, starved
    ending_lanes: list[tuple[Key, Count]]
    remotes: list[SavedRemote]
    awaited: list[Key]
    lookups: list[tuple[str, int, int, int, bool]]  # name, local life, serial, deadline, once


class SavedPool(Saved):
    members: list[int]
    # For each ring: offset, source, the writer's life (or 0) and handle, the reader's, and `reusable`.
    rings: list[tuple[int, str, int, int, int, int, bool]]
    free: list[int]
    unused: Count


class SavedPair(Saved):
    """A pair without its links, since a restart takes them all back."""

    life: int
    handle: int
    address: str
    state: PairState
    peer_returned: bool
    log: tuple[Count, Count, Count] | None  # the `offset`, `replayed` and `marked` of its `Log`
    heard: Count


class SavedNode(Saved):
    name: str
    incarnation: int
    generation: int
    serial: int
    mailboxes: dict[int, SavedMailbox]  # by life
    peers: dict[str, SavedPeer]
    pools: dict[int, SavedPool] = {}  # by uid
    direct_past: tuple[int, int] = (0, 0)
    pairs: list[SavedPair] = []
    links_past: tuple[int, int] = (0, 0)
