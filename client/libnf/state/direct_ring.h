/* The state of a direct ring, which direct_ring/direct_ring.h explains. */
#pragma once

#include "base/ring.h"
#include "nf.h"

enum {
    DIRECT_EAGER = 8 << 10,   /* the longest payload in a record */
    DIRECT_LONGEST = 8 << 20, /* the longest that is fetched: the copy holds the endpoint's lock */
    DIRECT_WINDOW = 96 << 10, /* the most unreceived bytes, with MESSAGE_COST more for each message */
};

/* A word of `offers` holds a message's number in its high bits, and one of these states in its low bits. The
 * reader takes an offer and the writer cancels it by compare-and-swap, so only one of them succeeds. After
 * OFFER_AGAIN, the daemon carries the payload. */
enum { OFFER_NONE, OFFER_TAKEN = OFFER_OPEN + 1, OFFER_READ, OFFER_FAILED, OFFER_AGAIN };

struct direct_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    struct ring_words words;
    _Alignas(64) _Atomic int64_t sent; /* by the writer */
    _Atomic int64_t sent_bytes;
    _Alignas(64) _Atomic int64_t received; /* by the reader */
    _Atomic int64_t received_bytes;
    _Alignas(64) _Atomic int64_t readable; /* the reader has found `secret` at `address` in the writer */
    _Atomic int64_t pid, address, secret;
    _Atomic int64_t annexed; /* the reader takes payloads from the annex */
    /* Whether the writer supports OFFER_AGAIN, and whether the reader does. */
    _Atomic int64_t offers_again, takes_again;
    _Alignas(64) _Atomic int64_t answers; /* counts the reader's changes to `offers` */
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
    int64_t annex_used; /* at the writer: the bytes used since the ring was last empty */
    int64_t peeked;     /* at the reader: the size of the record that was last decoded */
    /* The ring has work for us when `*word` differs from `seen`. `watched` is in the session's list while
     * that can happen. */
    struct link watched;
    _Atomic int64_t *word;
    int64_t seen;
    int64_t count, bytes; /* the eager messages that this end has sent, or received */
    int64_t allowance;    /* at the writer: what was left of the window when it was last read */
    int64_t arrived;      /* at the reader: the eager messages taken from the ring */
    int64_t pid, address, secret;
    int open; /* how many offers are open */
    enum {
        RING_CURRENT,
        RING_BYPASSED /* a message has gone through the daemon, so the writer needs a new epoch */,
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
    /* Prefetch the next record, so that its cache lines come from the writer's core together with the
     * tail's. */
    enum { SHORT_RECORD = 40 };
    __builtin_prefetch(direct->ring.data + (direct->ring.position & (DIRECT_RING - 1)));
    __builtin_prefetch(direct->ring.data + ((direct->ring.position + SHORT_RECORD - 1) & (DIRECT_RING - 1)));
    /* Pairs with the other side's release of the tail, or of an answer. */
    return atomic_load_explicit(direct->word, memory_order_acquire) != direct->seen;
}
