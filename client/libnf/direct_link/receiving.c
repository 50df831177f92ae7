/* The way in to a pair: its peer's records, in order and once each, from any link or from a replay. The peer
 * is trusted no more than the daemon trusts a client. */
#include "state/session.h"

enum {
    ACK_BYTES = LOG_SIZE / 4, /* of records, that are acknowledged without waiting for a ride */
    ACK_CHUNKS = 2 << 20,     /* the same of chunks, where no gauge needs to know sooner */
    ACK_FLIGHTS = MAX_FLIGHTS / 4,
};

static void count_taken(struct session *s, struct direct_link *link, int64_t size, int64_t enough) {
    link->taken += size;
    s->stirred++;
    s->owes_acks = true;
    if (link->taken - link->told >= (link->pair->count > 1 ? LOADED : enough)) link_acknowledge(s, link);
}

static void settle(struct session *s, struct pair *pair) {
    hint(&pair->header->settled, ++pair->settled);
    if (pair->ended) pair_free_if_done(s, pair);
}

/* A short message has been received. */
void pair_receipt(struct session *s, struct pair *pair, int64_t size) {
    hint(&pair->header->freed, pair->refunded += size + MESSAGE_COST);
    s->owes_acks |= pair->count > 0;
    if (pair->count && pair->refunded - pair->told_refunded >= PAIR_WINDOW / 4)
        link_acknowledge(s, pair->links);
    settle(s, pair);
}

/* Order. */

static bool is_sound(const struct pair *pair, const struct record *record) {
    if (record->kind == R_SEND)
        return pair->charged - pair->refunded + record->length + MESSAGE_COST <= PAIR_WINDOW;
    return record->kind == R_OFFER && !record->length && record->size <= INT64_C(1) << OFFSET_BITS &&
           record->message >> SLOT_BITS == record->handle && !pair->messages[slot_of(record->message)];
}

/* Have the links looked at again that were waiting for their turn. */
static void go_on(struct session *s, struct pair *pair) {
    pair->waiting = false;
    for (int i = 0; i < pair->count; i++) link_hear(s, &pair->links[i]);
}

void pair_marked(struct session *s, struct pair *pair, int64_t number) {
    pair->marked = number;
    if (pair->waiting) go_on(s, pair);
}

/* The next record has been taken. */
void pair_arrived(struct session *s, struct pair *pair, const struct record *record) {
    hint(&pair->header->arrived, ++pair->arrived);
    if (record->kind == R_SEND) pair->charged += record->length + MESSAGE_COST;
    if (pair->waiting) go_on(s, pair);
}

/* Turn a REPLAY into the record that it stands for. False if we have that already. */
bool pair_replayed(struct pair *pair, struct record *record) {
    record->kind = record->flags & F_AGAIN ? R_OFFER : R_SEND;
    record->handle = record->message >> SLOT_BITS;
    if (!pair || !pair->header || pair->ended || record->handle <= pair->arrived) return false;
    pair->life->garbled |= record->handle != pair->arrived + 1 || !is_sound(pair, record);
    return !pair->life->garbled;
}

/* Offers. */

struct message *pair_find(const struct pair *pair, int64_t offer) {
    struct message *message = pair ? pair->messages[slot_of(offer)] : NULL;
    return message && message->number == offer ? message : NULL;
}

void pair_offered(struct message *message, const struct record *record) {
    message->linked = true;
    message->number = record->message;
    message->life->pair->messages[slot_of(record->message)] = message;
}

/* Without links it says nothing, and the offer is answered when it is made again. */
void pair_answer(struct session *s, struct message *message, bool accepts) {
    struct pair *pair = message->life->pair;
    pair->landing += accepts;
    if (!accepts) hint(&pair->header->finished[slot_of(message->number)], message->number);
    if (!pair->count) return;
    if (pair->answer_count == PAIR_OFFERS)
        pair_break(s, pair);
    else
        pair->answers[pair->answer_count++] = accepts ? message->number : -message->number;
    pair_talk(s, pair);
}

/* The message needs the links no more. */
void pair_forget(struct session *s, struct message *message) {
    struct pair *pair = message->life->pair;
    pair->messages[slot_of(message->number)] = NULL;
    pair->landing -= message->state == MESSAGE_MOVING;
    message->linked = false;
    settle(s, pair);
}

void pair_retracted(struct session *s, struct pair *pair, int64_t offer) {
    struct message *message = pair_find(pair, offer);
    if (message) receive_withdraw(s, message, F_REFUSED);
}

/* What the peer has not offered again by now, it has taken back, or died with. */
void pair_drop_offers(struct session *s, struct pair *pair, int flags) {
    for (int slot = 0; slot < PAIR_OFFERS; slot++)
        if (pair->messages[slot]) receive_withdraw(s, pair->messages[slot], F_REFUSED | flags);
}

/* Chunks. */

/* Where the rest of the link's chunk goes, or NULL if nowhere. Ask before each write, as a receive may have
 * been given up meanwhile. */
char *chunk_destination(struct session *s, struct direct_link *link) {
    struct message *message = pair_find(link->pair, link->chunk.offer);
    if (!message) return NULL;
    int64_t end = link->chunk.offset + link->chunk.size;
    char *buffer = receive_destination(s, message, end);
    if (!buffer) pair_break(s, link->pair); /* the daemon can hold it until there is memory */
    return buffer ? buffer + end - link->chunk.left : NULL;
}

void chunk_landed(struct session *s, struct direct_link *link, int64_t size) {
    struct pair *pair = link->pair;
    if ((link->chunk.left -= size) || pair->state == PAIR_BROKEN) return;
    struct message *message = pair_find(pair, link->chunk.offer);
    bool whole = message && (message->landed += link->chunk.size) >= message->size;
    if (whole && !receive_complete(s, message)) {
        pair_break(s, pair);
        return;
    }
    if (whole) hint(&pair->header->finished[slot_of(link->chunk.offer)], link->chunk.offer);
    count_taken(s, link, link->chunk.size, ACK_CHUNKS);
    if (++link->chunk.count % ACK_FLIGHTS == 0) link_acknowledge(s, link);
    for (struct direct_link *each = pair->links; whole && each < pair->links + pair->count; each++)
        if (each->taken != each->told) link_acknowledge(s, each);
}

static bool begin_chunk(struct session *s, struct direct_link *link, const struct record *part) {
    const struct message *message = pair_find(link->pair, part->message);
    bool fits = !message || (message->state == MESSAGE_MOVING && part->offset <= message->size - part->size);
    if (!fits || link->at != link->packet_end || (link->opener && part->size > MAX_PACKET)) return false;
    link->chunk.offer = part->message;
    link->chunk.offset = part->offset;
    link->chunk.size = link->chunk.left = part->size;
    if (!part->size) chunk_landed(s, link, 0);
    return true;
}

/* Reading a link. */

void link_advance(struct session *s, struct direct_link *link, const struct record *record) {
    link->at += footprint(record);
    if (link->at == link->packet_end)
        count_taken(s, link, link->packet_size, record->kind == R_PART ? ACK_CHUNKS : ACK_BYTES);
}

/* False if it makes no sense. */
static bool obey(struct session *s, struct direct_link *link, const struct record *record) {
    link_advance(s, link, record);
    switch (record->kind) {
    case R_PART: return begin_chunk(s, link, record);
    case R_ACCEPT:
    case R_DECLINE: pair_answered(s, link->pair, record); return true;
    default: return record->kind == R_SEND || record->kind == R_OFFER; /* that a replay has brought */
    }
}

/* Deal with all that precedes the next envelope, and return its payload. NULL if there is none yet, and then
 * the link is no longer `heard`, unless it has done `most` bytes of work. */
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
            if (!payload || !obey(s, link, record)) pair_break(s, pair);
            *work += MESSAGE_COST;
        } else if (record->handle > pair->arrived + 1 ||
                   (record->flags & F_MARKED && record->handle > pair->marked)) {
            pair->waiting = true;
            break;
        } else if (is_sound(pair, record) && !pair->life->garbled) {
            return payload;
        } else {
            pair_break(s, pair);
        }
    }
    list_remove(&link->heard);
    return NULL;
}
