/* What two providers send each other, as messages of the client library.
 *
 * An envelope's tag has the low 63 bits of libfabric's tag. Its context has the rest, from the bottom:
 *
 *     data (32) | has data | top bit | tagged | own | target (11) | source (11) | receipt (4) | pinged
 *
 * `target` and `source` are the numbers of two endpoints on their ports. */
#pragma once

#include <stdint.h>

enum { MAX_ENDPOINTS = 1 << 11, TARGET_SHIFT = 36, SOURCE_SHIFT = 47, RECEIPT_SHIFT = 58 };

#define CONTEXT_DATA INT64_C(0xFFFFFFFF)
#define CONTEXT_HAS_DATA (INT64_C(1) << 32)
#define CONTEXT_TOP_BIT (INT64_C(1) << 33)
#define CONTEXT_TAGGED (INT64_C(1) << 34)
#define CONTEXT_OWN (INT64_C(1) << 35)
#define CONTEXT_SOURCE ((int64_t)(MAX_ENDPOINTS - 1) << SOURCE_SHIFT)
#define CONTEXT_PINGED (INT64_C(1) << 62)
#define CONTEXT_RECEIPT (CONTEXT_PINGED | (int64_t)RECEIPT_NUMBERS << RECEIPT_SHIFT)

/* A context's `receipt` field is 0, or from 1 to this number if the sender wants a receipt. See receipt.c. */
enum { RECEIPT_NUMBERS = 15 };

static inline int64_t target_of(int64_t context) { return context >> TARGET_SHIFT & (MAX_ENDPOINTS - 1); }
static inline int64_t source_of(int64_t context) { return context >> SOURCE_SHIFT & (MAX_ENDPOINTS - 1); }

static inline uint64_t whole_tag(int64_t context, int64_t tag) {
    return (uint64_t)tag | (context & CONTEXT_TOP_BIT ? UINT64_C(1) << 63 : 0);
}

/* The bits of a context that a receive ignores. The client library indexes only a few different masks, so the
 * provider's receives keep to these two. */
static inline int64_t ignored_from(const void *source) {
    return CONTEXT_DATA | CONTEXT_HAS_DATA | CONTEXT_RECEIPT | (source ? 0 : CONTEXT_SOURCE);
}

/* The provider's own messages have CONTEXT_OWN set, and their kind in the `target` field. */
enum own_kind {
    OWN_UNUSED,
    OWN_REQUEST, /* a `struct request`, and then its operands */
    OWN_PAYLOAD, /* of a long write, with the request's id as its tag */
    OWN_REPLY,   /* what was read, with that id as its tag, and a `refusal` as its data */
    OWN_RECEIPT, /* with a digest of its message's envelope as its tag, and a `refusal` as its data */
};

static inline int64_t own_context(int kind) { return CONTEXT_OWN | (int64_t)kind << TARGET_SHIFT; }

enum action { PING, READ, WRITE, LONG_WRITE, ATOMIC, FETCH_ATOMIC, COMPARE_ATOMIC };
enum refusal { GRANTED, NO_ENDPOINT, NO_KEY, NO_RIGHT, OUT_OF_RANGE, MALFORMED, REFUSALS };

enum {
    MAX_OPERANDS = 16 << 10,       /* bytes that a request carries. A longer write has its own payload */
    MAX_ATOMIC = MAX_OPERANDS / 2, /* bytes, which leaves room for the values to compare */
};

struct request {
    int64_t id;
    uint64_t key, address, size; /* a ping has its message's context in `key`, and its tag in `address` */
    uint32_t data;
    uint16_t endpoint;
    uint8_t action, has_data, datatype, op;
    uint8_t padding[6];
};

struct full_request {
    struct request head;
    char operands[MAX_OPERANDS];
};
