"""The sizes and times on which several parts of a trunk agree."""

from typing import Final

from fabric_core.limits import KIB, MIB, MILLISECOND

ACK_BYTES: Final = 16 * KIB  # once this much is unacknowledged, an ack is due
URGENT_BYTES: Final = 64 * KIB  # and with this much it may not be deferred; see `Progress.defers_acks`
ACK_PAUSE: Final = 250  # µs for which an ack that is due is deferred
ACK_STREAK: Final = 16  # acks are deferred after this many prompt answers in a row
ACK_DELAY: Final = 1 * MILLISECOND  # how long an ack waits for an outgoing frame to carry it
# A link is suspect when an ack is this late, on top of four round trips.
SUSPECT_AFTER: Final = 150 * MILLISECOND
SMALL: Final = 1 * KIB
MAX_WINDOW: Final = 32 * MIB
WINDOW: Final = 1 << 14  # how far a sequence may run ahead of its oldest unacknowledged frame
