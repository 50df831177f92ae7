"""Where everything lies in the memory that a client shares with its daemon. All offsets are in bytes.

The client library gets these numbers from `client/libnf/base/constants.h`. After changing one, run
`tools/c_constants.py`, which writes that header again.
"""

from typing import Final

from fabric_core.limits import KIB, RING_VERSION

# An arena is a header page, the submission ring, the completion ring, and then the bounce buffers.
MAGIC: Final = 0x4E46_4152 << 32 | RING_VERSION
RING_SIZE: Final = 256 * KIB
SUBMISSION_RING: Final = 4 * KIB
COMPLETION_RING: Final = SUBMISSION_RING + RING_SIZE
# Bounce buffers start half-way into a page. On AMD Zen, a copy is five times slower if its target lies a few
# bytes further into a page than its source, and large buffers from malloc all start 16 bytes into a page.
BOUNCE_BUFFERS: Final = COMPLETION_RING + RING_SIZE + 2 * KIB

# The words of an arena's header. Words with different writers lie on different cache lines.
IDENTITY: Final = 0  # holds MAGIC
# The daemon writes these.
REFUNDED_COUNT: Final = 64  # buffered sends that no longer count against the client's budget, in total
REFUNDED_BYTES: Final = 72
DAEMON_CORE: Final = 80  # the core that the daemon last ran on, from 1; 0 if a client's yield reaches it
TINY_SIZE: Final = 88  # holds TINY, or 0 if the daemon is too old to give tiny sends a larger budget
# Both sides write these.
WANTS_REFUND: Final = 128  # the client sets it; the daemon clears it and sends ROOM after the next refund
RECEIPTS: Final = 136  # a run of receipts that is in no record yet; the side that swaps it out owns it
# The client writes these.
PENDING: Final = 192  # the number of unfinished requests
POSTED: Final = 200  # how many of those are receives or probes that wait for a match
ATTENDING: Final = 208  # 1 while a thread waits on the completion ring
CLIENT_CORE: Final = 216  # the core on which the client last waited or signalled the doorbell, from 1
TAKES_PUSHES: Final = 224  # 1 if the client understands the PUSH record
# The control words of the two rings start here.
SUBMISSION_WORDS: Final = 256
COMPLETION_WORDS: Final = 512
# The client counts its finished sends and receives here, by whichever route, for its job's accounts.
SENT_BYTES: Final = 768
SENT_MESSAGES: Final = 776
RECEIVED_BYTES: Final = 784

# The control words of any ring, as offsets from the first.
TAIL: Final = 0  # bytes ever written
HEAD: Final = 64  # bytes ever read
ASLEEP: Final = 128  # the reader sets it; the writer clears it and signals the reader's doorbell
WANTS_ROOM: Final = 192  # the writer sets it; the reader clears it and sends ROOM

# Client and daemon each keep the sender's budget, and must count alike.
MESSAGE_COST: Final = 256  # roughly what the daemons keep for a buffered message, besides its payload
TINY: Final = 32  # up to this size, buffering a payload takes less memory than keeping its offer

# A user's pool of direct rings is an array of slots, each a header and a ring. An array of annexes follows,
# one for each of the first slots, which hold the payloads that are too long for a ring.
DIRECT_HEADER: Final = 4 * KIB
DIRECT_RING: Final = 32 * KIB
DIRECT_SLOT: Final = DIRECT_HEADER + DIRECT_RING
DIRECT_ANNEX: Final = 128 * KIB
POOL_SLOTS: Final = 4096 * DIRECT_SLOT  # the size of the array of slots
POOL_SIZE: Final = POOL_SLOTS + 2048 * DIRECT_ANNEX

# The words of a direct ring's header that the daemon reads. `struct direct_header` has the rest.
DIRECT_SENT: Final = 256
DIRECT_SENT_BYTES: Final = 264
DIRECT_RECEIVED: Final = 320
DIRECT_FIRST_OFFER: Final = 512
DIRECT_OFFERS: Final = 64  # the number of offer words
OFFER_BITS: Final = 3  # the low bits of an offer word are its state
OFFER_OPEN: Final = 1  # the state of an offer that no receive has matched

# A client logs what it sends on direct links. Each pair's log is a header and a ring, in a slot of its own.
LOG_HEADER: Final = 4 * KIB
LOG_SIZE: Final = 512 * KIB
LOG_SLOT: Final = LOG_SIZE + 64 * KIB  # a whole number of pages, whatever their size
SLOT_BITS: Final = 8  # an offer's id is its record's number, shifted by this, plus its slot among the offers

# The words of a log's header, which follow the control words of its ring.
LOG_SENT: Final = 256
LOG_SENT_BYTES: Final = 264
LOG_ARRIVED: Final = 272  # records that have arrived from the peer
LOG_SETTLED: Final = 280  # how many of those have been received or dropped
LOG_RECEIPTS: Final = 512  # from here on lies what the peer must learn when the links end
LOG_RECEIPTS_SIZE: Final = 8 + (8 << SLOT_BITS)

# In a restart, each shared memory of an endpoint has a number: 0 for the arena, from 1 for the regions behind
# `alloc()`, and these two.
POOL_REGION: Final = -1
LOGS_REGION: Final = -2
