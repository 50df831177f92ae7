"""What a frame's header may say: its kinds and its flags."""

from enum import IntEnum
from typing import Final

from fabric_core.native.memory import Memory, allocate

HEADER: Final = 72
BUNDLE_ENTRY: Final = 24  # the header of one message in a bundle

# These concern only their own link, and have no sequence number.
ACK: Final = 1  # carries only the `ack` that every frame has
PING: Final = 2  # asks for an ack at once
GOODBYE: Final = 3  # the daemon is stopping for good
# Chunks have a sequence of their own, and are taken in any order.
CHUNK: Final = 4  # bytes of `message`, from `offset`
# The other kinds share one sequence, and are dispatched in order.
MESSAGE: Final = 5  # an envelope with its payload
OFFER: Final = 6  # an envelope whose payload waits at the sender
PULL: Final = 7  # asks for `message` up to `offset`, in chunks that cross no multiple of `size`
DONE: Final = 8  # the receiver has all that it wants of `message`
WITHDRAW: Final = 9  # the sender took `message` back
RELEASE: Final = 10  # `count` messages of `size` bytes were received; returns `credit`
LOOKUP: Final = 11  # asks for the life of the name in the payload, of the uid in `size`
INTRODUCE: Final = 12  # that name has the life `source`; grants `credit`
ABSENT: Final = 13  # that name has no life now; answers the look-up numbered `message`
ENDED: Final = 14  # the life `source` is over, for the reason in the payload
NOTE: Final = 15  # from one daemon to another; the core does not read it
PAIR: Final = 16  # about the direct links between two lives; its flags are a `Verb`
PUSH: Final = 17  # the whole payload of the offer `message`, unasked. From then on it counts as a MESSAGE

# Flags.
BUFFERABLE: Final = 1  # OFFER: the send may return before it is received
LOST: Final = 2  # WITHDRAW: the sender died. ENDED: the life was never closed
FORGET: Final = 4  # LOOKUP: nobody waits for the name any more
BUNDLE: Final = 8  # MESSAGE: the payload is `size` short messages, as `node/eager.py` packs them
TIMED: Final = 16  # OFFER: the send has a time limit
MARKS: Final = 32  # RELEASE, within a node: stands for a MARK record, and releases nothing
AGAIN: Final = 64  # OFFER: the rest, from `context`, of what was offered on a direct link as `tag`
DOUBT: Final = 128  # PING: a rail may have failed, so the receiver should try its links too
PUSHABLE: Final = 256  # PULL, RELEASE: the life `source` takes a PUSH

NOTHING: Final[Memory] = allocate(0)


class Verb(IntEnum):
    """What a PAIR frame says. Only a node whose greeting said `lends` is sent PAIR frames."""

    ASK = 1  # asks for a PROPOSE
    PROPOSE = 2  # proposes the loan `message`, with a direct link beside each link named in the payload
    AGREE = 3
    MESSAGE = 4  # a SEND from the log, whose number is in `message`
    OFFER = 5  # an OFFER from the log
    RETRACT = 6  # the offer `message` is taken back
    RETURN = 7  # the loan is refused or over, and the log is replayed. The payload has the client's receipts
    ABANDON = 8  # like RETURN, but because the life has ended
    MARK = 9  # the log's record with the number `message` may now be delivered
