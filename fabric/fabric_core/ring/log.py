"""The daemon's view of a pair's log, which the client writes meanwhile. See `client/libnf/state/pair.h`."""

from collections.abc import Iterator

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_INLINE
from fabric_core.native.memory import Memory, fence
from fabric_core.ring.layout import (
    ASLEEP,
    HEAD,
    LOG_HEADER,
    LOG_RECEIPTS,
    LOG_RECEIPTS_SIZE,
    LOG_SIZE,
    LOG_SLOT,
    TAIL,
)
from fabric_core.ring.records import LONG_HEADER, MARKED, OFFER, PAD, SEND, SHORT_HEADER
from fabric_core.ring.ring import Record, footprint


class Log:
    """The records that an endpoint has sent on direct links, and that its peer has yet to acknowledge."""

    def __init__(self, logs: Memory, offset: int, replayed: int = 0, marked: int = 0) -> None:
        self.offset = offset
        self.replayed = replayed  # a position
        self.marked = marked  # the number of the record whose MARK went last
        self._memory = logs.part(offset, LOG_SLOT)

    def clear(self) -> None:
        for at in range(0, LOG_HEADER, 32):
            self._memory.put4(at, 0, 0, 0, 0)

    def word(self, at: int) -> int:
        return max(self._memory.acquire(at), 0)

    def receipts(self) -> Memory:
        return self._memory.clone(LOG_RECEIPTS, LOG_RECEIPTS_SIZE)

    def oldest(self) -> int | None:
        """The position of the first record that is neither acknowledged nor replayed."""
        position = max(self.word(HEAD), self.replayed)
        return position if position < self.word(TAIL) else None

    def doze(self) -> None:
        """Ask for a STIR with the client's next write. Look at the links once more after this."""
        self._memory.publish(ASLEEP, 1)
        fence()

    def dozes(self) -> bool:
        return self.word(ASLEEP) != 0

    def replay(self) -> Iterator[Record]:
        """Copies of those records, as far as their MARKs have gone. Raises `ProtocolError`."""
        tail = self.word(TAIL)
        for _ in range(LOG_SIZE // SHORT_HEADER + 2):  # a client could move its head for ever
            if (position := max(self.word(HEAD), self.replayed)) >= tail:
                return
            at = position % LOG_SIZE
            first = self._memory.get(LOG_HEADER + (at & -8))
            size = LOG_SIZE - at if first == PAD else footprint(first)
            sound = not at % 8 and 0 <= first >> 32 <= MAX_INLINE and size <= LOG_SIZE - at
            copy = self._memory.clone(LOG_HEADER + at, size) if sound and first != PAD else None
            fence()
            if self.word(HEAD) > position:  # it was acknowledged meanwhile, and perhaps overwritten
                continue
            if not sound or not size <= tail - position <= LOG_SIZE:
                break
            if copy is not None:
                record = _decode(first, copy)
                if record.flags & MARKED and record.handle > self.marked:
                    return
                yield record
            self.replayed = position + size
        raise ProtocolError("a corrupt log for a direct link")


def _decode(first: int, copy: Memory) -> Record:
    record = Record()
    if first & 0xFF == SEND or (first & 0xFF == OFFER and copy.size == LONG_HEADER):
        record.decode(first, copy, 0)
    if record.context | record.tag | record.message | record.size < 0 or not 0 < record.handle < 1 << 54:
        raise ProtocolError("a corrupt record in the log for a direct link")
    return record
