"""The kinds and flags of the records that a client and its daemon exchange through the rings.

Words in backquotes are the fields of a `Record`. `handle` stands for the life at the other end. After
changing a number, run `tools/c_constants.py`, which passes it on to the client library.
"""

from typing import Final

# Kinds that go both ways.
PAD: Final = 0  # the next record is at the start of the ring
SEND: Final = 1  # an envelope with its payload
OFFER: Final = 2  # the envelope of a message of `size` bytes, which later records call `message`
WITHDRAW: Final = 3  # the offer `message` is taken back
PART: Final = 4  # the payload is the part of `message` that starts at `offset`
ROOM: Final = 5  # the space that the other side waits for, in a ring or in its budget, is free
# From the client.
BIND: Final = 6  # look up the address in the payload, and wait up to `size` microseconds for it
TAKEN: Final = 7  # a receipt for the run of SENDs that `message` describes
ACCEPT: Final = 8  # fetch the payload of `message`; with SHARED, straight to `shared_offset`
DECLINE: Final = 9  # consume `message` without its payload
REDIRECT: Final = 10  # stop writing `message` to the shared buffer that its ACCEPT named
FILLED: Final = 11  # answers the oldest FILL
DRAINED: Final = 12  # answers the oldest DRAIN
FLUSH: Final = 13  # asks for an ECHO once every earlier send is at its receiver's node
FREE: Final = 14  # the region that `shared_offset` lies in is no longer used
CLOSE: Final = 15  # end this life; the sends that are already offered go on
# From the daemon.
BOUND: Final = 16  # the address in the payload has the life `handle`
ABSENT: Final = 17  # a look-up failed; the payload is the address, a space and the reason
# The life `handle` is over, for the reason in the payload. The daemon had `size` returned sends to it.
# `message` is 1 if the life was never closed: its process died or was evicted, or its node was lost.
ENDED: Final = 18
FILL: Final = 19  # copy `size` bytes of `message`, from `offset`, to the bounce buffer at `shared_offset`
DRAIN: Final = 20  # the reverse: copy that part of `message` out of the bounce buffer
SENT: Final = 21  # the daemon has finished with the send buffer of `message`
RECEIVED: Final = 22  # all of `message` has been delivered
# From the client, and sent back once the daemon has obeyed every earlier record.
ECHO: Final = 23
# About direct rings. `shared_offset` is the ring's offset in the pool. SHARED marks a record for its writer.
CONNECT: Final = 24  # a client asks for a ring, or for links, to `handle`; the daemon answers with the ring
# Goes both ways, in order with the envelopes. The reader may now take a direct ring's records of the epoch
# `message`, or a direct link's record of that number.
MARK: Final = 25
NUDGE: Final = 26  # a client asks the daemon to wake the other end
# From the daemon: the other end is gone. From a client: it lets go, with FAILED if the ring is corrupt.
GONE: Final = 27
# About the direct links to `handle`.
LINKS: Final = 28  # their sockets wait at the lender socket, and their log is at `shared_offset`
UNLINK: Final = 29  # the daemon recalls them; the client confirms, FAILED if link `message` had a forgery
STIR: Final = 30  # the client has written to links that the daemon had stopped watching
REPLAY: Final = 31  # a client asks to have its log sent by the trunk; the daemon delivers each such record
REPLAYED: Final = 32  # the peer has given up the links; the payload holds its last receipts
RETRACT: Final = 33  # both ways: the offer `message`, which was made on a link, is taken back
# From the daemon, to a client that has set TAKES_PUSHES.
PUSH: Final = 34  # the whole payload of the offer `message`. It needs a receipt, as a SEND does

# Flags.
BUFFERABLE: Final = 1  # OFFER: the send may return before it is received
SHARED: Final = 2  # OFFER, ACCEPT: the buffer is in shared memory, at `shared_offset`
FAILED: Final = 4  # SENT, WITHDRAW: the peer was lost. ENDED: returned sends were discarded
REFUSED: Final = 8  # FILLED: the buffer is gone. SENT, WITHDRAW: the send was taken back before it returned
UNMATCHED: Final = 16  # WITHDRAW from the client: do so only if no receive has matched the offer
ONCE: Final = 32  # BIND: wait only for the node, and take its first answer. UNLINK: free the log too
TIMED: Final = 64  # OFFER: the send has a time limit; the daemons only pass the flag on
TOUCHED: Final = 128  # WITHDRAW to the client: part of the message may lie in its shared buffer
# OFFER: this offers again what is left, from the offset `context`, of a direct link's or ring's offer `tag`.
# CONNECT: this daemon relays such offers. REPLAY: the replayed record is an OFFER.
AGAIN: Final = 256
MARKED: Final = 512  # in a log: the record must not be delivered before its MARK

SHORT_HEADER: Final = 32  # the size of a SEND's header, which ends after `tag`
LONG_HEADER: Final = 64  # the size of any other header

# A `shared_offset` has a region's number in its high bits, and an offset into that region in its low bits.
# Region 0 is the arena.
OFFSET_BITS: Final = 40
OFFSET_MASK: Final = (1 << OFFSET_BITS) - 1

# A run is one word that stands for several received SENDs with the same handle and size. From the high bits
# down, it holds the handle, the size and the count.
RUN_HANDLE_SHIFT: Final = 25
RUN_SIZE_SHIFT: Final = 8
RUN_SIZE_MASK: Final = (1 << RUN_HANDLE_SHIFT - RUN_SIZE_SHIFT) - 1
RUN_COUNT_MASK: Final = (1 << RUN_SIZE_SHIFT) - 1
