"""The sizes and times on which several parts of a trunk agree."""

from typing import Final

from fabric_core.limits import KIB, MIB, MILLISECOND

ACK_BYTES: Final = 16 * KIB  # this much is acknowledged at once, without waiting for a ride
ACK_DELAY: Final = 1 * MILLISECOND  # how long an ack waits for a frame to ride on
SUSPECT_AFTER: Final = 150 * MILLISECOND  # without an ack, on top of the round trip, before a link is suspect
SMALL: Final = 1 * KIB
MAX_WINDOW: Final = 32 * MIB
WINDOW: Final = 1 << 14  # numbers that a sequence may run ahead of its oldest unacknowledged frame
