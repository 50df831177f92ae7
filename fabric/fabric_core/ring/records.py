"""The kinds and flags of the records that a client and its daemon exchange through the rings."""

from typing import Final

PAD: Final = 0  # skip to the start of the ring
# Both ways. `handle` stands for the life at the other end.
SEND: Final = 1  # an envelope with its payload
OFFER: Final = 2  # an envelope of `size` bytes, known from now on as `message`
WITHDRAW: Final = 3  # `message` is taken back
PART: Final = 4  # the payload is `message`'s bytes from `offset`
ROOM: Final = 5  # what the other side waited for, in a ring or its budget, is free
# From the client.
BIND: Final = 6  # look up the address in the payload, for `size` microseconds
TAKEN: Final = 7  # the SENDs of the run in `message` were received
ACCEPT: Final = 8  # fetch `message`; to `shared_offset` if it is SHARED
DECLINE: Final = 9  # consume `message` without its payload
REDIRECT: Final = 10  # stop writing `message` to its `shared_offset`
FILLED: Final = 11  # answers the oldest FILL
DRAINED: Final = 12  # answers the oldest DRAIN
FLUSH: Final = 13  # answered by an ECHO, once every earlier send is at its receiver's node
FREE: Final = 14  # the region of `shared_offset` is no longer used
CLOSE: Final = 15  # end the life; the sends already offered go on
# From the daemon.
BOUND: Final = 16  # the address in the payload has the life `handle`
ABSENT: Final = 17  # the payload is an address, a space, and why it has no life
# Its `message` is 1 if the life was never closed: its process died or was evicted, or its node was lost.
ENDED: Final = 18  # the life is over, for the reason in the payload, after `size` returned sends
FILL: Final = 19  # copy `size` bytes of `message`, from `offset`, to `shared_offset`
DRAIN: Final = 20  # copy them from `shared_offset`
SENT: Final = 21  # the daemon has finished with `message`'s buffer
RECEIVED: Final = 22  # `message` is whole
# From the client, and back.
ECHO: Final = 23  # every earlier record has been obeyed
# About direct rings, which `shared_offset` names. SHARED marks what the daemon tells the writer.
CONNECT: Final = 24  # from a client: lend me one, or direct links, to `handle`. From the daemon: here it is
MARK: Final = 25  # both ways, in order with the envelopes: the epoch, or a log's record, `message` is due
NUDGE: Final = 26  # from a client: wake the other end
GONE: Final = 27  # from the daemon: the other end is. From a client: I let go; FAILED if the ring is corrupt
# About the direct links to `handle`.
LINKS: Final = 28  # from the daemon: the lender has them, and their log is at `shared_offset`
UNLINK: Final = 29  # from the daemon: let go. From a client: I have; FAILED if link `message` had a forgery
STIR: Final = 30  # from a client: I have written, so watch them again
REPLAY: Final = 31  # from a client: send my log by the trunk. From the daemon: a record of the peer's log
REPLAYED: Final = 32  # from the daemon: the peer has let go, and left the receipts in the payload
RETRACT: Final = 33  # both ways: the offer `message` is taken back
# From the daemon, to a client that has set TAKES_PUSHES.
PUSH: Final = 34  # the whole payload of the offer `message`. It takes a receipt, as a SEND does

# Flags.
BUFFERABLE: Final = 1  # OFFER: the send may return before it is received
SHARED: Final = 2  # OFFER, ACCEPT: the buffer is in shared memory, at `shared_offset`
FAILED: Final = 4  # SENT, WITHDRAW: the peer was lost. ENDED: returned sends were discarded
REFUSED: Final = 8  # FILLED: the buffer is gone. SENT, WITHDRAW: taken back before it returned
UNMATCHED: Final = 16  # WITHDRAW from the client: only if no receive has matched it
ONCE: Final = 32  # BIND: wait only for the node, and take its first answer. UNLINK: free the log too
TIMED: Final = 64  # OFFER: the send has a time limit; the daemons only pass it on
TOUCHED: Final = 128  # WITHDRAW to the client: part of the message may lie in its shared buffer
# OFFER: the rest, from `context`, of a link's or a ring's offer `tag`. CONNECT: this daemon relays those.
AGAIN: Final = 256  # REPLAY: it is an OFFER
MARKED: Final = 512  # in a log: the record is not due before its MARK

SHORT_HEADER: Final = 32  # of a SEND
LONG_HEADER: Final = 64

# A place is a region and an offset in it. Region 0 is the arena.
OFFSET_BITS: Final = 40
OFFSET_MASK: Final = (1 << OFFSET_BITS) - 1

# A run is a number of received SENDs with one handle and size: from the top, the handle, size and count.
RUN_HANDLE_SHIFT: Final = 25
RUN_SIZE_SHIFT: Final = 8
RUN_SIZE_MASK: Final = (1 << RUN_HANDLE_SHIFT - RUN_SIZE_SHIFT) - 1
RUN_COUNT_MASK: Final = (1 << RUN_SIZE_SHIFT) - 1
