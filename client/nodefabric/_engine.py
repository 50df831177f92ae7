"""Drives one endpoint's session for every thread and face that uses it."""

from __future__ import annotations

from typing import final

from fabric_core.client.contacts import Contact
from fabric_core.client.errors import FabricError
from fabric_core.client.requests import CLAIMING, CUSTOM, PROBING, RECEIVING, SENDING, Arrival, Request
from fabric_core.client.session import Session
from fabric_core.limits import MAX_MESSAGE, NEVER
from fabric_core.matching import ANY
from fabric_core.native.memory import Memory, borrow
from fabric_core.ring.layout import RING_SIZE
from fabric_core.ring.records import FREE, OFFSET_BITS
from nodefabric._progress import Bells, Progress


class Region:
    def __init__(self, number: int, memory: Memory) -> None:
        self.number = number
        self.start: int = memory.address()
        self.end: int = memory.address() + memory.size


@final
class Engine(Progress):
    """Starts requests, and gives them up."""

    def __init__(self, session: Session, socket: str, spin: int, bells: Bells) -> None:
        super().__init__(session, spin, bells)
        self.socket = socket
        self._regions: list[Region] = []
        self.sent = Request()  # stands for every send that is complete as soon as it is started
        self.sent.kind = SENDING
        self.sent.finished = True

    # Starting.

    def contact(self, address: str) -> Contact:
        known: Contact | None = self.session.directory.contacts.get(address)
        if known is not None:
            return known
        self._enter()
        try:
            return self.session.directory.contact(address)
        finally:
            self._guard.leave()

    def send(
        self, contact: Contact, data: object, tag: int, context: int = 0, synchronous: bool = False
    ) -> Request:
        memory = borrow(data, False)
        if memory.size > MAX_MESSAGE or tag | context < 0:
            raise ValueError(f"cannot send {memory.size} bytes with tag {tag} in context {context}")
        if not synchronous:
            self._enter_to_start()
            try:
                if self.session.sender.send_at_once(contact, memory, context, tag):
                    return self.sent
            finally:
                self._leave()
        request = self._new(SENDING, contact, tag, context)
        self._attach(request, data, memory)
        request.size = memory.size
        request.synchronous = synchronous
        return self._start(request)

    def receive(self, contact: Contact | None, tag: int, context: int = 0, buffer: object = None) -> Request:
        request = self._new(RECEIVING, contact, tag, context)
        if buffer is not None:
            self._attach(request, buffer, borrow(buffer, True))
        return self._start(request)

    def probe(self, contact: Contact | None, tag: int, context: int = 0, claim: bool = False) -> Request:
        return self._start(self._new(CLAIMING if claim else PROBING, contact, tag, context))

    def receive_claimed(self, probe: Request, buffer: object = None) -> Request:
        if probe.kind != CLAIMING or probe.arrival is None:
            raise ValueError("this probe holds no message")
        request = self._new(RECEIVING, probe.contact, probe.tag, probe.context)
        if buffer is not None:
            self._attach(request, buffer, borrow(buffer, True))
        request.arrival = probe.arrival
        probe.arrival = None
        return self._start(request)

    def peek(
        self, contact: Contact | None, tag: int, context: int = 0, claim: bool = False
    ) -> Request | None:
        """A finished probe, or None if no message that has reached this node fits."""
        request = self._new(CLAIMING if claim else PROBING, contact, tag, context)
        self.poll()
        if self.session.behind and not self._try_match(request):
            self.synchronise()
            self.session.behind = False
        return request if request.finished or self._try_match(request) else None

    def _try_match(self, probe: Request) -> bool:
        self._enter_to_start()
        try:
            return self.session.peek(probe)
        finally:
            self._leave()

    def begin(self, kind: int, contact: Contact | None) -> Request:
        """Start a request that has no buffer and no tag."""
        return self._start(self._new(kind, contact, 0, 0))

    def custom(self, label: str) -> Request:
        """A request that its maker completes with `finish`."""
        request = self._new(CUSTOM, None, 0, 0)
        request.label = label
        return self._start(request)

    def finish(self, request: Request, error: BaseException | None = None) -> None:
        self._enter()
        try:
            self.session.conclude(request, error, False)
        finally:
            self._leave()

    def _new(self, kind: int, contact: Contact | None, tag: int, context: int) -> Request:
        if tag < ANY or context < 0:
            raise ValueError(f"bad tag {tag} or context {context}")
        request = Request()
        request.kind = kind
        request.contact = contact
        request.source = ANY if contact is None else contact.number
        request.tag = tag
        request.context = context
        return request

    def _attach(self, request: Request, buffer: object, memory: Memory) -> None:
        request.buffer = buffer
        request.memory = memory
        address = memory.address()
        region: Region
        for region in self._regions:
            if region.start <= address and address + memory.size <= region.end:
                request.place = region.number << OFFSET_BITS | address - region.start

    def _start(self, request: Request) -> Request:
        self._enter_to_start()
        try:
            self.session.start(request)
            # The daemon stops watching over a record that it wrote while nothing was pending.
            ring = self.session.completions
            end: int = ring.head + RING_SIZE
            while not request.finished and ring.head < end and ring.ready():
                self.session.step()
        finally:
            self._leave()
        return request

    # Giving up.

    def cancel(self, request: Request) -> bool:
        """Cancel it unless it has been matched."""
        self.poll()
        if self._give_up(request, False):
            self.synchronise()
        return request.cancelled

    def abandon(self, request: Request) -> bool:
        """Stop it even if it has been matched, and free its buffer. False if it has finished after all."""
        while self._give_up(request, True):
            self.synchronise()
            if request.kind == SENDING:
                self.wait_until(request, NEVER)  # the peer has it all, and its last ack is on the way
        return request.cancelled

    def _give_up(self, request: Request, even_if_matched: bool) -> bool:
        self._enter()
        try:
            return not request.finished and self.session.give_up(request, even_if_matched)
        finally:
            self._leave()

    def retract(self, request: Request) -> None:
        """Abandon a call whose caller will never see its result. A message that it took is queued again."""
        if not self.abandon(request) and request.kind == RECEIVING:
            self._enter()
            try:
                self.session.receiver.put_back(request)
            finally:
                self._leave()

    # Beginning and ending.

    def pending(self) -> list[Request]:
        self._enter()
        try:
            return self.session.pending()
        finally:
            self._leave()

    def unexpected(self) -> list[Arrival]:
        self._enter()
        try:
            return self.session.receiver.unexpected.entries()  # type: ignore[return-value]
        finally:
            self._leave()

    def add_region(self, number: int, memory: Memory) -> None:
        self._regions = [*self._regions, Region(number, memory)]

    def drop_region(self, number: int) -> None:
        self._regions = [region for region in self._regions if region.number != number]
        self._enter()
        try:
            self.desk.writer.start(FREE, 0, 0).place = number << OFFSET_BITS
            self.desk.writer.put()
        finally:
            self._leave()

    def end_life(self) -> Request:
        """See `Session.close`."""
        self._enter()
        try:
            return self.session.close()
        finally:
            self._leave()

    def fail(self, error: FabricError) -> None:
        """The daemon is gone, or has been left."""
        self.poll()
        self._enter()
        try:
            self.failure = self.failure or error
            self.session.fail(error)
        finally:
            self._leave()
