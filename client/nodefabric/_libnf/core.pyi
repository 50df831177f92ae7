"""An open endpoint of libnf: the one interface on which the SDK, MPI, Dask and torch are built.

Any thread may call any method. Deadlines and times are microseconds on the monotonic clock, and time-outs are
seconds.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, final

from fabric_core.native.memory import Memory
from nodefabric._errors import FabricError, PeerLost

ANY: Final = -1  # the tag that matches any tag
# The kinds of request, as nf.h describes them.
SEND: int
RECEIVE: int
PROBE: int
CLAIM: int
REACH: int
WATCH: int
FLUSH: int
SYNC: int
CUSTOM: int
COLLECTIVE: int
# The actions of a collective's steps.
DO_SEND: int
DO_RECEIVE: int
DO_WAIT: int
DO_COPY: int
DO_REDUCE: int
DO_NOTE: int
DO_EXPECT: int

def check_tag(tag: object) -> int:
    """`tag` as an int. Raises `TypeError` or `ValueError` if it is not a valid tag."""

def deadline_after(timeout: float | None) -> int: ...

@final
class Contact:
    """An address that this endpoint has used. It stays the same when that address is opened again."""

    address: str
    rank: int | None
    @property
    def died(self) -> bool:
        """Whether the last endpoint to end at this address did so without being closed."""
    def lost(self, reason: str) -> PeerLost:
        """The error that says that this peer is lost, for `reason`."""

class Envelope:
    """Who sent a message, its tag and its size in bytes. In a job, `rank` is the sender's, or else None."""

    source: str
    tag: int
    size: int
    rank: int | None

class Message(Envelope):
    """An envelope with its payload."""

    @property
    def data(self) -> memoryview:
        """The payload: writable, 16-byte aligned, and the caller's to keep."""

@final
class Reducer:
    """A reduction in C."""

    @staticmethod
    def find(operation: str, type: str) -> Reducer | None:
        """The reduction with these NumPy names, such as "max" and "f8", or None if libnf lacks it."""
    def __call__(self, left: Memory, right: Memory) -> Memory:
        """Combine the two element by element into `right`, and return `right`."""

@final
class Steps:
    """One rank's part in a collective, compiled for libnf to run (its `nf_schedule`).

    A step is (action, peer, transfer, size, source, target). `sizes` has the size of the scratch memory, and
    then of each buffer that `Core.run` will be given.
    """

    @staticmethod
    def placeholder(number: int, size: int) -> Memory:
        """A stand-in for buffer `number` in the steps. It can be sliced, but never read or written."""
    def __init__(
        self,
        core: Core,
        steps: list[tuple[int, Contact | None, int, int, Memory | None, Memory | None]],
        sizes: list[int],
        reducer: Reducer | None,
    ) -> None: ...

@final
class Request:
    """One operation. Once a receive or probe has finished, `contact`, `tag` and `size` are its message's."""

    kind: int
    finished: bool
    cancelled: bool
    succeeded: bool  # set for a send, a receive or a collective
    error: BaseException | None
    seen: bool  # the program has been shown the error, so no flush will raise it again
    contact: Contact | None
    life: int  # which opening of the contact's address the request is bound to; 0 for none
    context: int
    tag: int
    size: int
    capacity: int  # the buffer's size; for a collective, that of the transfer that failed
    buffer: object  # the object that the caller gave
    memory: Memory | None  # the payload of a finished receive that was given no buffer
    data: memoryview  # the same payload
    label: str  # `label`, `waiters`, `thread` and `_callbacks` are for `fabricctl why`
    waiters: int
    thread: int  # the id of the last thread that blocked on it, or 0
    _callbacks: list[object] | None
    def inspect(self) -> dict[str, Any]:
        """The request as `fabricctl why` would report it: the fields of a `Wait`."""
    def result(self, cancelled: type[BaseException]) -> Any:
        """What the SDK returns or raises for the finished request.

        If it was cancelled, raises `cancelled`.
        """
    def hand_over(self, cancelled: type[BaseException]) -> Any:
        """`result`, for a caller that then drops the request.

        On `MemoryError` the message is queued again.
        """

@final
class Core:
    """One endpoint. Programs get it from `Connection.open`, and only the simulator calls the constructor."""

    def __init__(
        self,
        arena: Memory,
        welcome: Mapping[str, Any],
        connect_timeout: int,
        clock: Memory | None = None,
        pool: Memory | None = None,
        lender: int = -1,
    ) -> None: ...
    socket: str
    due: int  # the time at which the simulator must next call `poll`
    sent: Request  # one finished request, returned for every send that completes at once
    failure: FabricError | None  # why no more requests can be started
    inherited: bool  # this is a forked child's copy, and unusable
    def check(self) -> None:
        """Raise `failure`, if it is set."""
    def contact(self, address: str) -> Contact: ...
    def resolve(self, address: str | int) -> Contact:
        """The contact for an address as a user gives it, which in a job may be a rank."""
    ranks: list[Contact]
    def enrol(self, addresses: list[str]) -> None:
        """Set `ranks`. Every rank has been open, so a call that names an absent one fails without waiting."""
    def ending(self, contact: Contact, life: int = 0) -> str:
        """Why that life of the contact ended, or "" if it has not. Life 0 means the latest."""
    def take_discard(self, contact: Contact | None) -> PeerLost | None:
        """Take the error about discarded messages that the next send to `contact` would have raised."""
    def set_region(self, number: int, memory: Memory | None) -> None:
        """Register a region of `alloc()` memory, or with None give it back to the daemon."""

    # The fast paths of blocking calls, which make no request and take a user's arguments unchecked. If one
    # returns False or None, nothing has happened, and the caller starts a request.
    def send_at_once(self, to: str | int | Contact, data: object, tag: object, context: int) -> bool: ...
    def receive_at_once(
        self, source: str | int | Contact | None, tag: object, context: int, buffer: object, deadline: int
    ) -> Any:
        """Take the next record if it is the message. Spins briefly, unless `deadline` is 0."""

    # Starting requests. If one of these raises, nothing was started.
    def send(
        self,
        to: Contact,
        data: object,
        tag: int,
        context: int = 0,
        synchronous: bool = False,
        timed: bool = False,
    ) -> Request:
        """Start a send. If it is abandoned, it arrives whole or not at all, and if `timed`, never."""
    def send_parts(self, to: Contact, parts: list[Any], tag: int, timed: bool) -> Request:
        """Send several buffers as one message in context 0. They are copied together only if it is eager."""
    def receive(
        self, source: Contact | None, tag: int, context: int = 0, buffer: object = None
    ) -> Request: ...
    def receive_into(self, source: Contact | None, tag: int, context: int, buffer: object) -> Request:
        """Start a receive that the caller must end with `hand_over` or `retract`.

        A message that is too large is consumed only by `hand_over`, so a cancelled call does not lose it.
        """
    def run(self, steps: Steps, buffers: list[Memory], tag: int, context: int) -> Request:
        """Start a collective. Its `contact` is the peer that it waits for, or the one that made it fail."""
    def probe(self, source: Contact | None, tag: int, context: int = 0, claim: bool = False) -> Request: ...
    def peek(
        self, source: Contact | None, tag: int, context: int = 0, claim: bool = False, wait: bool = True
    ) -> Request | None:
        """A finished probe, or None. With `wait`, first fetches any records that the daemon holds back."""
    def was_behind(self) -> bool:
        """Whether, since the last call, the daemon has held records back because the ring was full."""
    def receive_claimed(self, claim: Request, buffer: object = None) -> Request:
        """Start the receive of the message that a finished probe with `claim` has taken."""
    def begin(self, kind: int, peer: Contact | None = None, label: str = "") -> Request:
        """Start a request that has no buffer and no tag. The caller ends a CUSTOM one with `finish`."""
    def finish(self, request: Request, error: BaseException | None = None) -> None: ...

    # Waiting. Each returns whether the thing that it waits for has happened.
    def poll(self) -> bool: ...
    def wait(self, request: Request, timeout: float | None = None) -> bool: ...
    def wait_until(self, request: Request, deadline: int) -> bool: ...
    def wait_any(self, requests: list[Request], timeout: float | None = None) -> Request | None: ...
    def synchronise(self, timeout: float | None = None) -> bool:
        """Wait until the daemon has acted on every earlier record, and its answers have been read."""
    def on_done(self, request: Request, callback: Callable[[Request], object]) -> None:
        """Call `callback` when the request finishes, on whichever thread notices, or now if it has."""
    def forget(self, request: Request, callback: Callable[[Request], object]) -> None:
        """Undo `on_done`."""
    def give_way(self) -> None:
        """Yield the core after a blocking send that answers a message, so that the daemon sends it now."""

    # For an event loop, which watches `loop_fd`.
    doorbell: int
    starved: bool  # the last `poll` left a message in the ring, for want of memory
    def spin(self) -> bool:
        """Poll briefly, without the GIL. Returns whether a record came."""
    def has_headroom(self) -> bool:
        """Whether the process has the little memory to spare that an event loop needs."""
    def loop_doorbell(self) -> int:
        """A descriptor that is readable when the doorbell is signalled or a direct link has data."""
    def listen(self, on: bool) -> bool:
        """Clear the doorbell and poll. Then, if `on`, ask the daemon to signal it for the next record.

        Returns False if a record came first, in which case the caller must call again before it sleeps.
        """
    def slept(self, time: int) -> None:
        """Report how long the loop slept, from which libnf adapts how long it spins."""

    # Giving up. If the daemon is using the buffer in place, the request ends only once the daemon answers.
    def cancel(self, request: Request, timeout: float | None = None) -> bool:
        """Cancel the request unless it has been matched. Returns whether it is cancelled."""
    def release(self, request: Request) -> None:
        """Cancel the request even if it has been matched. It soon finishes, which frees its buffer."""
    def abandon(self, request: Request) -> bool:
        """`release` the request, and wait until it finishes.

        Returns False if it was not cancelled in time.
        """
    def retire(self, context: int, below: int) -> None:
        """Discard the context's messages with a tag less than `below`, now and whenever more arrive."""
    def retract(self, request: Request) -> None:
        """`release`, for a caller that will never see the result. A message already taken is queued again."""

    # Inspecting and closing.
    def pending(self) -> list[Request]:
        """The unfinished requests. A collective is followed by read-only copies of its sends and receives."""
    def report(self, requests: list[Request]) -> tuple[bytes, list[Request]]:
        """A packed `WaitReport` of `requests` and the queued messages, and each wait's first request."""
    def unexpected(self) -> list[tuple[str, int, int]]:
        """The source, tag and context of each queued message."""
    def close(self, abort: bool) -> Request: ...
    def fail(self, error: FabricError) -> None:
        """End every request with `error`, because the daemon has gone or the endpoint is detaching."""
    def stop(self) -> None:
        """Call this after `fail`. Returns once no thread uses the doorbells, which may then be closed."""
    def disown(self, error: FabricError) -> None:
        """In a forked child, make every later call raise `error` and leave the parent's memory alone."""
