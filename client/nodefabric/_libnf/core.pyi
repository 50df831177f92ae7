"""The one interface between the C library and all that is built on it: the SDK, MPI, Dask and torch.

Any thread may call any method. Times are microseconds on the monotonic clock, and time-outs seconds.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, final

from fabric_core.native.memory import Memory
from nodefabric._errors import FabricError, PeerLost

ANY: Final = -1  # as a tag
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

def check_tag(tag: object) -> int: ...
def deadline_after(timeout: float | None) -> int: ...

@final
class Contact:
    """An address, through all of its lives."""

    address: str
    rank: int | None
    @property
    def died(self) -> bool:
        """Whether the latest life that we have seen end was never closed."""
    def lost(self, reason: str) -> PeerLost: ...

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
        """Writable, 16-byte aligned, and the caller's to keep."""

@final
class Reducer:
    """A reduction in C."""

    @staticmethod
    def find(operation: str, type: str) -> Reducer | None:
        """By NumPy's names, such as "max" and "f8". Only the usual ones exist."""
    def __call__(self, left: Memory, right: Memory) -> Memory:
        """Leaves the result in `right`, and returns that."""

@final
class Steps:
    """One rank's part in a collective: the `nf_schedule` of nf.h.

    A step is (action, peer, transfer, size, source, target). `sizes` are the buffers', scratch first.
    """

    @staticmethod
    def placeholder(number: int, size: int) -> Memory:
        """Stands for a buffer in steps. It can be cut into parts, and never read or written."""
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
    succeeded: bool  # of a send, a receive or a collective
    error: BaseException | None
    seen: bool  # the program has been shown the error, so no flush raises it
    contact: Contact | None
    life: int  # which of the contact's lives it is bound to; 0 for none
    context: int
    tag: int
    size: int
    capacity: int  # of the buffer; for a collective, of the one that its failed transfer had
    buffer: object  # the caller's
    memory: Memory | None  # the payload of a finished receive that was given no buffer
    data: memoryview  # the same
    label: str  # these five are for `fabricctl why`
    waiters: int
    thread: int  # the last that blocked on it, or 0
    _callbacks: list[object] | None
    def inspect(self) -> dict[str, Any]:
        """The fields of its `Wait`."""
    def describe(self) -> str: ...
    def result(self, cancelled: type[BaseException]) -> Any:
        """What the SDK returns for it, or raises."""
    def hand_over(self, cancelled: type[BaseException]) -> Any:
        """`result`, for a caller who cannot ask again. After `MemoryError`, a message is queued again."""

@final
class Core:
    """One endpoint. `Connection.open` makes a daemon's; the constructor is for a simulator."""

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
    due: int  # when a simulator must `poll`
    sent: Request  # stands for every send that is complete as soon as it is started
    finishes: int
    failure: FabricError | None  # why nothing can be started
    inherited: bool  # through a fork
    def check(self) -> None:
        """Raise the `failure`."""
    def contact(self, address: str) -> Contact: ...
    def resolve(self, address: str | int) -> Contact:
        """An address as a user gives it, which in a job may be a rank."""
    ranks: list[Contact]
    def enrol(self, addresses: list[str]) -> None:
        """Set the `ranks`. All have been open, so one that is absent has left."""
    def ending(self, contact: Contact, life: int = 0) -> str:
        """Why that life ended, or for 0 the latest; empty while it goes on."""
    def take_discard(self, contact: Contact | None) -> PeerLost | None:
        """The loss that the next send there would report, and now will not."""
    def set_region(self, number: int, memory: Memory | None) -> None: ...

    # The common cases of blocking calls, with a user's arguments. If they fail, nothing has happened.
    def send_at_once(self, to: str | int | Contact, data: object, tag: object, context: int) -> bool: ...
    def receive_at_once(
        self, source: str | int | Contact | None, tag: object, context: int, buffer: object, deadline: int
    ) -> Any:
        """None if it takes a request. It may spin until `deadline`; with 0, it does not wait at all."""

    # Starting. These raise only if nothing was started.
    def send(
        self,
        to: Contact,
        data: object,
        tag: int,
        context: int = 0,
        synchronous: bool = False,
        timed: bool = False,
    ) -> Request:
        """A `timed` one that is abandoned is never delivered. Another arrives whole or not at all."""
    def send_parts(self, to: Contact, parts: list[Any], tag: int, timed: bool) -> Request:
        """Several buffers as one message of the SDK. They are joined only up to `eager_limit`."""
    def receive(
        self, source: Contact | None, tag: int, context: int = 0, buffer: object = None
    ) -> Request: ...
    def receive_into(self, source: Contact | None, tag: int, context: int, buffer: object) -> Request:
        """A receive that must end in `hand_over` or `retract`. Only the first truncates a message."""
    def run(self, steps: Steps, buffers: list[Memory], tag: int, context: int) -> Request:
        """A collective. Its `contact` is the peer that it waits for, or the one that it failed on."""
    def probe(self, source: Contact | None, tag: int, context: int = 0, claim: bool = False) -> Request: ...
    def peek(
        self, source: Contact | None, tag: int, context: int = 0, claim: bool = False, wait: bool = True
    ) -> Request | None:
        """A finished probe, or None. If it `was_behind`, it may `wait` for what the daemon holds."""
    def was_behind(self) -> bool: ...
    def receive_claimed(self, claim: Request, buffer: object = None) -> Request: ...
    def begin(self, kind: int, peer: Contact | None = None, label: str = "") -> Request:
        """A request with no buffer and no tag. Its maker ends a CUSTOM one with `finish`."""
    def finish(self, request: Request, error: BaseException | None = None) -> None: ...

    # Waiting. Each returns whether what it waits for has come.
    def poll(self) -> bool: ...
    def wait(self, request: Request, timeout: float | None = None) -> bool: ...
    def wait_until(self, request: Request, deadline: int) -> bool: ...
    def wait_any(self, requests: list[Request], timeout: float | None = None) -> Request | None: ...
    def synchronise(self, timeout: float | None = None) -> bool:
        """Until the daemon has obeyed everything so far, and its answers are taken."""
    def on_done(self, request: Request, callback: Callable[[Request], object]) -> None:
        """Call back now, or on whichever thread finds it finished, unless `forget` comes first."""
    def forget(self, request: Request, callback: Callable[[Request], object]) -> None: ...
    def give_way(self) -> None:
        """After a blocking send, so that an answer leaves before the next receive is posted."""

    # For an event loop, which watches `bell`.
    bell: int
    starved: bool  # the last `poll` left a message in the ring, for want of memory
    def spin(self) -> bool: ...
    def loop_bell(self) -> int:
        """The descriptor that an event loop watches: it is readable when the doorbell or a direct link is."""
    def listen(self, on: bool) -> bool:
        """Answer the bell, and ask for it again or stop asking. False if records came first."""
    def slept(self, time: int) -> None: ...

    # Giving up. Where the daemon uses a buffer in place, it has a say.
    def cancel(self, request: Request, timeout: float | None = None) -> bool:
        """Unless it has been matched."""
    def release(self, request: Request) -> None:
        """Even if it has been matched. It soon finishes, one way or the other, which frees its buffer."""
    def abandon(self, request: Request) -> bool:
        """`release`, and wait. False if it has finished after all."""
    def retire(self, context: int, below: int) -> None:
        """Discard the context's messages with a lower tag, now and whenever more come."""
    def retract(self, request: Request) -> None:
        """`release`, for a caller who will never see the result. A message that it took is queued again."""

    # Looking in, and ending.
    def pending(self) -> list[Request]:
        """Each collective is followed by copies of its sends and receives, which are only to be looked at."""
    def report(self, requests: list[Request]) -> tuple[bytes, list[Request]]:
        """A packed `WaitReport` of these and of the queued messages, and the first request of each wait."""
    def unexpected(self) -> list[tuple[str, int, int]]:
        """The source, tag and context of each queued message."""
    def close(self, abort: bool) -> Request: ...
    def fail(self, error: FabricError) -> None:
        """The daemon is gone, or has been left."""
    def stop(self) -> None:
        """After `fail`. Returns once no thread uses the bells."""
    def disown(self, error: FabricError) -> None: ...
