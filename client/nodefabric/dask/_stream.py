"""The two-way stream under a Dask comm. Each direction is one tag on the process's shared endpoint."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from typing import Final, NamedTuple

from distributed.comm.core import CommClosedError

from fabric_core.limits import KIB, MIB
from nodefabric import FabricError
from nodefabric._endpoint.loop import Waker
from nodefabric._libnf.core import Contact, Request
from nodefabric.dask._frames import FrameData, pack, unpack
from nodefabric.dask._shared import BODIES, HEADS, SharedEndpoint, receive_each

READ_AHEAD: Final = 16 * MIB  # once this much is unread, further messages wait at their sender
MESSAGE_COST: Final = 1 * KIB  # added to each message's size, so that tiny ones also fill the read-ahead
GOODBYE: Final = b""


class Inbound(NamedTuple):
    frames: list[memoryview]
    transfers: list[Request]  # the receives that are filling the large frames
    cost: int  # its share of `READ_AHEAD`


class CommStream:
    """Carries lists of frames. Like a socket, it queues writes, reads ahead, and notices a close while idle.

    Each end sends one goodbye, an empty message, and goes on receiving until the other end's goodbye comes.
    That leaves no message behind in the shared endpoint. Messages arrive on whichever thread makes progress.
    """

    def __init__(self, shared: SharedEndpoint, contact: Contact, inbound: int, outbound: int) -> None:
        self._shared = shared
        self._core = shared.core
        self._contact = contact
        self._inbound = inbound
        self._outbound = outbound
        self._life = 0  # the life of the other end's endpoint, known from its first message
        self._ending = ""  # once set, the reason why nothing more can be written or received
        self._shut = False  # this end has closed or aborted
        self._said_goodbye = False
        self._inbox: deque[Inbound] = deque()
        self._unread = 0
        self._paused = False
        self._reader: Waker | None = None
        self._unsent: set[Request] = set()
        self._lock = threading.RLock()  # a call to the core may run our callbacks
        self._listen()

    @property
    def closed(self) -> bool:
        return self._shut or bool(self._ending and not self._inbox)

    def _life_ending(self) -> str:
        return self._core.ending(self._contact, self._life) if self._life else ""

    # Writing.

    def write(self, frames: Sequence[FrameData]) -> int:
        """Queue a message, and return its size. Large frames are read later, and must not change."""
        head, bodies = pack(frames)
        with self._lock:
            if ending := self._ending or self._life_ending():
                raise CommClosedError(ending)
            try:
                self._send(head, HEADS)
                for body in bodies:
                    self._send(body, BODIES)
            except FabricError as error:
                self._end(str(error))
                raise CommClosedError(str(error)) from error
        return len(head) + sum(map(len, bodies))

    def _send(self, data: FrameData, context: int) -> None:
        send = self._shared.send(self._contact, data, self._outbound, context)
        if send.error is not None:
            raise send.error
        if not send.finished:
            self._unsent.add(send)
            self._core.on_done(send, self._unsent.discard)

    # Reading.

    async def read(self) -> list[memoryview]:
        self._shared.watch_doorbell()
        loop = asyncio.get_running_loop()
        while True:
            self._reader = waker = Waker(loop)  # set before the check, so that no arrival is missed
            if (frames := self._next()) is not None:
                return frames
            await waker.future

    def _next(self) -> list[memoryview] | None:
        with self._lock:
            if self.closed:
                raise CommClosedError(self._ending)
            if not self._inbox:
                return None
            message = self._inbox[0]
            while message.transfers:
                transfer = message.transfers[-1]
                if not transfer.finished:
                    self._core.on_done(transfer, self._wake)
                    return None
                if message.transfers.pop().error is not None:
                    self._close(str(transfer.error))
                    raise CommClosedError(self._ending) from transfer.error
            self._inbox.popleft()
            self._unread -= message.cost
            self._resume()
            return message.frames

    def _wake(self, cause: Request | None = None) -> None:
        if (reader := self._reader) is not None:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                reader(cause)

    def _listen(self) -> None:
        receive_each(self._core, self._post, self._take, "watch for the next Dask message")

    def _resume(self) -> None:
        if self._paused and self._unread < READ_AHEAD:
            self._paused = False
            self._listen()

    def _post(self) -> Request | None:
        try:
            if not self._life_ending():
                return self._core.receive(self._contact, self._inbound, HEADS)
            # The other end is gone. A receive would wait for a new endpoint of the same name if its node has
            # come back, so take only what has already arrived.
            if arrived := self._core.peek(self._contact, self._inbound, HEADS, claim=True):
                return self._core.receive_claimed(arrived)
            raise self._contact.lost(self._life_ending())
        except FabricError as error:
            self._end(str(error))
            return None

    def _take(self, head: Request) -> bool:
        with self._lock:
            if head.error is not None or head.cancelled:
                self._end(str(head.error or "the endpoint has closed"))
                return False
            self._life = head.life
            if not head.size:
                self._end("the other end has closed the comm")
                return False
            try:
                self._admit(head.data)
            except (FabricError, MemoryError) as error:
                self._end(str(error))
                return False
            self._paused = self._unread >= READ_AHEAD
            self._wake()
            return not self._paused

    def _admit(self, head: memoryview) -> None:
        frames, bodies = unpack(head)
        # After a close, empty buffers discard the bodies: a truncated message is never transferred.
        buffers = [bytearray()] * len(bodies) if self._shut else bodies
        transfers = [self._core.receive(self._contact, self._inbound, BODIES, buffer) for buffer in buffers]
        if not self._shut:
            self._inbox.append(Inbound(frames, transfers, MESSAGE_COST + len(head) + sum(map(len, bodies))))
            self._unread += self._inbox[-1].cost

    # Closing.

    async def close(self) -> None:
        """Return once everything that was written would arrive even if this process exited."""
        self._close("the comm is closed")
        self._shared.watch_doorbell()
        for send in list(self._unsent):
            if not send.finished:
                waker = Waker(asyncio.get_running_loop())
                self._core.on_done(send, waker)
                await waker.future

    def abort(self) -> None:
        """Close without waiting. A finalizer may call this, so the work is left to another thread."""
        if not self._shut:
            self._ending = self._ending or "the comm was aborted"
            self._shut = True
            self._shared.defer(lambda: self._close(self._ending))

    def _close(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or reason
            self._shut = True
            self._inbox.clear()
            self._unread = 0
            self._end(reason)
            self._resume()

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or reason
            if not self._said_goodbye and not self._life_ending():
                self._said_goodbye = True
                with contextlib.suppress(FabricError):
                    self._send(GOODBYE, HEADS)
            self._wake()
