/* The state of direct links, which direct_link/direct_link.h explains. */
#pragma once

#include "base/gauge.h"
#include "base/ring.h"
#include "base/sockets.h"
#include "nf.h"

/* A packet is its length, these words, and records. A chunk follows the packet of its PART. */
struct acks {
    int64_t taken; /* bytes of records and chunks, from this link */
    int64_t arrived, freed;
};

enum {
    PAIR_OFFERS = 1 << SLOT_BITS,
    MAX_PACKET = 128 << 10, /* of records, or of a sealed chunk */
    MAX_FLIGHTS = 64,       /* chunks on one link that are not acknowledged */
    LONGEST_FRAMED = MAX_PACKET + RECORD_PREFIX + sizeof(struct acks) + CIPHER_TAG,
    LINK_ALIGNMENT = 4 << 10,
    LINK_BUFFER =
        (2 * LONGEST_FRAMED / LINK_ALIGNMENT + 1) * LINK_ALIGNMENT, /* bytes, for reading or writing */
};

/* Only the client writes it, but for `asleep`, which the daemon sets when it stops watching the links. */
struct log_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    struct ring_words words;
    _Alignas(64) _Atomic int64_t sent; /* short messages */
    _Atomic int64_t sent_bytes;
    _Atomic int64_t arrived, settled; /* the peer's records; and those of them that are received or dropped */
    /* The rest is what the peer must learn, even if this process dies before its ack has left. */
    _Alignas(512) _Atomic int64_t freed;   /* of the window, ever */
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
    struct cipher *sealer, *opener; /* or NULL */
    /* Reading. The open packet's records lie from `at` to `packet_end`, and the bytes after it from `start`.
     */
    char *in;
    int64_t at, packet_end, packet_size, start, end;
    bool drained;         /* the socket had no more, and has not signalled since */
    struct link readable; /* in the session's list while there may be something to read */
    struct {
        int64_t offer, offset, size, left, count /* ever */;
    } chunk;
    int64_t taken, taken_acked;
    bool ack_due; /* an ack that cannot wait for a ride */
    /* Writing. */
    char *unsent; /* what the socket would not take */
    int64_t unsent_start, unsent_end;
    struct gauge gauge;
    struct flight {
        int64_t end /* of the gauge's bytes */, offer, offset;
    } flights[MAX_FLIGHTS];
    int64_t chunks_acked, chunks_sent; /* counts of flights */
};

/* Our end of all that passes between us and one life, from the first loan until that life is over. */
struct pair { // NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by their use
    struct life *life;
    struct log_header *header; /* NULL if it could not be mapped */
    enum {
        PAIR_UNLINKED,
        PAIR_GREETING, /* it has links, and the peer has yet to show that it has too */
        PAIR_LINKED,
        PAIR_BROKEN, /* it lets go of its links as soon as no caller is using them */
    } state;
    bool ended;
    struct direct_link *forged; /* that has carried a record which was not authentic */
    int count;
    struct direct_link *links;
    struct link linked, to_transmit, corked; /* in the session's lists */

    /* The way out. The log's `known` is the position of its oldest record. */
    struct ring log;
    int64_t logged, acked, replayed; /* numbers of records */
    int64_t transmitted;             /* a position */
    int64_t spent, freed;            /* of the window */
    bool bypassed;                   /* by a record through the daemon, so the next needs a MARK */
    int64_t room_deadline;           /* until when a send waits for room, or 0 */
    int64_t backoff_until;           /* when it may return from the daemon */
    int64_t polls, burst, last_send; /* sends since that poll of the session's; the time of the latest */
    bool streams;                    /* the last burst was long */
    nf_request *sends[PAIR_OFFERS];
    int open;
    struct link accepted; /* sends with bytes that are in no chunk yet */

    /* The way in. */
    int64_t arrived, settled, marked; /* numbers and counts of records */
    int64_t charged, refunded, refunded_acked;
    struct message *messages[PAIR_OFFERS];
    int accepted_offers;          /* of those, how many are accepted */
    bool waiting;                 /* a link's next record is not yet due */
    int64_t answers[PAIR_OFFERS]; /* offers to accept; or negated, to decline */
    int answer_count;
};

static inline int slot_of(int64_t offer) { return (int)(offer & (PAIR_OFFERS - 1)); }

static inline double pair_rate(const struct pair *pair) {
    double total = 0;
    for (int i = 0; i < pair->count; i++) total += pair->links[i].gauge.rate;
    return total;
}
