"""The daemon's view of a pair's log, which the client may be writing. See `client/libnf/state/pair.h`."""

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
        self.replayed = replayed  # the position up to which the log has been sent on the trunk
        self.marked = marked  # the number of the last record whose MARK has been sent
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

    def mark_asleep(self) -> None:
        """Ask the client to send STIR on its next write. Check the links once more after this call."""
        self._memory.publish(ASLEEP, 1)
        fence()

    def is_asleep(self) -> bool:
        return self.word(ASLEEP) != 0

    def replay(self) -> Iterator[Record]:
        """Yield copies of the records that are neither acknowledged nor replayed. Raises `ProtocolError`.

        It stops at a record whose MARK has not been sent yet.
        """
        tail = self.word(TAIL)
        for _ in range(LOG_SIZE // SHORT_HEADER + 2):  # bounded: a client could keep moving the head
            if (position := max(self.word(HEAD), self.replayed)) >= tail:
                return
            at = position % LOG_SIZE
            first = self._memory.get(LOG_HEADER + (at & -8))
            size = LOG_SIZE - at if first == PAD else footprint(first)
            sound = not at % 8 and 0 <= first >> 32 <= MAX_INLINE and size <= LOG_SIZE - at
            copy = self._memory.clone(LOG_HEADER + at, size) if sound and first != PAD else None
            fence()
            if self.word(HEAD) > position:  # the record was acknowledged, and perhaps overwritten, meanwhile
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
