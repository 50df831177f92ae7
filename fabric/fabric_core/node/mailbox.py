# compile: cython
"""A local endpoint: checks its client's records, and passes each to its channel."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_MESSAGE, MAX_REQUESTS
from fabric_core.node.arena import Arena
from fabric_core.node.channel import Channel, Reaper
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.receiving import Inbox, Receiver, Releases
from fabric_core.node.sending import Outbox, Segment
from fabric_core.node.states import CLOSING, DETACHED, OPEN, MailboxState
from fabric_core.ring.layout import MESSAGE_COST, POSTED, RECEIPTS
from fabric_core.ring.records import (
    ACCEPT,
    BOUND,
    DECLINE,
    DRAINED,
    FAILED,
    FILLED,
    FLUSH,
    OFFER,
    PART,
    REDIRECT,
    REFUSED,
    RUN_COUNT_MASK,
    RUN_HANDLE_SHIFT,
    RUN_SIZE_MASK,
    RUN_SIZE_SHIFT,
    SENT,
    SHARED,
    WITHDRAW,
)
from fabric_core.ring.ring import Record


class Mailbox:
    """One life of a local endpoint. It lasts until the client is gone and its sends are finished."""

    def __init__(
        self,
        uid: int,
        pid: int,
        name: str,
        arena: Arena,
        eager_limit: int,
        releases: Releases,
        reaper: Reaper,
    ) -> None:
        self.life: int = arena.life
        self.uid = uid
        self.pid = pid
        self.name = name
        self.state: MailboxState = OPEN
        self.arena = arena
        self.outbox = Outbox(arena, eager_limit)
        self.inbox = Inbox(arena, releases)
        self.channels: dict[int, Channel] = {}  # by handle
        self.lookups = 0  # the number of names that it waits for
        self.unread_answers = 0  # requests served since the completion ring last had room
        self.stalled = False  # its next record waits for the daemon to have memory
        self.violation = ""  # why the client must be evicted, if another part has found it corrupt
        self._recent: Channel | None = None  # the channel of the last send
        self._reaper = reaper

    def connect(self, egress: Egress, remote: Remote) -> Channel:
        channel = self.channels[remote.handle] = Channel(self.outbox, self.inbox, egress, remote)
        self.arena.writer().start(BOUND, remote.handle, 0)
        self.arena.completions.put_text(f"{remote.node}/{remote.name}")
        return channel

    # For reports.

    def posted(self) -> int:
        return 0 if self.state is DETACHED else max(self.arena.memory.acquire(POSTED), 0)

    def unexpected(self) -> int:
        """Count the messages that have reached this node, and that no receive has taken."""
        return sum([channel.receiver.unreceived() for channel in self.channels.values()])

    def unreceived(self) -> dict[str, int]:
        """Count the unexpected messages and those in mid-transfer, by sender's address."""
        return {
            f"{channel.remote.node}/{channel.remote.name}": count
            for channel in self.channels.values()
            if (count := channel.receiver.unreceived() + len(channel.receiver.transfers))
        }

    def awaits_receipts(self) -> bool:
        channel: Channel
        for channel in self.channels.values():  # noqa: SIM110 (a generator would not be compiled)
            if channel.receiver.untaken_count:
                return True
        return False

    def extra_charge(self) -> int:
        """The bytes that this mailbox costs its user on top of the `Account`.

        They are its unreceived sends and, once the client is gone, the arena that those sends keep mapped.
        """
        kept = self.arena.charge() if self.state is DETACHED and self.arena.send_pool.claims else 0
        return self.outbox.budget.size + self.outbox.budget.count * MESSAGE_COST + kept

    # The eager path.

    def send(self, record: Record) -> None:
        self.outbox.budget.charge(record.length)
        channel = self._recent
        if channel is None or channel.remote.handle != record.handle or not channel.open:
            channel = self._recent = self._channel_to(record.handle)
        if channel is None:
            self.outbox.budget.refund(1, record.length)
        else:
            channel.sender.send(record)

    def _channel_to(self, handle: int) -> Channel | None:
        """Return the open channel to `handle`, or None if that life has ended without the client knowing."""
        if self.state is not OPEN:
            raise ProtocolError("a send after its close")
        channel: Channel | None = self.channels.get(handle)
        return channel if channel is not None and channel.open else None

    def taken(self, run: int) -> None:
        """Handle a receipt for a run of eager messages. `ring/records.py` has the format of `run`."""
        channel: Channel | None = self.channels.get(run >> RUN_HANDLE_SHIFT)
        if channel is not None:
            channel.receiver.taken(run & RUN_COUNT_MASK, run >> RUN_SIZE_SHIFT & RUN_SIZE_MASK)
            if not channel.open:
                self._reaper.review(channel)

    def collect_receipts(self) -> bool:
        """Take the receipts that the client has left in the arena's header.

        Returns whether there were any.
        """
        header = self.arena.memory
        if not header.size or not header.acquire(RECEIPTS):
            return False
        self.taken(header.exchange(RECEIPTS, 0))
        return True

    # Rendezvous.

    def obey(self, record: Record) -> None:
        kind = record.kind
        if kind == OFFER:
            self._offer(record)
        elif kind == FILLED:
            self._filled(record.flags & REFUSED != 0)
        elif kind == DRAINED:
            self._drained()
        elif kind == FLUSH:
            self._flush(record.message)
        elif kind in (PART, WITHDRAW, ACCEPT, DECLINE, REDIRECT):
            self._on_channel(record)
        else:
            raise ProtocolError(f"a corrupt ring record of kind {kind}")

    def _on_channel(self, record: Record) -> None:
        if not record.handle:
            raise ProtocolError("a record with no handle. Its nodefabric may be older than the daemon's")
        channel: Channel | None = self.channels.get(record.handle)
        too_late = record.kind == PART and (channel is None or not channel.sender.take_part(record))
        if too_late and not record.offset:  # the client has charged its budget, so refund it
            self.outbox.budget.charge(record.size)
            self.outbox.budget.refund(1, record.size)
        if channel is None:
            return
        if record.kind == ACCEPT:
            channel.receiver.accept(record)
        elif record.kind == DECLINE:
            channel.receiver.decline(record)
        elif record.kind == REDIRECT:
            channel.receiver.redirect(record)
        elif record.kind == WITHDRAW:
            channel.sender.withdraw(record)
        if not channel.open:
            self._reaper.review(channel)

    def _offer(self, record: Record) -> None:
        outbox = self.outbox
        if record.message <= outbox.last_offer or record.message & 1 or record.size > MAX_MESSAGE:
            raise ProtocolError(f"a corrupt offer: message {record.message}, of {record.size} bytes")
        if outbox.unfinished >= 3 * MAX_REQUESTS:
            raise ProtocolError(f"more than {MAX_REQUESTS} pending sends")
        shared_offset = record.shared_offset if record.flags & SHARED else -1
        if shared_offset >= 0 and self.arena.region_at(shared_offset, record.size) is None:
            raise ProtocolError(f"a buffer of {record.size} bytes lies outside the endpoint's shared memory")
        outbox.last_offer = record.message
        channel = self._channel_to(record.handle)
        if channel is None:
            self.arena.writer().tell(SENT, record.message, FAILED)
        else:
            channel.sender.offer(record, shared_offset)

    def _filled(self, refused: bool) -> None:
        if not self.outbox.filling.count:
            raise ProtocolError("an answer to a request for payload that was never made")
        segment: Segment = self.outbox.filling.peek()
        segment.sender.filled(segment, refused)
        self.outbox.filling.pop()  # only now: if `filled` raises, `detach` must still find the segment

    def _drained(self) -> None:
        if not self.inbox.draining.count:
            raise ProtocolError("a receipt for payload that was never delivered")
        receiver: Receiver
        receiver, bounce_offset = self.inbox.draining.pop()
        receiver.drained(bounce_offset)

    def _flush(self, request: int) -> None:
        flushes = self.outbox.flushes
        if flushes.current.loans:
            channel: Channel
            for channel in self.channels.values():
                channel.egress.trunk.request_ack()
        flushes.close(request, self.outbox.last_offer)
        flushes.answer()

    # Ending.

    def close(self) -> None:
        """End the life. The sends that were already offered go on."""
        self.state = CLOSING
        channel: Channel
        for channel in self.channels.values():
            channel.close()
        self._reaper.sweep(list(self.channels.values()))

    def detach(self) -> None:
        """Clean up after a client that is gone, and answer its FILLs and DRAINs for it."""
        self.state = DETACHED
        self.arena.unmap()
        channel: Channel
        for channel in self.channels.values():
            channel.close()
            channel.sender.abandon()
        while self.outbox.filling.count:
            self._filled(True)
        while self.inbox.draining.count:
            self._drained()
        self._reaper.sweep(list(self.channels.values()))


class Registry:
    """The mailboxes of a node."""

    def __init__(self) -> None:
        self.by_life: dict[int, Mailbox] = {}
        self.by_name: dict[tuple[int, str], Mailbox] = {}  # the open ones, by uid and name
        self.serial = 0  # the last life, handle or look-up number given out

    def add(self, mailbox: Mailbox) -> None:
        self.by_life[mailbox.life] = mailbox
        if mailbox.state is OPEN:
            self.by_name[mailbox.uid, mailbox.name] = mailbox

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial
