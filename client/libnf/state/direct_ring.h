/* The state of a direct ring, which direct_ring/direct_ring.h explains. */
#pragma once

#include "base/ring.h"
#include "nf.h"

enum {
    DIRECT_EAGER = 8 << 10,   /* the longest payload in a record */
    DIRECT_LONGEST = 8 << 20, /* one that is fetched at once must not hold the lock for long */
    DIRECT_WINDOW = 96 << 10, /* unreceived, with MESSAGE_COST for each */
};

/* A word of `offers` is a message's number above one of these. The two sides race by compare-and-swap, so a
 * send that is cancelled has never been matched. After OFFER_AGAIN, the daemon carries the payload. */
enum { OFFER_NONE, OFFER_TAKEN = OFFER_OPEN + 1, OFFER_READ, OFFER_FAILED, OFFER_AGAIN };

struct direct_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    struct ring_words words;
    _Alignas(64) _Atomic int64_t sent; /* by the writer */
    _Atomic int64_t sent_bytes;
    _Alignas(64) _Atomic int64_t received; /* by the reader */
    _Atomic int64_t received_bytes;
    _Alignas(64) _Atomic int64_t readable; /* the reader has found `secret` at `address` in the writer */
    _Atomic int64_t pid, address, secret;
    _Atomic int64_t annexed;                   /* the reader takes payloads from the annex */
    _Atomic int64_t offers_again, takes_again; /* the writer knows OFFER_AGAIN; the reader does */
    _Alignas(64) _Atomic int64_t answers;      /* counts the reader's changes to `offers` */
    _Alignas(64) _Atomic int64_t offers[DIRECT_OFFERS];
};

ASSERT_OFFSET(direct_header, sent, DIRECT_SENT);
ASSERT_OFFSET(direct_header, sent_bytes, DIRECT_SENT_BYTES);
ASSERT_OFFSET(direct_header, received, DIRECT_RECEIVED);
ASSERT_OFFSET(direct_header, offers, DIRECT_FIRST_OFFER);

/* One end of a direct ring. */
struct direct_ring {
    struct ring ring;
    struct direct_header *header;
    struct life *life;
    int64_t offset, epoch;
    char *annex;        /* or NULL */
    int64_t annex_used; /* the writer's: since the ring was last empty */
    int64_t peeked;     /* the reader's: the bytes that its next record takes */
    /* There is work for us once `word` differs from `seen`. It is in the session's list while there can be.
     */
    struct link watched;
    _Atomic int64_t *word;
    int64_t seen;
    int64_t count, bytes; /* that we have sent, or received */
    int64_t allowance;    /* the writer's: what is left of the window, as last read */
    int64_t arrived;      /* the reader's, as are the copies of the header's words */
    int64_t pid, address, secret;
    int open; /* offers */
    enum {
        RING_CURRENT,
        RING_BYPASSED /* by a message through the daemon */,
        RING_ORPHANED,
        RING_CORRUPT
    } state;
    union {
        nf_request *sends[DIRECT_OFFERS];
        struct message *messages[DIRECT_OFFERS];
    };
};

/* Whether there is such a ring, and its reader can fetch payloads from our memory. */
static inline bool direct_ring_can_expose(const struct direct_ring *direct) {
    return direct && atomic_load(&direct->header->readable);
}

static inline bool direct_ring_ready(const struct direct_ring *direct) {
    /* A short record's cache lines then come from the writer's core with the tail's, and not after it. */
    enum { SHORT_RECORD = 40 };
    __builtin_prefetch(direct->ring.data + (direct->ring.position & (DIRECT_RING - 1)));
    __builtin_prefetch(direct->ring.data + ((direct->ring.position + SHORT_RECORD - 1) & (DIRECT_RING - 1)));
    /* Pairs with the other side's release of the tail, or of an answer. */
    return atomic_load_explicit(direct->word, memory_order_acquire) != direct->seen;
}
