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

PAUSE: Final = 1 * MILLISECOND  # between slices, which is the others' time


class Channel:
    """All that passes between a local endpoint and one life of another."""

    def __init__(self, outbox: Outbox, inbox: Inbox, egress: Egress, remote: Remote) -> None:
        self.egress = egress
        self.remote = remote
        self.sender = Sender(outbox, egress, remote)
        self.receiver = Receiver(inbox, egress, remote)
        self.open = True  # both lives go on
        self.on_end: Callable[[], None] | None = None  # of the remote life

    def close(self) -> None:
        """The local life is over."""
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
        """One end is gone, and nothing that it sent is left."""
        return self.sender.settled() if not self.remote.ended else self.receiver.settled()

    def on_loan(self) -> bool:
        """A link or the client still has memory that it must get back."""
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
        """After each record or frame for a channel that is not open."""
        if channel.unswept() or channel.over():
            self.watched[channel] = None
            self._pause = PAUSE
            self.due = min(self.due, self._progress.now() + PAUSE)
            self._progress.wake_by(self.due)

    def sweep(self, channels: list[Channel]) -> bool:
        """One slice, which is usually all there is. Returns whether it found anything."""
        left = self._quota
        channel: Channel
        for channel in channels:
            left -= channel.sweep(left)
            self.review(channel)
        return left < self._quota

    def collect(self) -> list[Channel]:
        """Take the next slice, and return the channels of which nothing is left."""
        channels: list[Channel] = list(self.watched)
        pause = min(2 * self._pause, SECOND)  # a link that is down, or a stopped client, may take long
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
