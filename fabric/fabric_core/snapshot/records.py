"""The format of a snapshot.

Each kind of object has a table, and others refer to it by its `Index` there. A `...Fields` record
holds the attributes that are saved as they are, under their own names.

Records are stored as arrays. A new field goes last and has a default; any other change needs a new
`STATE_VERSION`.
"""

from typing import Annotated

from msgspec import Meta, Struct

Index = Annotated[int, Meta(ge=0)]
Name = tuple[int, str]  # with its uid


class SnapshotError(Exception):
    """The snapshot cannot be used."""


class Record(Struct, array_like=True, gc=False):
    pass


class Mapped(Record):
    """A place in the shared memory of an attached client. Any other payload is stored as its bytes."""

    life: int
    region: int
    start: Index


Payload = Mapped | bytes


class FrameFields(Record):
    kind: int
    flags: int
    length: Index
    seq: int
    source: int
    target: int
    message: int
    size: int
    context: int
    tag: int
    offset: int
    count: int
    credit: int


class FrameState(Record):
    fields: FrameFields
    payload: Payload
    # Its owner is at most one of these.
    batch: Index | None
    outgoing: Index | None
    segment: Index | None


class LaneState(Record):
    frames: list[FrameState]
    in_turn: bool


class SequenceState(Record):
    """Both ends of one sequence."""

    next: int
    open: list[FrameState | None]  # the numbers just below `next`; None where acknowledged
    expected: int
    early: dict[int, FrameState | None]


class TrunkState(Record):
    ordered: SequenceState
    chunks: SequenceState
    turns: list[Index]
    repeats: int
    resent: int


class LookupState(Record):
    name: Name
    mailbox: Index
    serial: int
    deadline: int
    once: bool = False


class PeerFields(Record):
    name: str
    epoch: int
    incarnation: int
    generation: int
    failure: str
    strays: int


class PeerState(Record):
    fields: PeerFields
    trunk: TrunkState
    lane: Index
    presences: dict[int, Index]
    farewells: list[tuple[Name, Index]]
    curious: list[Name]
    lookups: list[LookupState]


class RemoteFields(Record):
    life: int
    uid: int
    name: str
    handle: int
    credit: int
    ended: bool


class RemoteState(Record):
    fields: RemoteFields
    peer: str
    listed: bool  # else it is forgotten, but for something that still points to it


class PresenceState(Record):
    lane: Index
    bulk: Index
    granted: int
    starved: bool


class ReserveFields(Record):
    piece: Annotated[int, Meta(gt=0)]
    count: int
    free: list[int]


class ReserveState(Record):
    fields: ReserveFields
    waiting: list[Index]  # channels


class RingState(Record):
    head: Index  # of the submit ring
    tail: Index  # of the completion ring
    overflow: list[bytes]
    corrupt: bool


class MailboxFields(Record):
    life: int
    uid: int
    pid: int
    name: str
    open: bool
    attached: bool
    arena_size: int
    eager_limit: int
    last_offer: int
    serial: int
    lookups: int
    requests_unread: int
    buffered_count: int
    buffered_bytes: int
    refunded_count: int
    refunded_bytes: int


class MailboxState(Record):
    fields: MailboxFields
    listed: bool
    regions: dict[int, int]  # their sizes, by number
    rings: RingState
    send_reserve: ReserveState
    receive_reserve: ReserveState
    filling: list[Index]  # segments
    draining: list[tuple[Index, int]]  # channels, each with a place
    batches: list[Index]
    batch: Index | None


class FlowFields(Record):
    pieces: int
    direct: int
    waiting: bool


class FlowState(Record):
    fields: FlowFields
    transfers: list[Index]


class ChannelFields(Record):
    handed: int
    unreleased_count: int
    unreleased_bytes: int
    untaken_count: int
    untaken_bytes: int
    owed_count: int
    owed_bytes: int
    owed_credit: int
    owing: bool


class ChannelState(Record):
    fields: ChannelFields
    mailbox: Index
    remote: Index
    presence: Index
    listed: bool
    outflow: FlowState
    inflow: FlowState


class BatchState(Record):
    mailbox: Index
    flush: int
    loans: int


class OutgoingFields(Record):
    message: int
    size: Index
    loans: int
    shared: bool
    buffered: bool
    returned: bool
    stride: int
    wanted: int
    served: int
    supplied: Index
    in_flow: bool
    over: bool
    outcome: int


class OutgoingState(Record):
    fields: OutgoingFields
    channel: Index
    batch: Index
    source: Payload | None
    parts: bytes | None  # what the client has handed over, while more is to come


class SegmentState(Record):
    outgoing: Index
    offset: int
    length: int
    place: int
    loans: int


class LandingFields(Record):
    length: Index
    missing: int
    piece: bool
    diverted: bool


class LandingState(Record):
    fields: LandingFields
    memory: Payload


class IncomingFields(Record):
    message: int
    ticket: int
    size: Index
    asked: int
    over: bool


class IncomingState(Record):
    fields: IncomingFields
    channel: Index
    target: Payload | None
    landings: dict[int, LandingState] | None


class HomeFields(Record):
    name: str
    serial: int
    credit_pool: int
    release_at: int
    lookups_due: int


class NodeState(Record):
    fields: HomeFields
    incarnation: int
    generation: int
    owing: list[Index]  # channels
    peers: list[PeerState]
    mailboxes: list[MailboxState]
    remotes: list[RemoteState]
    lanes: list[LaneState]
    presences: list[PresenceState]
    channels: list[ChannelState]
    batches: list[BatchState]
    outgoings: list[OutgoingState]
    segments: list[SegmentState]
    incomings: list[IncomingState]
