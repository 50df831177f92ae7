# compile: cython
"""What bounds unreceived messages: each sender's budget, and the credit that a receiver grants a node.

The budget decides whether a send may return before its receive. Credit decides whether the payload
then goes with the envelope or waits in the sender's daemon. One RELEASE gives both back.
"""

from __future__ import annotations

from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MAX_INLINE, MIB, MILLISECOND, NEVER
from fabric_core.node.state import CREDIT_POOL, Channel, Home, Mailbox, Presence
from fabric_core.ring.layout import RECEIPTS, REFUNDED_BYTES, REFUNDED_COUNT, WANTS_REFUND, may_buffer
from fabric_core.ring.records import ROOM, RUN_COUNT_MASK, RUN_HANDLE_SHIFT, RUN_SIZE_MASK, RUN_SIZE_SHIFT
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import RELEASE

FREE_PAYLOAD: Final = 256  # costs about what a bare envelope does, so it needs no credit
FIRST_GRANT: Final = 256 * KIB
MAX_GRANT: Final = 4 * MIB
RELEASE_COUNT: Final = 2048
RELEASE_DELAY: Final = 10 * MILLISECOND


def cost(size: int) -> int:
    return size if size > FREE_PAYLOAD else 0


def charge(mailbox: Mailbox, size: int) -> None:
    """Count a send as buffered. The client keeps the same count, so only a broken one oversteps."""
    if size > mailbox.eager_limit or not may_buffer(
        mailbox.buffered_count - mailbox.refunded_count,
        mailbox.buffered_bytes - mailbox.refunded_bytes,
        mailbox.arena_size,
    ):
        raise ProtocolError(f"a buffered send of {size} bytes is over the endpoint's budget")
    mailbox.buffered_count += 1
    mailbox.buffered_bytes += size


def refund(mailbox: Mailbox, count: int, size: int) -> None:
    mailbox.refunded_count += count
    mailbox.refunded_bytes += size
    if mailbox.attached:
        mailbox.arena.publish(REFUNDED_BYTES, mailbox.refunded_bytes)
        mailbox.arena.publish(REFUNDED_COUNT, mailbox.refunded_count)
        if mailbox.arena.exchange(WANTS_REFUND, 0):
            mailbox.writer().tell(ROOM, 0, 0)


def grant(home: Home, presence: Presence) -> int:
    """A first grant, or a doubling. Once half of the pool is out, only small first grants are made."""
    if home.credit_pool > CREDIT_POOL // 2:
        more = min(presence.granted or FIRST_GRANT, MAX_GRANT - presence.granted)
    else:
        more = 0 if presence.granted else home.credit_pool // 8192
    presence.granted += more
    home.credit_pool -= more
    return more


def collect_receipts(mailbox: Mailbox) -> bool:
    """Take the run of receipts that is in no record yet. Returns whether there was one."""
    if not mailbox.attached or not mailbox.arena.acquire(RECEIPTS):
        return False
    taken(mailbox, mailbox.arena.exchange(RECEIPTS, 0))
    return True


def taken(mailbox: Mailbox, run: int) -> None:
    """The local client has received a run of messages that came with their payloads."""
    channel: Channel | None = mailbox.channels.get(run >> RUN_HANDLE_SHIFT)
    if channel is None or not mailbox.open:  # closing has settled every receipt
        return
    count: int = run & RUN_COUNT_MASK
    size: int = run >> RUN_SIZE_SHIFT & RUN_SIZE_MASK
    if not 0 < count <= channel.untaken_count or size > MAX_INLINE or count * size > channel.untaken_bytes:
        raise ProtocolError("a receipt for a message that was never delivered")
    channel.untaken_count -= count
    channel.untaken_bytes -= count * size
    channel.owed_count += count
    channel.owed_bytes += count * size
    channel.owed_credit += count * cost(size)
    if channel.owed_count >= RELEASE_COUNT or 4 * channel.owed_credit > channel.presence.granted:
        release(channel)
    elif not channel.owing:
        channel.owing = True
        home = channel.mailbox.home
        home.owing.push(channel)
        home.release_at = min(home.release_at, home.progress.now() + RELEASE_DELAY)
        home.progress.wake_by(home.release_at)
    if channel.remote.ended and not channel.untaken_count:
        release(channel)
        channel.tidy()


def release(channel: Channel) -> None:
    if not channel.owed_count:
        return
    frame = channel.frame(RELEASE, 0)
    frame.count = channel.owed_count
    frame.size = channel.owed_bytes
    frame.credit = channel.owed_credit
    if channel.presence.starved:  # and since messages are being received, more credit would be used well
        channel.presence.starved = False
        frame.credit += grant(channel.mailbox.home, channel.presence)
    channel.owed_count = channel.owed_bytes = channel.owed_credit = 0
    channel.send(frame)


def release_all(home: Home) -> None:
    home.release_at = NEVER
    while home.owing.count:
        channel: Channel = home.owing.pop()
        channel.owing = False
        release(channel)


def released(channel: Channel, frame: Frame) -> bool:
    """Take a RELEASE. False if it makes no sense."""
    if frame.count > channel.unreleased_count or frame.size > channel.unreleased_bytes:
        return False
    channel.remote.credit = min(channel.remote.credit + min(frame.credit, MAX_GRANT), MAX_GRANT)
    channel.unreleased_count -= frame.count
    channel.unreleased_bytes -= frame.size
    refund(channel.mailbox, frame.count, frame.size)
    channel.tidy()
    return True
