"""One endpoint as its client, or the simulator, drives it."""

from __future__ import annotations

from typing import Final, final

from fabric_core.client.contacts import Contact, Life
from fabric_core.client.directory import Directory
from fabric_core.client.receiver import Receiver
from fabric_core.client.requests import (
    CLAIMING,
    ECHOING,
    FLUSHING,
    REACHING,
    RECEIVING,
    SENDING,
    WATCHING,
    Clock,
    Desk,
    Request,
)
from fabric_core.client.sender import Sender
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_CHUNK
from fabric_core.native.memory import Memory
from fabric_core.ring.layout import COMPLETION_RING, COMPLETION_WORDS, IDENTITY, MAGIC
from fabric_core.ring.records import (
    ABSENT,
    BOUND,
    CLOSE,
    DRAIN,
    ECHO,
    ENDED,
    FAILED,
    FILL,
    FLUSH,
    OFFER,
    PART,
    RECEIVED,
    ROOM,
    SEND,
    SENT,
    WITHDRAW,
    Record,
)
from fabric_core.ring.ring import RingReader

RECORD_COST: Final = 256  # as bytes copied, when bounding one step


@final
class Session:
    """Ties the parts together.

    A driver fills in a `Request` and calls `start`, calls `step` while `completions.ready()`, and after
    either rings the daemon's bell if `desk.writer.take_sleeper()` and runs `desk.to_notify`.
    """

    def __init__(
        self, arena: Memory, clock: Clock, node: str, eager_limit: int, connect_timeout: int
    ) -> None:
        if arena.get(IDENTITY) != MAGIC:
            raise ProtocolError("the daemon's shared memory has another format")
        self.desk = Desk(arena, clock)
        self.directory = Directory(self.desk, node, connect_timeout)
        self.sender = Sender(self.desk, self.directory, eager_limit)
        self.receiver = Receiver(self.desk, self.directory)
        self.completions = RingReader(arena, COMPLETION_WORDS, COMPLETION_RING)
        self.others: dict[int, Request] = {}  # flushes, echoes and custom requests, by order
        self.behind = False  # the daemon may hold records that found the ring full
        self.failure: BaseException | None = None
        self._gated: list[tuple[Request, list[Request]]] = []  # each waits for these sends to be in the ring

    def start(self, request: Request) -> None:
        """Raises `LimitExceeded`. Every other failure is the request's `error`."""
        self.desk.admit(request)
        self._route(request)
        if not request.finished:
            request.since = self.desk.clock.now()

    def _route(self, request: Request) -> None:
        contact = request.contact
        if RECEIVING <= request.kind <= CLAIMING:
            if request.arrival is not None:
                self.receiver.pair(request, request.arrival)
            elif not request.is_queued():
                self.receiver.start(request)
        elif contact is None:
            self.others[request.order] = request
            if request.kind == FLUSHING:
                self._gate(request)
        elif request.kind == SENDING:
            self.sender.start(request, contact)
        elif contact.life is None:
            self.directory.await_life(contact, request)
        elif request.kind == REACHING:
            self.desk.finish(request, None)
        else:
            contact.watchers[request.order] = request

    def peek(self, probe: Request) -> bool:
        """Finish a probe if a message fits it, without ever posting it."""
        if self.receiver.unexpected.match(probe.context, probe.source, probe.tag) is None:
            return False
        self.desk.enter(probe)
        return self.receiver.try_match(probe)

    def echo(self) -> Request:
        """A request that finishes once the daemon has obeyed every earlier record."""
        request = self._echo_request()
        self.desk.writer.tell(ECHO, request.order, 0)
        return request

    def _echo_request(self) -> Request:
        request = Request()
        request.kind = ECHOING
        self.desk.enter(request)
        self.others[request.order] = request
        if self.failure is not None:
            self.conclude(request, self.failure, False)
        return request

    def close(self) -> Request:
        """End the life, behind every earlier send. Receives must have been given up."""
        request = self._echo_request()
        self._gate(request)
        return request

    def _gate(self, request: Request) -> None:
        unsent = [send for send in self.pending() if send.kind == SENDING and not send.message]
        self._gated.append((request, unsent))
        self._open_gates()

    def _open_gates(self) -> None:
        while self._gated:
            request, unsent = self._gated[0]
            while unsent and (unsent[-1].finished or unsent[-1].message):
                unsent.pop()
            if unsent:
                return
            del self._gated[0]
            if request.kind == FLUSHING:
                self.desk.writer.tell(FLUSH, request.order, 0)
            else:
                self.desk.writer.tell(CLOSE, 0, 0)
                self.desk.writer.tell(ECHO, request.order, 0)

    def pending(self) -> list[Request]:
        """Every unfinished request, earliest first."""
        found: list[Request] = [
            *self.sender.backlog.items(),
            *self.sender.offered.values(),
            *self.sender.settling,
        ]
        found += self.others.values()
        found += self.receiver.posted.entries()  # type: ignore[arg-type]
        found += [offer.receive for offer in self.receiver.offers.values() if offer.receive is not None]
        contact: Contact
        for contact in self.directory.contacts.values():
            found += contact.unbound.values()
            found += contact.watchers.values()
        unique = {request.order: request for request in found if not request.finished}
        return [unique[order] for order in sorted(unique)]

    def give_up(self, request: Request, even_if_matched: bool) -> bool:
        """Try to cancel a pending request. True means: wait for an echo, and call again if still pending.

        Without `even_if_matched`, the first echo settles it.
        """
        contact = request.contact
        if contact is not None:
            contact.unbound.pop(request.order, None)
            contact.watchers.pop(request.order, None)
        asked = False
        if request.kind == SENDING:
            asked = self.sender.withdraw(request, even_if_matched)
        elif request.arrival is not None:
            asked = even_if_matched and self.receiver.abandon(request)
        else:
            self.conclude(request, None, True)
        self._open_gates()
        return asked

    def conclude(self, request: Request, error: BaseException | None, cancelled: bool) -> None:
        """Finish a request that has no transfer under way."""
        if request.is_queued():
            self.receiver.unpost(request)
        self.others.pop(request.order, None)
        request.cancelled = cancelled and not request.finished
        self.desk.finish(request, error)

    def step(self) -> None:
        """Take records from the daemon, until about a piece has been copied."""
        work: int = 0
        while work < MAX_CHUNK and (record := self.completions.next()) is not None:
            work += RECORD_COST + record.length
            if record.kind in (SEND, OFFER):
                self.receiver.arrive(record, self.directory.life(record.handle))
            else:
                work += record.size if record.kind in (FILL, DRAIN) else 0
                self._take(record)
        if self.completions.release():
            self.behind = True
            self.desk.writer.tell(ROOM, 0, 0)
        sender = self.sender
        if (
            self.desk.writer.overflow.count
            or sender.backlog.count
            or sender.unbuffered.count
            or sender.settling
        ):
            sender.resume()
        if self._gated:
            self._open_gates()

    def _take(self, record: Record) -> None:
        kind = record.kind
        if kind == FILL:
            self.sender.fill(record)
        elif kind in (DRAIN, PART):
            self.receiver.fetch(record)
        elif kind == SENT:
            self.sender.sent(record)
        elif kind == RECEIVED:
            self.receiver.received(record.message)
        elif kind == WITHDRAW:
            self.receiver.withdrawn(record)
        elif kind == BOUND:
            for request in self.directory.bound(record.text(), record.handle):
                self._route(request)
        elif kind == ABSENT:
            address, _, reason = record.text().partition(" ")
            self._absent(self.directory.contact(address), reason)
        elif kind == ENDED:
            self._ended(self.directory.lives.pop(record.handle), record)
        elif kind == ECHO and record.message in self.others:
            answered: Request = self.others[record.message]
            self.conclude(answered, self.desk.unseen_failure() if answered.kind == FLUSHING else None, False)

    def _absent(self, contact: Contact, reason: str) -> None:
        request: Request
        for request in self.directory.absent(contact):
            over = request.kind == WATCHING and contact.ending
            self.conclude(request, None if over else contact.lost(contact.ending or reason), False)

    def _ended(self, life: Life, record: Record) -> None:
        contact = life.contact
        contact.life = None
        contact.ending = life.ending = record.text()
        if record.flags & FAILED or life.handed > record.size:
            discard = Request()
            discard.contact = contact
            discard.error = contact.lost(f"{life.ending}, and messages already sent to it were discarded")
            contact.discard = discard
            self.desk.note_failure(discard)
        self.receiver.fail_posted(contact)
        for watcher in contact.watchers.values():
            self.desk.finish(watcher, None)
        contact.watchers.clear()

    def fail(self, error: BaseException) -> None:
        """The daemon is gone."""
        self.failure = error
        for request in self.pending():
            self.conclude(request, error, False)
