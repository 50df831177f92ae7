/* The sending half of a pair: the log of its envelopes, its offers, and the peer's acks. */
#include "direct_link/internal.h"

enum {
    /* Beyond this offset an empty log starts over, so that a quiet pair touches few pages. */
    REWIND = 32 << 10,
    ROOM_WAIT = 3000,       /* microseconds that a send waits for room, before it goes through the daemon */
    TRUNK_RATE = 600,       /* bytes per microsecond that the daemon can keep up with */
    FLOOD_BACKOFF = 500000, /* microseconds for which a flood is then left to the daemon */
    /* Short sends in a burst are corked, so that they share packets. */
    CORK_GAP = 20,         /* microseconds; a send that follows the last one later is not corked */
    CORK_SIZE = 16 << 10,  /* the longest message that is corked */
    CORK_BYTES = 32 << 10, /* a packet leaves once it has this much */
    LONG_BURST = 8,        /* sends; after a burst this long, the next is corked from its second send */
};

static void set_head(struct pair *pair, int64_t position) {
    pair->log.known = position;
    if (pair->transmitted < position) pair->transmitted = position;
    /* The daemon reads the head again after it has copied records. If we have overwritten those meanwhile,
     * this fence ensures that it sees that the head has passed them. */
    atomic_store_explicit(&pair->header->words.head, position, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

/* Empty the log for new links. The daemon has replayed all that it holds. */
void pair_restart(struct pair *pair) {
    pair->acked = pair->replayed = pair->logged;
    set_head(pair, pair->log.position);
}

void pair_replay(struct session *s, struct pair *pair) {
    if (pair->acked < pair->logged && pair->replayed < pair->logged)
        outbox_put_simple(s, R_REPLAY, pair->life, 0, 0);
    pair->replayed = pair->logged;
}

void pair_bypass(struct session *s, struct pair *pair) {
    pair_replay(s, pair);
    pair->bypassed = true;
    pair->room_deadline = 0;
}

static bool has_room(const struct pair *pair, const struct record *record) {
    /* A pair that has fallen back on the daemon returns to its links only when half of the room is free. */
    int64_t in_log = pair->log.position - pair->log.known, unreceived = pair->spent - pair->freed;
    if (pair->bypassed && (2 * in_log > LOG_SIZE || 2 * unreceived > PAIR_WINDOW)) return false;
    return in_log + 2 * footprint(record) <= LOG_SIZE &&
           (record->kind != R_SEND || unreceived + record->length + MESSAGE_COST <= PAIR_WINDOW);
}

/* How many sends at the start of a burst are never corked. */
static int64_t prompt_sends(const struct pair *pair) { return pair->streams ? 1 : 2; }

/* Count a send in the burst since the program's last poll, and return whether it should be corked. The next
 * poll sends what is corked, or else the background thread does, on a timer. */
static bool should_cork(struct session *s, struct pair *pair) {
    if (pair->polls != s->polls) {
        pair->polls = s->polls;
        pair->streams = pair->burst >= LONG_BURST;
        pair->burst = 0;
    }
    int64_t last = pair->last_send;
    if (++pair->burst <= prompt_sends(pair)) return false;
    pair->last_send = s->driver->now(s);
    return pair->last_send - last < CORK_GAP;
}

/* Records are read in order, so a flood of them on unequal rails waits for the slowest, and the log is too
 * short to hide that wait. The daemon has more room, and keeps up with rails that carry under TRUNK_RATE in
 * all. */
static bool suits_the_trunk(const struct pair *pair) {
    return pair->count > 1 && pair_rate(pair) < TRUNK_RATE;
}

static enum admission admit(struct session *s, struct pair *pair, const struct record *record) {
    if (pair->state != PAIR_LINKED || (pair->bypassed && pair->backoff_until > s->driver->now(s)))
        return REFUSED;
    if (has_room(pair, record)) return ADMITTED;
    if (pair->bypassed) return REFUSED;
    int64_t now = s->driver->now(s);
    if (!pair->room_deadline) pair->room_deadline = now + ROOM_WAIT;
    if (pair->transmitted < pair->log.position && suits_the_trunk(pair))
        pair->backoff_until = now + FLOOD_BACKOFF;
    if (now >= pair->room_deadline || now < pair->backoff_until) return REFUSED;
    s->due = min(s->due, pair->room_deadline);
    s->wants_acks = true;
    return DELAYED;
}

/* Add a record to the log, and transmit or cork it. */
static enum admission append(struct session *s, struct pair *pair, struct record *record, const void *data) {
    enum admission admission = admit(s, pair, record);
    if (admission != ADMITTED) return admission;
    record->handle = pair->logged + 1;
    if (pair->bypassed) {
        struct record mark = {.kind = R_MARK, .handle = pair->life->handle.key, .message = record->handle};
        if (!outbox_try(s, &mark, NULL)) return REFUSED;
        record->flags = F_MARKED;
        pair->bypassed = false;
    }
    struct ring *log = &pair->log;
    if (log->known == log->position && log->position % LOG_SIZE > REWIND)
        set_head(pair, log->position += LOG_SIZE - log->position % LOG_SIZE);
    ring_write(log, record, data);
    pair->logged++;
    pair->room_deadline = 0;
    bool corks = should_cork(s, pair) && record->length <= CORK_SIZE;
    if (corks && log->position - pair->transmitted < CORK_BYTES) {
        if (list_empty(&pair->corked)) {
            list_insert(&s->corked, &pair->corked);
            pair_note_traffic(s, pair);
        }
        return ADMITTED;
    }
    transmit_log(s, pair);
    if (pair->burst >= prompt_sends(pair)) pair->last_send = s->driver->now(s);
    s->wants_acks |=
        2 * (log->position - log->known) > LOG_SIZE || 2 * (pair->spent - pair->freed) > PAIR_WINDOW;
    return ADMITTED;
}

enum admission pair_send(struct session *s, struct pair *pair, int64_t context, int64_t tag, const void *data,
                         int64_t size) {
    struct record record = {.kind = R_SEND, .length = (uint32_t)size, .context = context, .tag = tag};
    enum admission admission = append(s, pair, &record, data);
    if (admission != ADMITTED) return admission;
    pair->spent += size + MESSAGE_COST;
    store_relaxed(&pair->header->sent, atomic_load_explicit(&pair->header->sent, memory_order_relaxed) + 1);
    store_relaxed(&pair->header->sent_bytes,
                  atomic_load_explicit(&pair->header->sent_bytes, memory_order_relaxed) + size);
    return ADMITTED;
}

/* Offers. */

enum admission pair_offer(struct session *s, struct pair *pair, nf_request *send) {
    if (pair->open == PAIR_OFFERS) return REFUSED;
    int slot = 0;
    while (pair->sends[slot]) slot++;
    struct record offer = {.kind = R_OFFER,
                           .context = send->envelope.context,
                           .tag = send->envelope.tag,
                           .message = (pair->logged + 1) << SLOT_BITS | slot,
                           .size = send->size};
    enum admission admission = append(s, pair, &offer, NULL);
    if (admission != ADMITTED) return admission;
    pair->sends[slot] = send;
    pair->open++;
    send->offer = offer.message;
    request_move(s, send, NF_ANNOUNCED, NULL);
    request_link(s, send, true);
    return ADMITTED;
}

static nf_request *find_send(const struct pair *pair, int64_t offer) {
    nf_request *send = pair->sends[slot_of(offer)];
    return send && send->offer == offer ? send : NULL;
}

/* The send may have been cancelled while the answer was on its way. */
void pair_take_answer(struct session *s, struct pair *pair, const struct record *answer) {
    nf_request *send = find_send(pair, answer->message);
    if (!send || !(send->flags & LINKED) || send->state != NF_ANNOUNCED) return;
    if (answer->kind == R_DECLINE) {
        request_finish(s, send, NF_OK, NULL);
        return;
    }
    request_move(s, send, NF_MOVING, &pair->accepted);
    pair_queue_transmit(s, pair);
}

void pair_retract(struct session *s, nf_request *send) {
    pair_bypass(s, send->life->pair);
    outbox_put_simple(s, R_RETRACT, send->life, send->offer, 0);
    request_finish(s, send, NF_CANCELLED, NULL);
}

/* The links are going. Offer the daemon whatever of each send the peer has not acknowledged. */
void pair_offer_again(struct session *s, struct pair *pair) {
    for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++)
        for (int64_t i = link->chunks_acked; i < link->chunks_sent; i++) {
            const struct flight *flight = &link->flights[i % MAX_FLIGHTS];
            nf_request *send = find_send(pair, flight->offer);
            if (send) send->progress = min(send->progress, flight->offset);
        }
    for (int slot = 0; slot < PAIR_OFFERS; slot++) {
        nf_request *send = pair->sends[slot];
        if (!send || !(send->flags & LINKED)) continue;
        request_link(s, send, false);
        request_move(s, send, send->state, NULL);
        offer_again_by_daemon(s, send, send->offer);
    }
}

/* Acks. */

/* Drop the records up to the number `arrived`. */
static void trim_log(struct pair *pair, int64_t arrived) {
    struct ring rest = pair->log;
    rest.position = rest.known;
    rest.known = pair->log.position;
    struct record record;
    if (arrived == pair->logged) rest.position = rest.known;
    for (int64_t number = pair->acked; number < arrived && rest.position < rest.known; number++)
        rest.position = ring_peek(&rest, &record) ? rest.position + footprint(&record) : rest.known;
    pair->acked = arrived;
    set_head(pair, rest.position);
}

/* A round trip that was measured amid a flood includes the flood's queues, so look for a shorter one. */
static void review_round_trips(struct pair *pair) {
    for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++)
        link->gauge.round_trip = min(link->gauge.round_trip, socket_round_trip(link->socket));
}

void pair_take_acks(struct session *s, struct direct_link *link, const struct acks *acks) {
    struct pair *pair = link->pair;
    struct gauge *gauge = &link->gauge;
    if (acks->taken < gauge->acked || acks->taken > gauge->written || acks->arrived > pair->logged ||
        acks->freed > pair->spent) {
        pair_break(s, pair);
        return;
    }
    if (pair->state == PAIR_GREETING) pair->state = PAIR_LINKED;
    if (acks->arrived > pair->acked) trim_log(pair, acks->arrived);
    if (acks->freed > pair->freed) pair->freed = acks->freed;
    if (acks->taken == gauge->acked) return;
    int64_t period_end = gauge->period_end;
    gauge_ack(gauge, acks->taken, pair->count > 1 ? s->driver->now(s) : 0);
    if (pair->count > 1 && gauge->period_end != period_end) review_round_trips(pair);
    for (; link->chunks_acked < link->chunks_sent &&
           link->flights[link->chunks_acked % MAX_FLIGHTS].end <= acks->taken;
         link->chunks_acked++) {
        nf_request *send = find_send(pair, link->flights[link->chunks_acked % MAX_FLIGHTS].offer);
        if (send && !--send->flights && list_empty(&send->waiting)) request_finish(s, send, NF_OK, NULL);
    }
    if (!list_empty(&pair->accepted) || (pair->transmitted < pair->log.position && list_empty(&pair->corked)))
        pair_queue_transmit(s, pair);
}

/* Take the receipts from the peer's log header, which its daemon sends when the loan ends. They stand in for
 * any acks that were lost with the links. */
void pair_take_receipts(struct session *s, struct pair *pair, const char *words) {
    int64_t word;
    memcpy(&word, words, sizeof word);
    if (word > pair->freed) pair->freed = min(word, pair->spent);
    for (int slot = 0; slot < PAIR_OFFERS && pair->open; slot++) {
        memcpy(&word, words += sizeof word, sizeof word);
        if (pair->sends[slot] && pair->sends[slot]->offer == word)
            request_finish(s, pair->sends[slot], NF_OK, NULL);
    }
}
