/* What the files of this layer share. */
#pragma once

#include "direct_ring/direct_ring.h"
#include "progress/progress.h"
#include "protocol/protocol.h"

enum {
    STEP = 256 << 10, /* bytes that one step may copy */
    RINGFUL = 16,     /* steps that are sure to empty a full ring */
};

/* dispatch.c */
/* Start a request that is new, or whose peer has changed since it was. */
void session_dispatch(struct session *s, nf_request *request);
/* Cancel a request, without the session_resume that must follow. */
void session_withdraw(struct session *s, nf_request *request, bool abandon);

/* daemon_records.c: take any record but an envelope. Returns false without memory, with nothing changed. */
bool take_daemon_record(struct session *s, const struct record *record, const char *payload,
                        struct life *life);

/* link_chunks.c */
bool chunk_begin(struct session *s, struct direct_link *link, const struct record *part);
char *chunk_destination(struct session *s, struct direct_link *link);
void chunk_written(struct session *s, struct direct_link *link, int64_t size);

/* link_packets.c */
int64_t link_fill(struct session *s, struct direct_link *link);
bool link_unpack(struct session *s, struct direct_link *link);

/* link_records.c */
const char *link_peek(struct session *s, struct direct_link *link, struct record *record, int64_t *work,
                      int64_t most);
void link_advance(struct session *s, struct direct_link *link, const struct record *record);
void pair_count_arrival(struct session *s, struct pair *pair, const struct record *record);
void pair_take_mark(struct session *s, struct pair *pair, int64_t number);
bool pair_decode_replay(struct pair *pair, struct record *record);

/* A link sends an ack of its own, without waiting for a packet to carry one, after this much: */
enum {
    ACK_BYTES = LOG_SIZE / 4,      /* bytes of records */
    ACK_CHUNKS = 2 << 20,          /* bytes of chunks */
    ACK_FLIGHTS = MAX_FLIGHTS / 4, /* chunks */
};

/* With several links the acks come sooner than `enough`, since the sender measures each link's rate by
 * them. */
static inline void count_taken(struct session *s, struct direct_link *link, int64_t size, int64_t enough) {
    link->taken += size;
    s->direct_activity++;
    s->owes_acks = true;
    if (link->taken - link->taken_acked >= (link->pair->count > 1 ? LOADED : enough))
        link_acknowledge(s, link);
}

/* Give the daemon back the space of the records that we have consumed. */
static inline void release_inbound(struct session *s) {
    s->direct_first = true;
    if (!ring_release(&s->inbound)) return;
    s->behind = true;
    outbox_put_simple(s, R_ROOM, NULL, 0, 0);
}

static inline struct direct_ring *first_ready_ring(struct session *s) {
    for (struct link *link = s->watched_rings.next; link != &s->watched_rings; link = link->next)
        if (direct_ring_ready(container_of(link, struct direct_ring, watched)))
            return container_of(link, struct direct_ring, watched);
    return NULL;
}

static inline struct direct_link *first_readable(struct session *s) {
    return list_empty(&s->readable) ? NULL : container_of(s->readable.next, struct direct_link, readable);
}

/* Consume the envelope that link_peek returned. */
static inline void consume_link_record(struct session *s, struct direct_link *link,
                                       const struct record *record) {
    link_advance(s, link, record);
    pair_count_arrival(s, link->pair, record);
    s->direct_first = false;
    list_remove(&link->readable);
    if (link->at != link->packet_end || link->start != link->end || !link->drained)
        link_queue_read(s, link); /* at the back of the line */
}
