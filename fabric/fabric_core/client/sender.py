"""A client's sends: buffered while the budget lasts, and otherwise offered and supplied on demand."""

from __future__ import annotations

from typing import final

from fabric_core.client.contacts import Contact, Life
from fabric_core.client.directory import Directory
from fabric_core.client.requests import Desk, Request
from fabric_core.limits import MAX_INLINE
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.ring.layout import REFUNDED_BYTES, REFUNDED_COUNT, WANTS_REFUND, may_buffer
from fabric_core.ring.records import (
    BUFFERABLE,
    FAILED,
    FILLED,
    OFFER,
    PART,
    REFUSED,
    SEND,
    SHARED,
    UNMATCHED,
    WITHDRAW,
    Record,
)


@final
class Sender:
    def __init__(self, desk: Desk, directory: Directory, eager_limit: int) -> None:
        self.backlog: Fifo[Request] = Fifo()  # found the ring full
        self.offered: dict[int, Request] = {}  # by message
        self.unbuffered: Fifo[Request] = Fifo()  # offered only for want of budget, or of room in a record
        self.settling: list[Request] = []  # handed over in records that are not yet in the ring
        self._desk = desk
        self._directory = directory
        self._eager_limit = eager_limit
        self._last_offer = 0
        self._buffered_count = 0
        self._buffered_bytes = 0

    def send_at_once(self, contact: Contact, payload: Memory, context: int, tag: int) -> bool:
        """Complete a standard send that needs no request. If it does need one, nothing has happened."""
        life = contact.life
        if life is None or contact.discard is not None or self.backlog.count:
            return False
        small = payload.size <= min(self._eager_limit, MAX_INLINE)
        return small and self._has_budget() and self._inline(life, payload, context, tag)

    def start(self, send: Request, contact: Contact) -> None:
        discard: Request | None = contact.discard
        if discard is not None:
            contact.discard = None
            if not discard.seen:
                discard.seen = True
                self._desk.finish(send, discard.error)
                return
        life = contact.life
        if life is None:
            self._directory.await_life(contact, send)
            return
        send.life = life
        if self.backlog.count or not self._submit(send, life):
            self.backlog.push(send)

    def resume(self) -> None:
        """Go on with what waited for room in the ring or the budget."""
        self._desk.writer.retry()
        while self.backlog.count:
            send: Request = self.backlog.peek()
            if not send.finished and send.life is not None and not self._submit(send, send.life):
                break
            self.backlog.pop()
        self._buffer_late()
        if self.settling and not self._desk.writer.overflow.count:
            for send in self.settling:
                self._desk.finish(send, None)
            self.settling = []

    def _submit(self, send: Request, life: Life) -> bool:
        """False if the ring is full."""
        if life.ending:
            self._desk.finish(send, life.contact.lost(life.ending))
            return True
        eager = send.size <= self._eager_limit and not send.synchronous
        if eager and send.size <= MAX_INLINE:
            if self._has_budget():
                written = self._inline(life, _bytes_of(send), send.context, send.tag)
                if written:
                    self._desk.finish(send, None)
                return written
            send.place = -1  # a copy costs less than the round trips of sending in place
        bufferable = eager and send.place < 0
        writer = self._desk.writer
        record = writer.start(OFFER, life.handle, self._last_offer + 2)
        record.context = send.context
        record.tag = send.tag
        record.size = send.size
        record.flags = BUFFERABLE if bufferable else SHARED if send.place >= 0 else 0
        record.place = max(send.place, 0)
        if not writer.try_put():
            return False
        send.message = self._last_offer = record.message
        self.offered[send.message] = send
        if bufferable:
            self.unbuffered.push(send)
            self._buffer_late()
        return True

    def _inline(self, life: Life, payload: Memory, context: int, tag: int) -> bool:
        """Write envelope and payload as one record. False if the ring is full."""
        record = self._desk.writer.start(SEND, life.handle, 0)
        record.context = context
        record.tag = tag
        record.carry(payload, 0, payload.size)
        if not self._desk.writer.try_put():
            return False
        self._charge(payload.size)
        life.handed += 1
        return True

    def _has_budget(self) -> bool:
        arena = self._desk.arena
        return may_buffer(
            self._buffered_count - arena.acquire(REFUNDED_COUNT),
            self._buffered_bytes - arena.acquire(REFUNDED_BYTES),
            arena.size,
        )

    def _charge(self, size: int) -> None:
        self._buffered_count += 1
        self._buffered_bytes += size

    def _hand_over(self, send: Request, life: Life) -> None:
        """The last byte is written. The send may return once it would outlive this process."""
        life.handed += 1
        if self._desk.writer.overflow.count:
            send.message = -1
            self.settling.append(send)
        else:
            self._desk.finish(send, None)

    def _buffer_late(self) -> None:
        while self.unbuffered.count:
            send: Request = self.unbuffered.peek()
            if not send.finished and not send.matched and send.life is not None and not send.life.ending:
                if not self._has_budget():
                    # Ask, then look again: the refund may have come just before the request.
                    self._desk.arena.exchange(WANTS_REFUND, 1)
                    if not self._has_budget():
                        return
                self._write_parts(send, send.life)
            self.unbuffered.pop()

    def _write_parts(self, send: Request, life: Life) -> None:
        writer = self._desk.writer
        offset: int
        for offset in range(0, max(send.size, 1), MAX_INLINE):
            record = writer.start(PART, life.handle, send.message)
            record.size = send.size
            record.offset = offset
            record.carry(_bytes_of(send), offset, min(send.size - offset, MAX_INLINE))
            writer.put()
        del self.offered[send.message]
        self._charge(send.size)
        self._hand_over(send, life)

    def fill(self, record: Record) -> None:
        send: Request | None = self.offered.get(record.message)
        if send is None or send.life is None:
            self._desk.writer.tell(FILLED, 0, REFUSED)
            return
        self._desk.arena.copy(record.place, _bytes_of(send), record.offset, record.size)
        self._desk.writer.tell(FILLED, 0, 0)
        send.matched = True
        send.supplied += record.size
        if send.supplied == send.size:
            del self.offered[send.message]
            self._hand_over(send, send.life)

    def sent(self, record: Record) -> None:
        send: Request | None = self.offered.pop(record.message, None)
        if send is None or send.life is None:
            return
        if record.flags & REFUSED:
            self._desk.cancel(send)
        else:
            self._desk.finish(
                send, send.life.contact.lost(send.life.ending) if record.flags & FAILED else None
            )

    def withdraw(self, send: Request, even_if_matched: bool) -> bool:
        """Try to take a send back. True means that the daemon decides, and has by the next echo."""
        if send.message < 0:
            return even_if_matched  # too late to stop, and too early to return: it is not all in the ring
        if not send.message:
            self._desk.cancel(send)
        elif even_if_matched or not send.matched:
            self._desk.writer.tell(
                WITHDRAW, send.message, 0 if even_if_matched or send.place < 0 else UNMATCHED
            )
            if send.place >= 0:
                return True
            del self.offered[send.message]
            self._desk.cancel(send)
        return False


def _bytes_of(send: Request) -> Memory:
    assert send.memory is not None
    return send.memory
