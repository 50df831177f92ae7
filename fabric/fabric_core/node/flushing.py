# compile: cython
"""Tells a client when all of its earlier sends are at their receivers' nodes."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_REQUESTS
from fabric_core.node.state import Mailbox, Peer
from fabric_core.ring.records import ECHO
from fabric_core.wire.frames import Owner


class Batch(Owner):
    """The sends between two flushes. Each holds a loan until it has arrived or failed."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self.mailbox = mailbox
        self.flush = 0  # the request that closed it

    def freed(self) -> None:
        mailbox = self.mailbox
        while mailbox.batches.count:
            oldest: Batch = mailbox.batches.peek()
            if oldest.loans:
                break
            mailbox.batches.pop()
            mailbox.writer().tell(ECHO, oldest.flush, 0)


def current_batch(mailbox: Mailbox) -> Batch:
    if mailbox.batch is None:
        mailbox.batch = Batch(mailbox)
    return mailbox.batch


def flush(mailbox: Mailbox, request: int) -> None:
    if mailbox.batches.count >= MAX_REQUESTS:
        raise ProtocolError(f"more than {MAX_REQUESTS} flushes at once")
    batch = current_batch(mailbox)
    batch.flush = request
    mailbox.batch = None
    mailbox.batches.push(batch)
    batch.freed()
    if batch.loans:
        peer: Peer
        for peer in {channel.remote.peer: None for channel in mailbox.channels.values()}:
            peer.trunk.request_ack()
