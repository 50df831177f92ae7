/* An arena's layout, and the two ends of a ring: one writer, one reader, and no trust between them.
 * docs/internals/formats.md describes the format. */
#pragma once

#include "base/list.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define ARENA_MAGIC (INT64_C(0x4E464152) << 32 | 1)

enum {
    RING_SIZE = 256 << 10,
    SUBMISSION_RING = 4 << 10,
    COMPLETION_RING = SUBMISSION_RING + RING_SIZE,
    MAX_INLINE = 64 << 10, /* payload of a record */
    OFFSET_BITS = 40,      /* a place is a region's number above an offset */
};

struct ring_words {
    _Alignas(64) _Atomic int64_t tail;       /* bytes ever written */
    _Alignas(64) _Atomic int64_t head;       /* bytes ever read */
    _Alignas(64) _Atomic int64_t asleep;     /* set by the reader; the writer clears it and rings */
    _Alignas(64) _Atomic int64_t wants_room; /* set by the writer; the reader clears it and sends ROOM */
};

/* Words with different writers lie on different cache lines. */
struct arena_header { // NOLINT(clang-analyzer-optin.performance.Padding)
    int64_t magic;
    _Alignas(64) _Atomic int64_t refunded_count; /* of the budget, by the daemon */
    _Atomic int64_t refunded_bytes;
    _Atomic int64_t daemon_core; /* where it last ran, from 1; 0 if a yield would reach it there */
    _Atomic int64_t tiny;        /* up to this size, a send has a larger budget; or 0 */
    _Alignas(64) _Atomic int64_t wants_refund;
    _Atomic int64_t receipts;             /* the latest run; whichever side swaps it out has it */
    _Alignas(64) _Atomic int64_t pending; /* these four are hints, by the client */
    _Atomic int64_t posted, attending, client_core;
    _Atomic int64_t takes_pushes; /* the client knows the PUSH record */
    struct ring_words submissions, completions;
    /* For the job's accounts. Only the holder of the endpoint's lock writes them, and the daemon may read a
     * stale value, so they are plain words: each count is then one instruction. */
    _Alignas(64) int64_t sent_bytes;
    int64_t sent_messages, received_bytes;
};

enum record_kind {
    R_PAD,
    R_SEND,
    R_OFFER,
    R_WITHDRAW,
    R_PART,
    R_ROOM, /* both ways */
    R_BIND,
    R_TAKEN,
    R_ACCEPT,
    R_DECLINE,
    R_REDIRECT,
    R_FILLED,
    R_DRAINED,
    R_FLUSH,
    R_FREE,
    R_CLOSE, /* out */
    R_BOUND,
    R_ABSENT,
    R_ENDED,
    R_FILL,
    R_DRAIN,
    R_SENT,
    R_RECEIVED,
    R_ECHO, /* in; an ECHO goes out too */
    R_CONNECT,
    R_MARK,
    R_NUDGE,
    R_GONE, /* about direct rings */
    R_LINKS,
    R_UNLINK,
    R_STIR,
    R_REPLAY,
    R_REPLAYED,
    R_RETRACT, /* about direct links */
    R_PUSH,    /* in */
};

enum {
    F_BUFFERABLE = 1,
    F_SHARED = 2,
    F_FAILED = 4,
    F_REFUSED = 8,
    F_UNMATCHED = 16,
    F_ONCE = 32,
    F_TIMED = 64,
    F_TOUCHED = 128,
    F_AGAIN = 256,
    F_MARKED = 512
};

/* A SEND ends after `tag`. The payload follows, padded to 8 bytes. */
struct record {
    uint32_t kind : 8, flags : 24;
    uint32_t length;
    int64_t handle, context, tag, message, size, offset, place;
};

/* One end. `position` is its own count of bytes, and `known` the other end's, as last read. */
struct ring {
    struct ring_words *words;
    char *data;
    int64_t size, position, known;
};

static inline int64_t header_size(int kind) { return kind == R_SEND ? 32 : 64; }
static inline int64_t footprint(const struct record *r) {
    return header_size(r->kind) + (((int64_t)r->length + 7) & ~7);
}

static inline void record_encode(char *out, const struct record *record, const void *payload) {
    memcpy(out, record, 32);
    if (record->kind != R_SEND) memcpy(out + 32, (const char *)record + 32, 32);
    if (payload) memcpy(out + header_size(record->kind), payload, record->length);
}

/* Copy a header out, so that its writer cannot change it between check and use. Returns the payload, or NULL
 * if the record is corrupt or longer than the `available` bytes. */
ALWAYS_INLINE const char *record_decode(struct record *record, const char *in, int64_t available) {
    if (available < 32) return NULL;
    *record = (struct record){0};
    memcpy(record, in, 32);
    if (record->length > MAX_INLINE || footprint(record) > available) return NULL;
    if (record->kind != R_SEND) memcpy((char *)record + 32, in + 32, 32);
    int64_t fields = record->context | record->tag | record->message | record->size | record->offset;
    return (fields | record->place) < 0 ? NULL : in + header_size(record->kind);
}

static inline bool ring_has_room(struct ring *ring, int64_t size) {
    if (ring->position + size - ring->known <= ring->size) return true;
    /* Pairs with the exchange in ring_release: the reader has finished with all below the head. */
    int64_t head = atomic_load(&ring->words->head);
    if (ring->known <= head && head <= ring->position) ring->known = head;
    return ring->position + size - ring->known <= ring->size;
}

/* False if the ring is full. The reader then sends ROOM once it has made some. */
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

/* Whether the reader sleeps, in which case the caller must ring its doorbell. */
static inline bool ring_take_sleeper(struct ring *ring) {
    /* Pairs with the store in ring_doze: either it sees our tail, or we see its flag. */
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load(&ring->words->asleep) && atomic_exchange(&ring->words->asleep, 0);
}

static inline bool ring_ready(struct ring *ring) {
    ring->known = atomic_load_explicit(&ring->words->tail, memory_order_acquire);
    return ring->known != ring->position;
}

/* After ring_ready: record_decode of the next record. Add footprint() to the position to consume it. */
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

/* Give back what was read. Returns whether the writer waits for that, and so needs a ROOM. */
static inline bool ring_release(struct ring *ring) {
    atomic_exchange(&ring->words->head, ring->position);
    return atomic_load(&ring->words->wants_room) && atomic_exchange(&ring->words->wants_room, 0);
}

/* Ask for the doorbell. False if a record came first, so that sleeping would miss it. */
static inline bool ring_doze(struct ring *ring) {
    atomic_store(&ring->words->asleep, 1);
    return atomic_load(&ring->words->tail) == ring->position;
}
