"""The kinds of datagram, and the sizes and times on which both ends of a link agree."""

from typing import Final

from fabric_core.limits import KIB, MIB, MILLISECOND

MARK: Final = 0x464E  # "NF"
PREFIX: Final = 16
STREAM_HEADER: Final = 56

# The datagrams of a link. Their token is a secret from the link's handshake.
STREAM: Final = 1  # an ack, and any bytes of the link's stream
PROBE: Final = 2  # padding, to learn whether its size fits the path
ECHO: Final = 3  # answers a PROBE with one word: the size that arrived
CLOSE: Final = 4  # the link is gone, for the reason that follows
# The datagrams of a handshake. Their token is the dialler's number for the attempt.
HELLO: Final = 5
WELCOME: Final = 6
PROOF: Final = 7
FORGOTTEN: Final = 8  # answers a proof that belongs to no handshake

SPAN: Final = 4 * MIB  # how far a stream may run ahead of its first missing byte
MAP_BITS: Final = 63
MAX_DELAY: Final = (1 << 20) - 1
MAX_REASON: Final = 200
RESET: Final = "the peer has closed it, or restarted"  # what a CLOSE with no reason means
ACK_DELAY: Final = 1 * MILLISECOND  # how long the ack of a single datagram waits for data to carry it
GRANULARITY: Final = 1 * MILLISECOND  # of timers
FIRST_WINDOW: Final = 32 * KIB
