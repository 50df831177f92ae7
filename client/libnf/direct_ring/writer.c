/* The writer's end of a direct ring. */
#include "direct_ring/internal.h"

static int64_t offer_word(const nf_request *send, int state) {
    return send->envelope.order << OFFER_BITS | state;
}

bool direct_mark(struct session *s, struct route *route) {
    struct record mark = {.kind = R_MARK, .handle = route->life->handle.key, .message = route->epoch + 1};
    if (atomic_load(&route->header->words.head) != route->ring.position || !outbox_try(s, &mark, NULL))
        return false;
    route->epoch++;
    route->state = ROUTE_CURRENT;
    return true;
}

/* Returns false if the ring is full, or if a new epoch is needed and cannot start yet. */
ALWAYS_INLINE bool write_record(struct session *s, struct route *route, struct record *record,
                                const void *payload) {
    if (route->state == ROUTE_PASSED && !direct_mark(s, route)) return false;
    record->handle = route->epoch;
    if (!ring_write(&route->ring, record, payload)) return false;
    if (ring_take_sleeper(&route->ring)) direct_tell(s, route, R_NUDGE, 0);
    return true;
}

/* The annex fills from its start, and starts again whenever the reader has caught up. Returns false if the
 * annex or the ring is full. */
static bool write_annexed(struct session *s, struct route *route, const struct record *send,
                          const void *data) {
    /* Pairs with the release in direct_advance: the reader has finished with those payloads. */
    if (atomic_load(&route->header->words.head) == route->ring.position) route->annex_used = 0;
    if (route->annex_used + send->length > DIRECT_ANNEX) return false;
    memcpy(route->annex + route->annex_used, data, send->length);
    struct record part = {.kind = R_PART,
                          .context = send->context,
                          .tag = send->tag,
                          .size = send->length,
                          .offset = route->annex_used};
    route->annex_used += (send->length + 63) & ~63U;
    return write_record(s, route, &part, NULL);
}

bool direct_send(struct session *s, struct route *route, int64_t context, int64_t tag, const void *data,
                 int64_t size) {
    if (size > DIRECT_EAGER && !(route->annex && atomic_load(&route->header->annexed))) return false;
    if (route->allowance < size + MESSAGE_COST) {
        uint64_t count = (uint64_t)route->count - (uint64_t)atomic_load(&route->header->received);
        uint64_t bytes = (uint64_t)route->bytes - (uint64_t)atomic_load(&route->header->received_bytes);
        route->allowance =
            DIRECT_WINDOW - min((int64_t)((bytes + count * MESSAGE_COST) & INT64_MAX), DIRECT_WINDOW);
        if (route->allowance < size + MESSAGE_COST) return false;
    }
    struct record send = {.kind = R_SEND, .length = (uint32_t)size, .context = context, .tag = tag};
    if (!(size > DIRECT_EAGER ? write_annexed(s, route, &send, data) : write_record(s, route, &send, data)))
        return false;
    route->allowance -= size + MESSAGE_COST;
    hint(&route->header->sent, ++route->count);
    hint(&route->header->sent_bytes, route->bytes += size);
    return true;
}

/* Offers. An exposed send's `progress` is 0 until the send is abandoned. From then on it is the time until
 * which a copy that the reader has begun is waited for. */

bool direct_offer(struct session *s, struct route *route, nf_request *send) {
    if (!route->epoch) direct_mark(s, route); /* there was no room for it in direct_connect */
    if (send->size > DIRECT_LONGEST || route->open == DIRECT_OFFERS || !direct_is_readable(route))
        return false;
    int slot = 0;
    while (route->sends[slot]) slot++;
    struct record offer = {.kind = R_OFFER,
                           .context = send->envelope.context,
                           .tag = send->envelope.tag,
                           .message = send->envelope.order,
                           .size = send->size,
                           .offset = slot,
                           .shared_offset = (intptr_t)send->buffer};
    atomic_store(&route->header->offers[slot], offer_word(send, OFFER_OPEN));
    if (!write_record(s, route, &offer, NULL)) {
        atomic_store(&route->header->offers[slot], OFFER_NONE);
        return false;
    }
    route->sends[slot] = send;
    if (!route->open++) direct_watch(s, route, true);
    request_move(s, send, NF_EXPOSED, NULL);
    return true;
}

static nf_request *vacate(struct session *s, struct route *route, int slot) {
    nf_request *send = route->sends[slot];
    route->sends[slot] = NULL;
    if (!--route->open) direct_watch(s, route, false);
    return send;
}

static void finish(struct session *s, struct route *route, int slot, enum nf_status status,
                   const char *reason) {
    request_finish(s, vacate(s, route, slot), status, reason);
}

static void offer_again(struct session *s, struct route *route, int slot) {
    nf_request *send = vacate(s, route, slot);
    bool given_up = send->progress;
    send->progress = 0;
    request_move(s, send, NF_ANNOUNCED, NULL);
    offer_again_by_daemon(s, send, send->envelope.order);
    if (given_up) offer_withdraw(s, send);
}

/* The daemon takes no offer after our CLOSE, so it could not step in for a read that failed later. */
void direct_offer_all_again(struct session *s) {
    for (struct link *link = s->routes.next, *next; link != &s->routes; link = next) {
        struct route *route = container_of(link, struct route, watched);
        next = link->next;
        if (route != route->life->out || !atomic_load(&route->header->takes_again)) continue;
        for (int slot = 0; slot < DIRECT_OFFERS; slot++) {
            const nf_request *send = route->sends[slot];
            if (!send) continue;
            _Atomic int64_t *word = &route->header->offers[slot];
            for (int state = OFFER_OPEN; state <= OFFER_TAKEN; state++)
                atomic_compare_exchange_strong(word, &(int64_t){offer_word(send, state)},
                                               offer_word(send, OFFER_AGAIN));
            if (atomic_load(word) == offer_word(send, OFFER_AGAIN)) offer_again(s, route, slot);
        }
    }
}

/* If the reader has answered the offer in `slot`, act on the answer. Otherwise take the offer back and finish
 * its send with `status`, unless the offer has gone beyond the state `latest`. */
static void settle(struct session *s, struct route *route, int slot, int latest, enum nf_status status,
                   const char *reason) {
    const nf_request *send = route->sends[slot];
    int64_t word = atomic_load(&route->header->offers[slot]);
    while (word == offer_word(send, OFFER_OPEN) || word == offer_word(send, OFFER_TAKEN)) {
        if ((word & ((1 << OFFER_BITS) - 1)) > latest) return;
        if (atomic_compare_exchange_strong(&route->header->offers[slot], &word, OFFER_NONE)) {
            finish(s, route, slot, status, reason);
            return;
        }
    }
    if (word == offer_word(send, OFFER_READ))
        finish(s, route, slot, NF_OK, NULL);
    else if (word == offer_word(send, OFFER_AGAIN) && status != NF_CANCELLED) /* the ring is at its end */
        finish(s, route, slot, status, reason);
    else if (word == offer_word(send, OFFER_AGAIN) && s->state != SESSION_CLOSED)
        offer_again(s, route, slot);
    else
        finish(s, route, slot, NF_LOST, "it could not read the message from this process's memory");
}

/* This also ends the abandoned sends whose reader seems to have been stopped in mid-copy. */
void direct_answered(struct session *s, struct route *route) {
    route->seen = atomic_load(route->word);
    for (int slot = 0; slot < DIRECT_OFFERS && route->open; slot++) {
        nf_request *send = route->sends[slot];
        if (!send) continue;
        bool overdue = send->progress && send->progress <= s->driver->now(s);
        if (send->progress && !overdue) s->due = min(s->due, send->progress);
        settle(s, route, slot, overdue ? OFFER_TAKEN : OFFER_NONE, NF_CANCELLED, NULL);
    }
}

void direct_cancel(struct session *s, nf_request *send, bool abandon) {
    struct route *route = send->life->out;
    int slot = 0;
    while (route->sends[slot] != send) slot++;
    if (abandon && !send->progress) send->progress = s->driver->now(s) + LONGEST_HOLD;
    if (abandon) s->due = min(s->due, send->progress);
    settle(s, route, slot, OFFER_OPEN, NF_CANCELLED, NULL);
}

void direct_disconnect(struct session *s, struct life *life, enum nf_status status, const char *reason) {
    struct route *route = life->out;
    for (int slot = 0; slot < DIRECT_OFFERS; slot++)
        if (route->sends[slot]) settle(s, route, slot, OFFER_TAKEN, status, reason);
    life->discarded = atomic_load(&route->header->received) != route->count;
    direct_tell(s, route, R_GONE, 0);
    life->out = NULL;
    free(route);
}
