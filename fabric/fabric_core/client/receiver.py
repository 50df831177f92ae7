"""A client's receives and probes: matching them, and fetching payloads that wait at their senders."""

from __future__ import annotations

from typing import final

from fabric_core.client.contacts import Contact, Life
from fabric_core.client.directory import Directory
from fabric_core.client.errors import Truncated
from fabric_core.client.requests import CLAIMING, PROBING, RECEIVING, Arrival, Desk, Request
from fabric_core.matching import Posted, Unexpected
from fabric_core.native.memory import Memory, allocate, borrow
from fabric_core.ring.layout import POSTED
from fabric_core.ring.records import (
    ACCEPT,
    BUFFERABLE,
    DECLINE,
    DRAIN,
    DRAINED,
    FAILED,
    REDIRECT,
    REFUSED,
    SEND,
    SHARED,
    Record,
)


@final
class Receiver:
    """A receive that is given up loses nothing: its message goes back to its old place in the queue."""

    def __init__(self, desk: Desk, directory: Directory) -> None:
        self.posted = Posted()
        self.unexpected = Unexpected()
        self.offers: dict[int, Arrival] = {}  # by ticket
        self._desk = desk
        self._directory = directory
        self._arrivals = 0

    # Matching.

    def start(self, receive: Request) -> None:
        if self.try_match(receive):
            return
        contact = receive.contact
        if contact is not None:
            if contact.life is None and not self._directory.await_life(contact, receive):
                return
            contact.posted += 1
        self.posted.add(receive)
        self._desk.arena.publish(POSTED, self.posted.count)

    def try_match(self, receive: Request) -> bool:
        arrival: Arrival | None = self.unexpected.match(receive.context, receive.source, receive.tag)  # type: ignore[assignment]
        if arrival is None:
            return False
        if receive.kind != PROBING:
            self.unexpected.remove(arrival)
        self.pair(receive, arrival)
        return True

    def unpost(self, receive: Request) -> None:
        self.posted.remove(receive)
        self._desk.arena.publish(POSTED, self.posted.count)
        contact = receive.contact
        if contact is not None:
            contact.posted -= 1
            if contact.unbound:  # a dead life's message may match it while a new life is being asked for
                contact.unbound.pop(receive.order, None)

    def arrive(self, record: Record, life: Life) -> None:
        """Take a SEND or an OFFER."""
        self._arrivals += 1
        receive = self._first_for(record.context, life.contact.number, record.tag)
        if record.kind == SEND and receive is not None and self._deliver(record, life, receive):
            return
        arrival = _arrival(life, record.context, record.tag, self._arrivals)
        if record.kind == SEND:
            arrival.size = record.length
            arrival.memory = record.memory.clone(record.start, record.length)
            arrival.untaken = True
        else:
            arrival.size = record.size
            arrival.ticket = record.message
            arrival.bufferable = record.flags & BUFFERABLE != 0
            self.offers[arrival.ticket] = arrival
        self._hand_to(receive, arrival)

    def _first_for(self, context: int, source: int, tag: int) -> Request | None:
        return self.posted.match(context, source, tag)  # type: ignore[return-value]

    def _deliver(self, record: Record, life: Life, receive: Request) -> bool:
        """Copy a payload straight from the ring, if this is a receive with room for it."""
        if receive.kind != RECEIVING:
            return False
        if receive.memory is None:
            receive.memory = record.memory.clone(record.start, record.length)
        elif record.length <= receive.memory.size:
            receive.memory.copy(0, record.memory, record.start, record.length)
        else:
            return False
        self.unpost(receive)
        receive.arrived = self._arrivals
        self._desk.receipt(life.handle, record.length)
        self._report(receive, life, record.tag, record.length, None)
        return True

    def _place(self, arrival: Arrival) -> None:
        self._hand_to(self._first_for(arrival.context, arrival.source, arrival.tag), arrival)

    def _hand_to(self, receive: Request | None, arrival: Arrival) -> None:
        """`receive` is the first that fits. A probe passes the message on to the next."""
        while receive is not None:
            self.unpost(receive)
            self.pair(receive, arrival)
            if receive.kind != PROBING:
                return
            receive = self._first_for(arrival.context, arrival.source, arrival.tag)
        self.unexpected.add(arrival)

    def pair(self, receive: Request, arrival: Arrival) -> None:
        receive.arrival = None if receive.kind == PROBING else arrival
        if receive.kind in (PROBING, CLAIMING):
            arrival.claimed = receive.kind == CLAIMING
            self._conclude(receive, arrival, None)
        elif arrival.withdrawn:
            self._conclude(
                receive, arrival, _life_of(arrival).contact.lost("it took the message back, or died")
            )
        elif receive.memory is not None and arrival.size > receive.memory.size:
            self._truncate(receive, arrival, receive.memory.size)
        elif not arrival.ticket:
            self._complete(receive, arrival)
        else:
            arrival.receive = receive
            if arrival.memory is None:
                self._accept(receive, arrival)

    def _complete(self, receive: Request, arrival: Arrival) -> None:
        payload = _payload_of(arrival)
        if receive.memory is None:
            receive.memory = payload
        elif receive.memory is not payload:
            receive.memory.copy(0, payload, 0, arrival.size)
        arrival.memory = None
        arrival.receive = None
        self._repay(arrival)
        self._conclude(receive, arrival, None)

    def _truncate(self, receive: Request, arrival: Arrival, room: int) -> None:
        if arrival.ticket:
            del self.offers[arrival.ticket]
            if arrival.memory is None:
                self._desk.writer.tell(DECLINE, arrival.ticket, 0)
        self._repay(arrival)
        source = _life_of(arrival).contact.address
        text = f'a message of {arrival.size} bytes from "{source}" does not fit a buffer of {room}'
        self._conclude(receive, arrival, Truncated(text, arrival.size))

    def _repay(self, arrival: Arrival) -> None:
        if arrival.untaken and arrival.life is not None:
            arrival.untaken = False
            self._desk.receipt(arrival.life.handle, arrival.size)

    def _conclude(self, receive: Request, arrival: Arrival, error: BaseException | None) -> None:
        self._report(receive, _life_of(arrival), arrival.tag, arrival.size, error)

    def _report(self, receive: Request, life: Life, tag: int, size: int, error: BaseException | None) -> None:
        receive.life = life
        receive.contact = life.contact
        receive.tag = tag
        receive.size = size
        self._desk.finish(receive, error)

    # Transfers.

    def _accept(self, receive: Request, arrival: Arrival) -> None:
        try:
            arrival.memory = allocate(arrival.size) if receive.memory is None else receive.memory
        except MemoryError as error:
            arrival.receive = None
            self.unexpected.add(arrival)
            self._conclude(receive, arrival, error)
            return
        record = self._desk.writer.start(ACCEPT, 0, arrival.ticket)
        arrival.in_place = receive.place >= 0
        if arrival.in_place:
            record.flags = SHARED
            record.place = receive.place
        self._desk.writer.put()

    def fetch(self, record: Record) -> None:
        """Take a DRAIN or a PART."""
        arrival: Arrival | None = self.offers.get(record.message)
        if record.kind == DRAIN:
            if arrival is not None:
                _payload_of(arrival).copy(record.offset, self._desk.arena, record.place, record.size)
            self._desk.writer.tell(DRAINED, 0, 0)
        elif arrival is not None:
            _payload_of(arrival).copy(record.offset, record.memory, record.start, record.length)

    def received(self, ticket: int) -> None:
        arrival: Arrival | None = self.offers.pop(ticket, None)
        if arrival is not None:
            arrival.ticket = 0
            if arrival.receive is not None:
                self._complete(arrival.receive, arrival)

    def withdrawn(self, record: Record) -> None:
        arrival: Arrival | None = self.offers.pop(record.message, None)
        if arrival is None:
            return
        may_have_returned = not record.flags & REFUSED and (arrival.bufferable or arrival.memory is not None)
        arrival.withdrawn = True
        arrival.memory = None
        receive = arrival.receive
        if arrival.is_queued():
            self.unexpected.remove(arrival)
            if may_have_returned:
                self._drop_after(arrival)
        elif receive is not None and record.flags & FAILED:
            reason = arrival.life.ending if arrival.life is not None else ""
            self._conclude(
                receive, arrival, _life_of(arrival).contact.lost(reason or "it died in mid-message")
            )
        elif receive is not None and arrival.claimed:
            self.pair(receive, arrival)
        elif receive is not None:
            receive.arrival = None
            self.start(receive)

    def _drop_after(self, lost: Arrival) -> None:
        """A send that may have returned is lost with its node. What came after it would hide the gap."""
        arrival: Arrival
        for arrival in self.unexpected.entries():  # type: ignore[assignment]
            if arrival.life is lost.life and arrival.order > lost.order:
                self.unexpected.remove(arrival)
                self.offers.pop(arrival.ticket, None)
                self._repay(arrival)

    def fail_posted(self, contact: Contact) -> None:
        receive: Request
        for receive in self.posted.entries() if contact.posted else []:  # type: ignore[assignment]
            if receive.contact is contact:
                self.unpost(receive)
                self._desk.finish(receive, contact.lost(contact.ending))

    # Giving up.

    def abandon(self, receive: Request) -> bool:
        """Give up a matched receive. True means: call again after the next echo, when its buffer is safe."""
        arrival = receive.arrival
        assert arrival is not None
        if arrival.in_place:
            arrival.in_place = False
            self._desk.writer.tell(REDIRECT, arrival.ticket, 0)
            return True
        if arrival.memory is not None and arrival.memory is receive.memory:
            arrival.memory = arrival.memory.clone(0, arrival.size)
        receive.arrival = arrival.receive = None
        arrival.claimed = False
        self._desk.cancel(receive)
        self._place(arrival)
        return False

    def put_back(self, receive: Request) -> None:
        """Undo a receive that has finished, but whose result nobody will see."""
        arrival = receive.arrival
        if receive.arrived and receive.life is not None:
            arrival = _arrival(receive.life, receive.context, receive.tag, receive.arrived)
            arrival.size = receive.size
        receive.arrival = None
        receive.arrived = 0
        if arrival is None or receive.error is not None or arrival.withdrawn:
            return
        if receive.kind != CLAIMING:
            own = receive.buffer is None
            arrival.memory = receive.memory if own else borrow(receive.buffer, False).clone(0, arrival.size)
            arrival.in_place = False
        self._place(arrival)


def _arrival(life: Life, context: int, tag: int, order: int) -> Arrival:
    arrival = Arrival()
    arrival.life = life
    arrival.context = context
    arrival.source = life.contact.number
    arrival.tag = tag
    arrival.order = order
    return arrival


def _life_of(arrival: Arrival) -> Life:
    assert arrival.life is not None
    return arrival.life


def _payload_of(arrival: Arrival) -> Memory:
    assert arrival.memory is not None
    return arrival.memory
