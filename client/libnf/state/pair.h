/* The state of direct links, which direct_link/direct_link.h explains. */
#pragma once

#include "base/gauge.h"
#include "base/ring.h"
#include "base/sockets.h"
#include "nf.h"

/* A packet is its length, these three counts, and records. A chunk follows the packet that has its PART. */
struct acks {
    int64_t taken;          /* the bytes of records and chunks that were taken from this link */
    int64_t arrived, freed; /* as in the log's header */
};

enum {
    PAIR_OFFERS = 1 << SLOT_BITS,
    MAX_PACKET = 128 << 10, /* the most bytes of records in a packet, or of an encrypted chunk */
    MAX_FLIGHTS = 64,       /* the most unacknowledged chunks on one link */
    LONGEST_FRAMED = MAX_PACKET + RECORD_PREFIX + sizeof(struct acks) + CIPHER_TAG,
    LINK_ALIGNMENT = 4 << 10,
    /* The size of a link's read buffer, and of the session's `scratch`. */
    LINK_BUFFER = (2 * LONGEST_FRAMED / LINK_ALIGNMENT + 1) * LINK_ALIGNMENT,
};

/* Only the client writes this header, except for `asleep`. The daemon sets that when it stops watching the
 * links. */
struct log_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    struct ring_words words;
    _Alignas(64) _Atomic int64_t sent; /* eager messages */
    _Atomic int64_t sent_bytes;
    /* How many of the peer's envelopes have come, and how many of those were received or dropped. */
    _Atomic int64_t arrived, settled;
    /* The rest are receipts, which the peer must get even if this process dies before it has sent its
     * acks. */
    _Alignas(512) _Atomic int64_t freed;   /* the bytes of the peer's window that were ever given back */
    _Atomic int64_t finished[PAIR_OFFERS]; /* the latest offer of each slot that was received or declined */
};

ASSERT_OFFSET(log_header, sent, LOG_SENT);
ASSERT_OFFSET(log_header, sent_bytes, LOG_SENT_BYTES);
ASSERT_OFFSET(log_header, arrived, LOG_ARRIVED);
ASSERT_OFFSET(log_header, settled, LOG_SETTLED);
ASSERT_OFFSET(log_header, freed, LOG_RECEIPTS);
ASSERT_OFFSET(log_header, finished[PAIR_OFFERS], LOG_RECEIPTS + LOG_RECEIPTS_SIZE);

struct direct_link {
    struct pair *pair;
    int socket;
    struct cipher *sealer, *opener; /* NULL unless the link is encrypted */
    /* Reading. In the buffer `in`, the open packet's records lie from `at` to `packet_end`, and the bytes
     * that follow the packet from `start` to `end`. */
    char *in;
    int64_t at, packet_end, packet_size, start, end;
    bool drained;         /* the socket was empty, and epoll has not reported it since */
    struct link readable; /* in the session's list while there may be something to read */
    struct {
        int64_t offer, offset, size, left, count /* of all chunks so far */;
    } chunk;
    int64_t taken, taken_acked; /* bytes of records and chunks; and that count in our last ack */
    bool ack_due;               /* an ack must be sent, even in a packet of its own */
    /* Writing. */
    char *unsent; /* what the socket would not take */
    int64_t unsent_start, unsent_end;
    struct gauge gauge;
    struct flight {
        int64_t end /* the gauge's `written` after this chunk */, offer, offset;
    } flights[MAX_FLIGHTS];
    int64_t chunks_acked, chunks_sent; /* `flights` holds the chunks between these two counts */
};

/* Our end of the direct links to one life. It lasts from the first loan of links until that life is over. */
struct pair { // NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by their use
    struct life *life;
    struct log_header *header; /* NULL if it could not be mapped */
    enum {
        PAIR_UNLINKED,
        PAIR_GREETING, /* it has links, and waits for the peer's first packet */
        PAIR_LINKED,
        PAIR_BROKEN, /* pairs_transmit will give its links back */
    } state;
    bool ended;                 /* the peer's life is over */
    struct direct_link *forged; /* the link that has brought a record that was not authentic; or NULL */
    int count;
    struct direct_link *links;
    struct link linked, to_transmit, corked; /* in the session's lists */

    /* Sending. The log's `known` is the position of its oldest record. */
    struct ring log;
    int64_t logged, acked, replayed; /* the number of the last record that has reached each stage */
    int64_t transmitted;             /* the position in the log up to which it was written to the links */
    int64_t spent, freed;            /* the bytes of our window that were ever used, and given back */
    bool bypassed;                   /* a record has gone through the daemon, so the next here needs a MARK */
    int64_t room_deadline;           /* until when a send waits for room, or 0 */
    int64_t backoff_until;           /* until when a flood is left to the daemon */
    /* The current burst: the session's `polls` at its start, its count of sends, and the time of the last. */
    int64_t polls, burst, last_send;
    bool streams;                   /* the last burst was long */
    nf_request *sends[PAIR_OFFERS]; /* the open offers, by slot */
    int open;
    struct link accepted; /* sends with bytes that are in no chunk yet */

    /* Receiving. */
    int64_t arrived, settled, marked; /* see the log's header; and the number in the latest MARK */
    int64_t charged, refunded,
        refunded_acked; /* of the peer's window: used, given back, and in our last ack */
    struct message *messages[PAIR_OFFERS];
    int accepted_offers;          /* how many of `messages` are accepted */
    bool waiting;                 /* a link's next record is not yet due */
    int64_t answers[PAIR_OFFERS]; /* the ids of offers to accept, or negated, to decline */
    int answer_count;
};

/* An offer's id has its record's number in the high bits, and its slot in the low bits. */
static inline int slot_of(int64_t offer) { return (int)(offer & (PAIR_OFFERS - 1)); }

static inline double pair_rate(const struct pair *pair) {
    double total = 0;
    for (int i = 0; i < pair->count; i++) total += pair->links[i].gauge.rate;
    return total;
}
