/* Reading a direct link: takes the peer's records in order and once each, from any link or from a replay. It
 * checks all that the peer writes, as the daemon checks a client. */
#include "progress/internal.h"

/* Whether an envelope keeps within the peer's window, or names a free slot. */
static bool is_valid(const struct pair *pair, const struct record *record) {
    if (record->kind == R_SEND)
        return pair->charged - pair->refunded + record->length + MESSAGE_COST <= PAIR_WINDOW;
    return record->kind == R_OFFER && !record->length && record->size <= INT64_C(1) << OFFSET_BITS &&
           record->message >> SLOT_BITS == record->handle && !pair->messages[slot_of(record->message)];
}

/* A link's next record was not yet due, and may be now. */
static void requeue_links(struct session *s, struct pair *pair) {
    pair->waiting = false;
    for (int i = 0; i < pair->count; i++) link_queue_read(s, &pair->links[i]);
}

/* Take a MARK: the record with that number no longer has to wait for one that went through the daemon. */
void pair_take_mark(struct session *s, struct pair *pair, int64_t number) {
    pair->marked = number;
    if (pair->waiting) requeue_links(s, pair);
}

/* The peer's next envelope has been taken. */
void pair_count_arrival(struct session *s, struct pair *pair, const struct record *record) {
    store_relaxed(&pair->header->arrived, ++pair->arrived);
    if (record->kind == R_SEND) pair->charged += record->length + MESSAGE_COST;
    if (pair->waiting) requeue_links(s, pair);
}

/* Turn a REPLAY into the record that it stands for. Returns false if that is a repeat, or is invalid. */
bool pair_decode_replay(struct pair *pair, struct record *record) {
    record->kind = record->flags & F_AGAIN ? R_OFFER : R_SEND;
    record->handle = record->message >> SLOT_BITS;
    if (!pair || !pair->header || pair->ended || record->handle <= pair->arrived) return false;
    pair->life->corrupt |= record->handle != pair->arrived + 1 || !is_valid(pair, record);
    return !pair->life->corrupt;
}

void link_advance(struct session *s, struct direct_link *link, const struct record *record) {
    link->at += footprint(record);
    if (link->at == link->packet_end)
        count_taken(s, link, link->packet_size, record->kind == R_PART ? ACK_CHUNKS : ACK_BYTES);
}

/* Take any record but a new envelope. Returns false if it is invalid. */
static bool take_other_record(struct session *s, struct direct_link *link, const struct record *record) {
    link_advance(s, link, record);
    switch (record->kind) {
    case R_PART: return chunk_begin(s, link, record);
    case R_ACCEPT:
    case R_DECLINE: pair_take_answer(s, link->pair, record); return true;
    default: return record->kind == R_SEND || record->kind == R_OFFER; /* a repeat, after a replay */
    }
}

/* Take all that precedes the link's next envelope, and return that envelope's payload. Returns NULL if `work`
 * reaches `most` first. Also returns NULL if no envelope is due, and then the link leaves the session's
 * list. */
const char *link_peek(struct session *s, struct direct_link *link, struct record *record, int64_t *work,
                      int64_t most) {
    struct pair *pair = link->pair;
    while (pair->state != PAIR_BROKEN) {
        if (*work >= most) return NULL;
        if (link->at == link->packet_end) {
            int64_t size = link_unpack(s, link) ? 1 : link->drained ? 0 : link_fill(s, link);
            if (!size) break;
            *work += size;
            continue;
        }
        const char *payload = record_decode(record, link->in + link->at, link->packet_end - link->at);
        bool fresh =
            payload && (record->kind == R_SEND || record->kind == R_OFFER) && record->handle > pair->arrived;
        if (!fresh) {
            if (!payload || !take_other_record(s, link, record)) pair_break(s, pair);
            *work += MESSAGE_COST;
        } else if (record->handle > pair->arrived + 1 ||
                   (record->flags & F_MARKED && record->handle > pair->marked)) {
            pair->waiting = true;
            break;
        } else if (is_valid(pair, record) && !pair->life->corrupt) {
            return payload;
        } else {
            pair_break(s, pair);
        }
    }
    list_remove(&link->readable);
    return NULL;
}
