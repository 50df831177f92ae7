"""The layout of a queue pair's sends, and the bounds of what it lends and registers."""

from typing import Final

from fabric_core.limits import KIB
from fabric_core.wire.header import HEADER

SEND_SIZE: Final = 8 * KIB  # and so the size of every receive buffer
SENDS: Final = 40  # outstanding on one pair
SIGNAL_EVERY: Final = 8  # sends; one completion also covers the unsignalled sends before it
BOUNCE: Final = 64 * KIB
PAIR_MEMORY: Final = SENDS * SEND_SIZE + BOUNCE
MAX_LOANS: Final = 64  # chunks that one side may ask the other to READ at a time

# A send starts with a word that says what the rest holds.
WORD: Final = 8
GREETING: Final = 1  # bytes of the handshake
STREAM: Final = 2  # bytes of frames
LOANS: Final = 3  # for each chunk: its header, then the address and the remote key of its payload
WORTH_LENDING: Final = 16 * KIB
LOAN: Final = HEADER + 2 * WORD
RECALLED: Final = "a READ was stopped because its memory was needed back"
# The `weight` per second that makes a peer busy: 256 small messages, or one large one.
BUSY: Final = 256 * KIB
LIFE: Final = 4  # sweeps that an unused registration survives
REGION_LIFE: Final = 600  # the same for a whole region, which costs far more to register again
