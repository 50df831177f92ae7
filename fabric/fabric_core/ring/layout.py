"""An arena's layout: a header page, two rings, then the pieces that large payloads pass through."""

from typing import Final

from fabric_core.limits import KIB, MIB, RING_VERSION

MAGIC: Final = 0x4E46_4152 << 32 | RING_VERSION

# Words of the header. Those with different writers lie on different cache lines.
IDENTITY: Final = 0
REFUNDED_COUNT: Final = 64  # buffered sends that are no longer the sender's burden; by the daemon
REFUNDED_BYTES: Final = 72
DAEMON_CORE: Final = 80  # where it last ran, from 1; 0 if the client's yield would reach it there
TINY_SIZE: Final = 88  # TINY, where a daemon has the rule; by the daemon
WANTS_REFUND: Final = 128  # set by the client, cleared by the daemon
RECEIPTS: Final = 136  # a run that is in no record yet; whichever side swaps it out has it
PENDING: Final = 192  # unfinished requests; by the client
POSTED: Final = 200  # of those, receives and probes that wait for a match
ATTENDING: Final = 208  # 1 while a thread waits on the completion ring
CLIENT_CORE: Final = 216  # where the client last waited or rang, from 1
TAKES_PUSHES: Final = 224  # 1 if the client knows the PUSH record
SUBMIT_WORDS: Final = 256
COMPLETION_WORDS: Final = 512
SENT_BYTES: Final = 768  # the payload of the sends that have finished, by any route; by the client
SENT_MESSAGES: Final = 776
RECEIVED_BYTES: Final = 784

# The words of one ring, from its base.
TAIL: Final = 0  # bytes ever written
HEAD: Final = 64  # bytes ever read
ASLEEP: Final = 128  # set by the reader, cleared by the writer, who then rings its bell
WANTS_ROOM: Final = 192  # set by the writer, cleared by the reader, who then sends ROOM

RING_SIZE: Final = 256 * KIB
SUBMIT_RING: Final = 4 * KIB
COMPLETION_RING: Final = SUBMIT_RING + RING_SIZE
# Half a page in: on AMD Zen, a copy is five times slower if its target lies a few bytes further into a
# page than its source, and large buffers from malloc all start 16 bytes into one.
BOUNCE_BUFFERS: Final = COMPLETION_RING + RING_SIZE + 2 * KIB

PROMISED_BYTES: Final = 1 * MIB
TINY: Final = 32  # a payload that takes the daemons less memory as a message than its envelope as an offer
MESSAGE_COST: Final = 256  # about what the daemons keep for a buffered message, beside its payload

# A slot of a pool is a header and a direct ring. These are the words of the header that the daemon reads.
DIRECT_HEADER: Final = 4 * KIB
DIRECT_SLOT: Final = DIRECT_HEADER + 32 * KIB
DIRECT_SENT: Final = 256
DIRECT_SENT_BYTES: Final = 264
DIRECT_RECEIVED: Final = 320
DIRECT_OFFERS: Final = range(512, 1024, 8)
OFFER_OPEN: Final = 1
POOL_SLOTS: Final = 4096 * DIRECT_SLOT  # the bytes of all slots. The annexes of the first ones follow
DIRECT_ANNEX: Final = 128 * KIB
POOL_SIZE: Final = POOL_SLOTS + 2048 * DIRECT_ANNEX
POOL_REGION: Final = -1  # its number among an endpoint's memories, in a restart
LOGS_REGION: Final = -2  # and that of the logs for its direct links
