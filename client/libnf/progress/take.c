/* The fast path of a blocking receive: if the next record is the wanted message, copy it out with no
 * request. */
#include "progress/internal.h"

/* Whether the queue has an entry that matches. A `tag` of -1 matches any. */
static __attribute__((noinline)) bool holds(struct queue *queue, nf_contact *source, int64_t context,
                                            int64_t tag) {
    struct entry entry; /* not zeroed: a search reads only the fields that are set here */
    entry.source = source;
    entry.context = context;
    entry.tag = tag;
    entry.ignore = tag < 0 ? -1 : 0;
    entry.context_ignore = 0;
    return queue_match(queue, &entry);
}

/* Copy the message out if it is the wanted one, and if no posted receive has an earlier claim to it. */
ALWAYS_INLINE bool take_message(struct session *s, struct nf_envelope *wanted, struct nf_room *room,
                                const struct record *record, const char *payload, struct life *life) {
    nf_contact *source = &life->contact->public;
    if (record->context != wanted->context || (wanted->tag >= 0 && record->tag != wanted->tag)) return false;
    /* A sender with no `user` is new to the caller, which must allocate an object for it. If that failed
     * after we took the message, the message would be lost. So it is left for a request. */
    if (wanted->source ? wanted->source != source : !source->user) return false;
    if (s->posted.count && holds(&s->posted, source, record->context, record->tag)) return false;
    if (record->length > room->capacity) {
        char *larger = room->flags & NF_ALLOCATE ? malloc(record->length) : NULL;
        if (!larger) return false;
        room->buffer = larger;
    }
    *wanted = (struct nf_envelope){source, record->context, record->tag, record->length};
    memcpy(room->buffer, payload, record->length);
    count_received(s, record->length);
    s->latest_matched = ++s->serial;
    return true;
}

static __attribute__((noinline)) bool take_from_ring(struct session *s, struct nf_envelope *wanted,
                                                     struct nf_room *room, struct direct_ring *direct) {
    struct record record;
    const char *payload = direct == direct->life->in ? direct_ring_peek(s, direct, &record) : NULL;
    if (!payload || record.kind != R_SEND || !take_message(s, wanted, room, &record, payload, direct->life))
        return false;
    direct_ring_advance(s, direct, &record);
    direct_ring_receipt(s, direct, record.length);
    return true;
}

static __attribute__((noinline)) bool take_from_link(struct session *s, struct nf_envelope *wanted,
                                                     struct nf_room *room, struct direct_link *link) {
    /* A chunk that completes a message could change the queues that the caller has already searched. */
    if (link->pair->accepted_offers) return false;
    struct record record;
    int64_t work = 0, pending = s->pending_count;
    const char *payload = link_peek(s, link, &record, &work, 2 * (int64_t)STEP);
    bool taken =
        payload && record.kind == R_SEND && take_message(s, wanted, room, &record, payload, link->pair->life);
    if (taken) {
        consume_link_record(s, link, &record);
        pair_receipt(s, link->pair, record.length);
    }
    if (s->pending_count != pending || s->unsent || !list_empty(&s->to_transmit)) session_resume(s);
    return taken;
}

ALWAYS_INLINE bool take_from_daemon(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    struct record record;
    const char *payload = ring_peek(&s->inbound, &record);
    struct life *life = payload && record.kind == R_SEND ? directory_life(s, record.handle) : NULL;
    /* If the sender has a direct ring, earlier messages may wait there. */
    if (!life || life->in || life->corrupt) return false;
    if (!take_message(s, wanted, room, &record, payload, life)) return false;
    s->inbound.position += footprint(&record);
    release_inbound(s);
    outbox_receipt(s, life, record.length);
    return true;
}

int session_take(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    if (s->state != SESSION_OPEN || s->tentative.count) return -1;
    if (s->unexpected.count && holds(&s->unexpected, wanted->source, wanted->context, wanted->tag)) return -1;
    if (s->link_count) pairs_uncork(s);
    struct direct_ring *via = first_ready_ring(s);
    struct direct_link *link = first_readable(s);
    if (!((via || link) && s->direct_first) && ring_ready(&s->inbound))
        return take_from_daemon(s, wanted, room) ? 1 : -1;
    if (link) return take_from_link(s, wanted, room, link) ? 1 : -1;
    if (via) return take_from_ring(s, wanted, room, via) ? 1 : -1;
    if (s->link_count && (!list_empty(&s->to_transmit) || room->flags & NF_IMMEDIATE)) return -1;
    return wanted->source && !((struct contact *)wanted->source)->life ? -1 : 0;
}
