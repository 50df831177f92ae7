"""The limits that programs and configs can meet or that several parts share, and the formats' versions.

docs/reference/limits.md explains the limits to users. Not every bound is here. One that is private to a
single part stands beside its code: for example those of datagram links, RC pairs, the metrics port, the
reports for `why`, and `fabricctl`'s own commands. So do all tuning values.

The client library gets its share of these numbers from `tools/c_constants.py`, so run that after a change.
"""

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
STATE_VERSION: Final = 2  # of the snapshot that a restart hands over

MAX_NAME: Final = 128
MAX_TAG: Final = (1 << 63) - 1
MAX_MESSAGE: Final = 1 << 40
MAX_INLINE: Final = 64 * KIB  # the payload of an ordered frame, or of a ring record
MAX_CHUNK: Final = 256 * KIB
MAX_CONTROL_MESSAGE: Final = 16 * MIB  # a reply on the control socket
MAX_CONTROL_REQUEST: Final = 256 * KIB  # a request on the control socket
MAX_SOCKET_PATH: Final = 107  # bytes; Linux allows no longer path for a Unix socket
MAX_HANDSHAKE_MESSAGE: Final = 16 * KIB
MAX_PENDING_HANDSHAKES: Final = 256
MAX_RAILS: Final = 32
MAX_INNER_RAILS: Final = 8  # discovered on interfaces that lead only to containers or virtual machines
MAX_ALIASES: Final = 64  # further addresses at which a rail answers
MAX_KNOWN_NODES: Final = 1 << 14  # whose addresses a node learns from its peers
MAX_LINKS: Final = 64  # to one peer on one rail
MAX_PAIR_LINKS: Final = 8  # direct links of one pair of endpoints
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
MAX_STRANGERS: Final = 1024  # beyond this many peers, a node forgets those that it has never met

PROMISED_BYTES: Final = 1 * MIB  # of unreceived sends that every sender's budget allows
CREDIT_POOL: Final = 512 * MIB  # payload that all peers together may send to a node before it is asked for
MAX_GRANT: Final = 4 * MIB  # the share of that pool that one peer may have for one endpoint
FREE_PAYLOAD: Final = 256  # a payload up to this size costs little beside its envelope, and needs no credit
FLOW_WINDOW: Final = 4 * MIB  # of bounce buffers, for the transfers from one endpoint to another
PAIR_WINDOW: Final = 1 * MIB  # unreceived on one pair's direct links, with MESSAGE_COST added per message

MIN_ARENA: Final = 1 * MIB
MAX_ARENA: Final = 1 << 36
MAX_EAGER_LIMIT: Final = 16 * MIB
