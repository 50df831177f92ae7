/* The header of an arena, and the two ends of a ring. A ring has one writer and one reader, and neither
 * trusts the other. docs/internals/formats.md describes the format. */
#pragma once

#include "base/constants.h"
#include "base/list.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The daemon finds each shared word by its offset, so the structures here must have the same layout. */
#define ASSERT_OFFSET(type, field, offset) _Static_assert(offsetof(struct type, field) == (offset), #field)

struct ring_words {
    _Alignas(64) _Atomic int64_t tail;   /* bytes ever written */
    _Alignas(64) _Atomic int64_t head;   /* bytes ever read */
    _Alignas(64) _Atomic int64_t asleep; /* the reader sets it; the writer clears it and wakes the reader */
    _Alignas(64) _Atomic int64_t wants_room; /* the writer sets it; the reader clears it and sends ROOM */
};

ASSERT_OFFSET(ring_words, tail, RING_TAIL);
ASSERT_OFFSET(ring_words, head, RING_HEAD);
ASSERT_OFFSET(ring_words, asleep, RING_ASLEEP);
ASSERT_OFFSET(ring_words, wants_room, RING_WANTS_ROOM);

/* fabric_core/ring/layout.py explains each word. Each writer's words have their own cache line. */
struct arena_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    int64_t magic;
    /* The daemon writes these. */
    _Alignas(64) _Atomic int64_t refunded_count;
    _Atomic int64_t refunded_bytes, daemon_core, tiny;
    /* Both sides write these. */
    _Alignas(64) _Atomic int64_t wants_refund;
    _Atomic int64_t receipts;
    /* The client writes these. */
    _Alignas(64) _Atomic int64_t pending;
    _Atomic int64_t posted, attending, client_core, takes_pushes;
    struct ring_words submissions, completions;
    /* For the job's accounts. Only the holder of the endpoint's lock writes these, and a stale value does the
     * daemon no harm. So they are not atomic, and each update is one instruction. */
    _Alignas(64) int64_t sent_bytes;
    int64_t sent_messages, received_bytes;
};

ASSERT_OFFSET(arena_header, magic, ARENA_IDENTITY);
ASSERT_OFFSET(arena_header, refunded_count, ARENA_REFUNDED_COUNT);
ASSERT_OFFSET(arena_header, refunded_bytes, ARENA_REFUNDED_BYTES);
ASSERT_OFFSET(arena_header, daemon_core, ARENA_DAEMON_CORE);
ASSERT_OFFSET(arena_header, tiny, ARENA_TINY_SIZE);
ASSERT_OFFSET(arena_header, wants_refund, ARENA_WANTS_REFUND);
ASSERT_OFFSET(arena_header, receipts, ARENA_RECEIPTS);
ASSERT_OFFSET(arena_header, pending, ARENA_PENDING);
ASSERT_OFFSET(arena_header, posted, ARENA_POSTED);
ASSERT_OFFSET(arena_header, attending, ARENA_ATTENDING);
ASSERT_OFFSET(arena_header, client_core, ARENA_CLIENT_CORE);
ASSERT_OFFSET(arena_header, takes_pushes, ARENA_TAKES_PUSHES);
ASSERT_OFFSET(arena_header, submissions, ARENA_SUBMISSION_WORDS);
ASSERT_OFFSET(arena_header, completions, ARENA_COMPLETION_WORDS);
ASSERT_OFFSET(arena_header, sent_bytes, ARENA_SENT_BYTES);
ASSERT_OFFSET(arena_header, sent_messages, ARENA_SENT_MESSAGES);
ASSERT_OFFSET(arena_header, received_bytes, ARENA_RECEIVED_BYTES);

/* A record's header; fabric_core/ring/records.py says what each kind means by the fields. The header of a
 * SEND ends after `tag`. The payload follows, padded to 8 bytes. */
struct record {
    uint32_t kind : 8, flags : 24;
    uint32_t length;
    int64_t handle, context, tag, message, size, offset, shared_offset;
};

ASSERT_OFFSET(record, message, SHORT_HEADER);
_Static_assert(sizeof(struct record) == LONG_HEADER, "a record's header");

/* One end of a ring. `position` counts this end's bytes. `known` is the other end's count, as last read. */
struct ring {
    struct ring_words *words;
    char *data;
    int64_t size, position, known;
};

static inline int64_t header_size(int kind) { return kind == R_SEND ? SHORT_HEADER : LONG_HEADER; }

/* The bytes that a record takes in a ring. */
static inline int64_t footprint(const struct record *r) {
    return header_size(r->kind) + (((int64_t)r->length + 7) & ~7);
}

static inline void record_encode(char *out, const struct record *record, const void *payload) {
    memcpy(out, record, SHORT_HEADER);
    if (record->kind != R_SEND)
        memcpy(out + SHORT_HEADER, (const char *)record + SHORT_HEADER, LONG_HEADER - SHORT_HEADER);
    if (payload) memcpy(out + header_size(record->kind), payload, record->length);
}

/* Copy a header out, so that its writer cannot change it between check and use. Returns the payload, or NULL
 * if the record is corrupt or longer than the `available` bytes. */
ALWAYS_INLINE const char *record_decode(struct record *record, const char *in, int64_t available) {
    if (available < SHORT_HEADER) return NULL;
    *record = (struct record){0};
    memcpy(record, in, SHORT_HEADER);
    if (record->length > MAX_INLINE || footprint(record) > available) return NULL;
    if (record->kind != R_SEND)
        memcpy((char *)record + SHORT_HEADER, in + SHORT_HEADER, LONG_HEADER - SHORT_HEADER);
    int64_t fields = record->context | record->tag | record->message | record->size | record->offset;
    return (fields | record->shared_offset) < 0 ? NULL : in + header_size(record->kind);
}

/* For the writer: whether the reader has finished with all that lies below `position`. */
static inline bool ring_was_read(struct ring *ring, int64_t position) {
    if (position <= ring->known) return true;
    /* Pairs with the exchange in ring_release: the reader has finished with all below the head. */
    int64_t head = atomic_load(&ring->words->head);
    if (ring->known <= head && head <= ring->position) ring->known = head;
    return position <= ring->known;
}

static inline bool ring_has_room(struct ring *ring, int64_t size) {
    return ring_was_read(ring, ring->position + size - ring->size);
}

/* Returns false if the ring is full. The reader then sends ROOM once it has freed some space. */
ALWAYS_INLINE bool ring_write(struct ring *ring, const struct record *record, const void *payload) {
    int64_t size = footprint(record), at = ring->position & (ring->size - 1);
    int64_t gap = at + size > ring->size ? ring->size - at : 0; /* a record never wraps */
    if (!ring_has_room(ring, gap + size)) {
        /* Ask, then look again: ring_release moves the head before it looks for the request. */
        atomic_store(&ring->words->wants_room, 1);
        if (!ring_has_room(ring, gap + size)) return false;
    }
    if (gap) memset(ring->data + at, R_PAD, 8);
    record_encode(ring->data + (gap ? 0 : at), record, payload);
    ring->position += gap + size;
    /* Pairs with the acquire in ring_ready: the record is whole before the tail shows it. */
    atomic_store_explicit(&ring->words->tail, ring->position, memory_order_release);
    return true;
}

/* Whether the reader sleeps, in which case the caller must signal its doorbell. */
static inline bool ring_claim_wakeup(struct ring *ring) {
    /* Pairs with the store in ring_arm: either the reader sees our tail, or we see its flag. */
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load(&ring->words->asleep) && atomic_exchange(&ring->words->asleep, 0);
}

static inline bool ring_ready(struct ring *ring) {
    ring->known = atomic_load_explicit(&ring->words->tail, memory_order_acquire);
    return ring->known != ring->position;
}

/* Decode the next record, once ring_ready has found one. To consume it, add footprint() to the position. */
ALWAYS_INLINE const char *ring_peek(struct ring *ring, struct record *record) {
    int64_t at = ring->position & (ring->size - 1);
    if (ring->data[at] == R_PAD) {
        ring->position += ring->size - at;
        at = 0;
    }
    uint64_t available = (uint64_t)ring->known - (uint64_t)ring->position;
    if (available > (uint64_t)ring->size) return NULL;
    return record_decode(record, ring->data + at, min((int64_t)available, ring->size - at));
}

/* Free the records that were consumed. Returns whether the writer waits for space, and so needs a ROOM. */
static inline bool ring_release(struct ring *ring) {
    atomic_exchange(&ring->words->head, ring->position);
    return atomic_load(&ring->words->wants_room) && atomic_exchange(&ring->words->wants_room, 0);
}

/* Ask to be woken by the next record. Returns false if one has come already, so the caller must not sleep. */
static inline bool ring_arm(struct ring *ring) {
    atomic_store(&ring->words->asleep, 1);
    return atomic_load(&ring->words->tail) == ring->position;
}
