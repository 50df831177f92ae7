# compile: cython
"""A channel, and how it is cleared away once one of its ends is gone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from fabric_core.limits import MILLISECOND, NEVER, SECOND
from fabric_core.node.egress import Egress, Remote
from fabric_core.node.receiving import Inbox, Receiver
from fabric_core.node.sending import Outbox, Sender
from fabric_core.ring.records import ENDED, FAILED
from fabric_core.trunk.trunk import Progress

PAUSE: Final = 1 * MILLISECOND  # between two slices of a sweep, so that other work gets its turn


class Channel:
    """All the traffic, in both directions, between a local endpoint and one life of another endpoint."""

    def __init__(self, outbox: Outbox, inbox: Inbox, egress: Egress, remote: Remote) -> None:
        self.egress = egress
        self.remote = remote
        self.sender = Sender(outbox, egress, remote)
        self.receiver = Receiver(inbox, egress, remote)
        self.open = True  # neither life has ended
        self.on_end: Callable[[], None] | None = None  # called when the remote life ends

    def close(self) -> None:
        """Stop receiving, because the local life is over."""
        self.open = False
        self.receiver.release()
        self.receiver.fail()

    def remote_ended(self, reason: str, died: bool) -> None:
        self.open = False
        writer = self.sender.outbox.arena.writer()
        record = writer.start(ENDED, self.remote.handle, int(died))
        record.size = self.sender.handed
        record.flags = FAILED if self.sender.any_returned() else 0
        writer.put_text(reason[:1000])
        self.sender.abandon()
        if self.on_end is not None:
            self.on_end()
            self.on_end = None

    def sweep(self, quota: int) -> int:
        count = self.sender.sweep(quota)
        return count + self.receiver.sweep(quota - count)

    def unswept(self) -> bool:
        return self.sender.unswept() or (self.receiver.failed and not self.receiver.settled())

    def over(self) -> bool:
        """For a channel that is not open: whether nothing that the ended life sent is left."""
        return self.sender.settled() if not self.remote.ended else self.receiver.settled()

    def on_loan(self) -> bool:
        """Whether a link or the client still uses memory that must be given back to this channel."""
        return bool(self.sender.lingering or self.sender.bounce_buffers or self.receiver.staged)


class Reaper:
    """Ends the pending sends of dead channels, a slice at a time, and finds the channels to forget."""

    def __init__(self, progress: Progress, quota: int) -> None:
        self.due: int = NEVER
        self.watched: dict[Channel, None] = {}
        self._progress = progress
        self._quota = quota
        self._pause: int = PAUSE

    def review(self, channel: Channel) -> None:
        """Schedule a sweep if one is needed. Call it after each record or frame of a closed channel."""
        if channel.unswept() or channel.over():
            self.watched[channel] = None
            self._pause = PAUSE
            self.due = min(self.due, self._progress.now() + PAUSE)
            self._progress.wake_by(self.due)

    def sweep(self, channels: list[Channel]) -> bool:
        """Sweep one slice, which is usually enough. Returns whether there was anything to sweep."""
        left = self._quota
        channel: Channel
        for channel in channels:
            left -= channel.sweep(left)
            self.review(channel)
        return left < self._quota

    def collect(self) -> list[Channel]:
        """Take the next slice, and return the channels of which nothing is left."""
        channels: list[Channel] = list(self.watched)
        pause = min(2 * self._pause, SECOND)  # back off: a dead link or a stopped client may take long
        self._pause = PAUSE if self.sweep(channels) else pause
        finished: list[Channel] = []
        channel: Channel
        for channel in channels:
            if channel.unswept() or (channel.over() and channel.on_loan()):
                continue
            del self.watched[channel]
            if channel.over():
                channel.receiver.release()
                finished.append(channel)
        self.due = self._progress.now() + self._pause if self.watched else NEVER
        return finished
