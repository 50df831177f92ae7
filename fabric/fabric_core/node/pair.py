"""A local endpoint and a life on another node that talk often: the daemon's end of their direct links."""

from collections import deque
from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.node.channel import Channel
from fabric_core.node.mailbox import Mailbox
from fabric_core.node.states import PairState
from fabric_core.ring.layout import LOG_ARRIVED, LOG_SETTLED, LOG_SIZE, MESSAGE_COST, SLOT_BITS
from fabric_core.ring.log import Log
from fabric_core.ring.records import AGAIN, FAILED, LONG_HEADER, MARK, REPLAY, REPLAYED, RETRACT, SEND
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import NOTHING, PAIR, Verb

# The most bytes of one pair's frames that either daemon keeps. An honest client stays far below this, because
# it waits for its peer's acks.
MAX_BACKLOG: Final = 16 * LOG_SIZE

_RECORDS: Final[dict[int, tuple[int, int]]] = {
    Verb.MESSAGE: (REPLAY, 0),
    Verb.OFFER: (REPLAY, AGAIN),
    Verb.MARK: (MARK, 0),
    Verb.RETRACT: (RETRACT, 0),
    Verb.RETURN: (REPLAYED, 0),
    Verb.ABANDON: (REPLAYED, FAILED),
}


class Pair:
    """Sends on the trunk what the direct links have not delivered. `DirectLinks` changes `state`."""

    def __init__(self, mailbox: Mailbox, handle: int, address: str) -> None:
        self.mailbox = mailbox
        self.handle = handle  # by which the client knows the other life
        self.address = address  # of the other life
        self.state = PairState.IDLE
        self.peer_returned = False  # the other daemon has finished with this loan
        self.loan = 0  # the loan's number, which each link's handshake names
        self.rails: list[Link] = []  # the trunk's links that have a direct link of this pair beside them
        self.candidates: set[Link] = set()  # the links from which `rails` were chosen
        self.log: Log | None = None  # None until the first loan
        self.heard = 0  # the number of the last record that the peer replayed to the client
        self.since = 0  # when the loan was proposed
        self.pause = 0  # between the end of this loan and the next
        self.not_before = 0
        # The position of the log's oldest record, and when it was first seen there.
        self.oldest: tuple[int | None, int] = None, 0
        self._backlog: deque[tuple[Frame, int]] = deque()
        self._backlog_size = 0
        self._unread = 0  # an upper bound on the bytes of the peer's frames that the client has not read
        self._ring_tail = 0

    @property
    def channel(self) -> Channel:
        """Valid only until the other life ends."""
        return self.mailbox.channels[self.handle]

    def unreceived(self) -> int:
        if self.log is None:
            return 0
        return min(max(max(self.log.word(LOG_ARRIVED), self.heard) - self.log.word(LOG_SETTLED), 0), LOG_SIZE)

    def extra_charge(self) -> int:
        """An upper bound on the bytes of the peer's frames that wait because the client's ring is full."""
        return self._unread if self.mailbox.arena.completions.overflow else 0

    def frame(self, verb: Verb, message: int = 0) -> Frame:
        """Queue a PAIR frame for the other daemon. The caller may fill it in until the next flush."""
        channel = self.channel
        frame = channel.egress.frame(PAIR, channel.remote.life, message)
        frame.flags = verb
        channel.egress.send(frame)
        return frame

    def tell(self, kind: int, shared_offset: int = 0) -> None:
        writer = self.mailbox.arena.writer()
        writer.start(kind, self.handle, 0).shared_offset = shared_offset
        writer.put()

    # What the client asks for. These raise `ProtocolError`.

    def mark(self, number: int) -> None:
        assert self.log is not None
        self.log.marked = number
        self._count(self.frame(Verb.MARK, number))

    def retract(self, offer: int) -> None:
        self._count(self.frame(Verb.RETRACT, offer))

    def replay(self) -> None:
        assert self.log is not None
        for record in self.log.replay():
            if record.kind == SEND:
                frame = self.frame(Verb.MESSAGE, record.handle << SLOT_BITS)
                frame.carry(record.memory, record.start, record.length)
            else:
                frame = self.frame(Verb.OFFER, record.message)
            frame.context, frame.tag, frame.size = record.context, record.tag, record.size
            self.mailbox.outbox.flushes.current.lend(frame)
            self._count(frame)

    def _count(self, frame: Frame) -> None:
        while self._backlog and self._backlog[0][0].acknowledged:
            self._backlog_size -= self._backlog.popleft()[1]
        self._backlog.append((frame, MESSAGE_COST + frame.length))
        self._backlog_size += MESSAGE_COST + frame.length
        if self._backlog_size > MAX_BACKLOG:
            raise ProtocolError("more for a direct link's peer than that can have acknowledged")

    # Ending a loan, and the other daemon's frames.

    def say_returned(self, verb: Verb) -> None:
        """Send a RETURN or an ABANDON. It carries the client's receipts, whose last acks may be lost."""
        self._backlog.clear()
        self._backlog_size = 0
        receipts = NOTHING if self.log is None else self.log.receipts()
        self.frame(verb).carry(receipts, 0, receipts.size)

    def pass_on(self, frame: Frame) -> bool:
        """Write a frame from the other daemon to the client's ring. Returns False if it is invalid."""
        if self.log is None or frame.flags not in _RECORDS:
            return False
        writer = self.mailbox.arena.writer()
        self._unread = max(self._unread - (writer.tail - self._ring_tail), 0) * bool(writer.overflow)
        self._ring_tail = writer.tail
        if self._unread > MAX_BACKLOG:
            return False
        self._unread += LONG_HEADER + frame.length
        kind, flags = _RECORDS[frame.flags]
        record = writer.start(kind, self.handle, frame.message)
        record.flags, record.context, record.tag, record.size = flags, frame.context, frame.tag, frame.size
        record.carry(frame.memory, frame.start, frame.length)
        writer.put()
        if kind == REPLAY:
            self.heard = frame.message >> SLOT_BITS
        return True
