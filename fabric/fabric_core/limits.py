"""The format versions, and the limits that several parts share. docs/reference/limits.md is for users."""

from typing import Final

KIB: Final = 1 << 10
MIB: Final = 1 << 20

# Times in the core are integer microseconds on a monotonic clock.
MILLISECOND: Final = 1000
SECOND: Final = 1000 * MILLISECOND
NEVER: Final = 1 << 62

OLDEST_WIRE_VERSION: Final = 2
WIRE_VERSION: Final = 2
RING_VERSION: Final = 1
OLDEST_STATE_VERSION: Final = 2
STATE_VERSION: Final = 2  # of a snapshot

MAX_NAME: Final = 128
MAX_TAG: Final = (1 << 63) - 1
MAX_MESSAGE: Final = 1 << 40
MAX_INLINE: Final = 64 * KIB  # payload of an ordered frame or a ring record
MAX_CHUNK: Final = 256 * KIB
MAX_CONTROL_MESSAGE: Final = 16 * MIB
MAX_CONTROL_REQUEST: Final = 256 * KIB  # from a client; the limit above is for replies
MAX_HANDSHAKE_MESSAGE: Final = 16 * KIB
MAX_PENDING_HANDSHAKES: Final = 256
MAX_RAILS: Final = 32
MAX_INNER_RAILS: Final = 8  # found on interfaces that lead only to containers or guests
MAX_ALIASES: Final = 64  # further addresses at which a rail answers
MAX_KNOWN_NODES: Final = 1 << 14  # whose addresses a node learns from its peers
MAX_LINKS: Final = 64  # to one peer on one rail
MAX_CONFIG: Final = 4 * MIB
MIN_KEY: Final = 16
MAX_KEY: Final = 4 * KIB
MAX_KEYS: Final = 8  # that a node accepts at once

MAX_ENDPOINTS: Final = 4096  # on one node
MAX_ENDPOINTS_PER_USER: Final = 1024
MAX_CALLERS_PER_USER: Final = MAX_ENDPOINTS_PER_USER + 256  # connections to the control socket
MAX_REQUESTS: Final = 1 << 20  # pending on one endpoint
MAX_BUFFERED: Final = 1 << 20  # sends of one endpoint that have returned but are not yet received
MAX_LOOKUPS: Final = 1 << 16  # names that one endpoint waits for
MAX_REGIONS: Final = 1024  # mappings behind one endpoint's alloc()
MAX_STRANGERS: Final = 1024  # peers, beyond which one that was never met is forgotten

CREDIT_POOL: Final = 512 * MIB  # payload that all peers together may send a node unasked
MAX_GRANT: Final = 4 * MIB  # and one peer to one endpoint
FREE_PAYLOAD: Final = 256  # costs about what a bare envelope does, so it needs no credit
FLOW_WINDOW: Final = 4 * MIB  # in the pieces of an arena, from one endpoint to another

MIN_ARENA: Final = 1 * MIB
MAX_ARENA: Final = 1 << 36
MAX_EAGER_LIMIT: Final = 16 * MIB
