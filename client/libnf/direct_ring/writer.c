/* The writer's end of a direct ring. */
#include "direct_ring/internal.h"

static int64_t offer_word(const nf_request *send, int state) {
    return send->envelope.order << OFFER_BITS | state;
}

bool direct_ring_start_epoch(struct session *s, struct direct_ring *direct) {
    struct record mark = {.kind = R_MARK, .handle = direct->life->handle.key, .message = direct->epoch + 1};
    if (atomic_load(&direct->header->words.head) != direct->ring.position || !outbox_try(s, &mark, NULL))
        return false;
    direct->epoch++;
    direct->state = RING_CURRENT;
    return true;
}

/* Returns false if the ring is full, or if a new epoch is needed and cannot start yet. */
ALWAYS_INLINE bool write_record(struct session *s, struct direct_ring *direct, struct record *record,
                                const void *payload) {
    if (direct->state == RING_BYPASSED && !direct_ring_start_epoch(s, direct)) return false;
    record->handle = direct->epoch;
    if (!ring_write(&direct->ring, record, payload)) return false;
    if (ring_claim_wakeup(&direct->ring)) direct_ring_notify(s, direct, R_NUDGE, 0);
    return true;
}

/* The annex fills from its start, and starts again whenever the reader has caught up. Returns false if the
 * annex or the ring is full. */
static bool write_annexed(struct session *s, struct direct_ring *direct, const struct record *send,
                          const void *data) {
    /* Pairs with the release in direct_ring_advance: the reader has finished with those payloads. */
    if (atomic_load(&direct->header->words.head) == direct->ring.position) direct->annex_used = 0;
    if (direct->annex_used + send->length > DIRECT_ANNEX) return false;
    memcpy(direct->annex + direct->annex_used, data, send->length);
    struct record part = {.kind = R_PART,
                          .context = send->context,
                          .tag = send->tag,
                          .size = send->length,
                          .offset = direct->annex_used};
    direct->annex_used += (send->length + 63) & ~63U;
    return write_record(s, direct, &part, NULL);
}

bool direct_ring_send(struct session *s, struct direct_ring *direct, int64_t context, int64_t tag,
                      const void *data, int64_t size) {
    if (size > DIRECT_EAGER && !(direct->annex && atomic_load(&direct->header->annexed))) return false;
    if (direct->allowance < size + MESSAGE_COST) {
        uint64_t count = (uint64_t)direct->count - (uint64_t)atomic_load(&direct->header->received);
        uint64_t bytes = (uint64_t)direct->bytes - (uint64_t)atomic_load(&direct->header->received_bytes);
        direct->allowance =
            DIRECT_WINDOW - min((int64_t)((bytes + count * MESSAGE_COST) & INT64_MAX), DIRECT_WINDOW);
        if (direct->allowance < size + MESSAGE_COST) return false;
    }
    struct record send = {.kind = R_SEND, .length = (uint32_t)size, .context = context, .tag = tag};
    if (!(size > DIRECT_EAGER ? write_annexed(s, direct, &send, data) : write_record(s, direct, &send, data)))
        return false;
    direct->allowance -= size + MESSAGE_COST;
    store_relaxed(&direct->header->sent, ++direct->count);
    store_relaxed(&direct->header->sent_bytes, direct->bytes += size);
    return true;
}

/* Offers. An exposed send's `progress` is 0 until the send is abandoned. From then on it is the time until
 * which a copy that the reader has begun is waited for. */

bool direct_ring_offer(struct session *s, struct direct_ring *direct, nf_request *send) {
    /* The first MARK may have found the daemon's ring full in direct_ring_connect. */
    if (!direct->epoch) direct_ring_start_epoch(s, direct);
    if (send->size > DIRECT_LONGEST || direct->open == DIRECT_OFFERS || !direct_ring_can_expose(direct))
        return false;
    int slot = 0;
    while (direct->sends[slot]) slot++;
    struct record offer = {.kind = R_OFFER,
                           .context = send->envelope.context,
                           .tag = send->envelope.tag,
                           .message = send->envelope.order,
                           .size = send->size,
                           .offset = slot,
                           .shared_offset = (intptr_t)send->buffer};
    atomic_store(&direct->header->offers[slot], offer_word(send, OFFER_OPEN));
    if (!write_record(s, direct, &offer, NULL)) {
        atomic_store(&direct->header->offers[slot], OFFER_NONE);
        return false;
    }
    direct->sends[slot] = send;
    if (!direct->open++) direct_ring_watch(s, direct, true);
    request_move(s, send, NF_EXPOSED, NULL);
    return true;
}

static nf_request *vacate(struct session *s, struct direct_ring *direct, int slot) {
    nf_request *send = direct->sends[slot];
    direct->sends[slot] = NULL;
    if (!--direct->open) direct_ring_watch(s, direct, false);
    return send;
}

static void finish(struct session *s, struct direct_ring *direct, int slot, enum nf_status status,
                   const char *reason) {
    request_finish(s, vacate(s, direct, slot), status, reason);
}

static void offer_again(struct session *s, struct direct_ring *direct, int slot) {
    nf_request *send = vacate(s, direct, slot);
    bool given_up = send->progress;
    send->progress = 0;
    request_move(s, send, NF_ANNOUNCED, NULL);
    offer_again_by_daemon(s, send, send->envelope.order);
    if (given_up) offer_withdraw(s, send);
}

/* The daemon takes no offer after our CLOSE, so it could not step in for a read that failed later. */
void direct_rings_offer_again(struct session *s) {
    for (struct link *link = s->watched_rings.next, *next; link != &s->watched_rings; link = next) {
        struct direct_ring *direct = container_of(link, struct direct_ring, watched);
        next = link->next;
        if (direct != direct->life->out || !atomic_load(&direct->header->takes_again)) continue;
        for (int slot = 0; slot < DIRECT_OFFERS; slot++) {
            const nf_request *send = direct->sends[slot];
            if (!send) continue;
            _Atomic int64_t *word = &direct->header->offers[slot];
            for (int state = OFFER_OPEN; state <= OFFER_TAKEN; state++)
                atomic_compare_exchange_strong(word, &(int64_t){offer_word(send, state)},
                                               offer_word(send, OFFER_AGAIN));
            if (atomic_load(word) == offer_word(send, OFFER_AGAIN)) offer_again(s, direct, slot);
        }
    }
}

/* If the reader has answered the offer in `slot`, act on the answer. Otherwise take the offer back and finish
 * its send with `status`. An offer is first OFFER_OPEN and then OFFER_TAKEN, and `latest` is the last of
 * these in which it may be taken back. */
static void settle(struct session *s, struct direct_ring *direct, int slot, int latest, enum nf_status status,
                   const char *reason) {
    const nf_request *send = direct->sends[slot];
    int64_t word = atomic_load(&direct->header->offers[slot]);
    while (word == offer_word(send, OFFER_OPEN) || word == offer_word(send, OFFER_TAKEN)) {
        if ((word & ((1 << OFFER_BITS) - 1)) > latest) return;
        if (atomic_compare_exchange_strong(&direct->header->offers[slot], &word, OFFER_NONE)) {
            finish(s, direct, slot, status, reason);
            return;
        }
    }
    if (word == offer_word(send, OFFER_READ))
        finish(s, direct, slot, NF_OK, NULL);
    else if (word == offer_word(send, OFFER_AGAIN) && status != NF_CANCELLED) /* we are disconnecting */
        finish(s, direct, slot, status, reason);
    else if (word == offer_word(send, OFFER_AGAIN) && s->state != SESSION_CLOSED)
        offer_again(s, direct, slot);
    else
        finish(s, direct, slot, NF_LOST, "it could not read the message from this process's memory");
}

/* This also ends the abandoned sends whose reader seems to have been stopped in mid-copy. */
void direct_ring_take_answers(struct session *s, struct direct_ring *direct) {
    direct->seen = atomic_load(direct->word);
    for (int slot = 0; slot < DIRECT_OFFERS && direct->open; slot++) {
        nf_request *send = direct->sends[slot];
        if (!send) continue;
        bool overdue = send->progress && send->progress <= s->driver->now(s);
        if (send->progress && !overdue) s->due = min(s->due, send->progress);
        settle(s, direct, slot, overdue ? OFFER_TAKEN : OFFER_NONE, NF_CANCELLED, NULL);
    }
}

void direct_ring_cancel(struct session *s, nf_request *send, bool abandon) {
    struct direct_ring *direct = send->life->out;
    int slot = 0;
    while (direct->sends[slot] != send) slot++;
    if (abandon && !send->progress) send->progress = s->driver->now(s) + LONGEST_HOLD;
    if (abandon) s->due = min(s->due, send->progress);
    settle(s, direct, slot, OFFER_OPEN, NF_CANCELLED, NULL);
}

void direct_ring_disconnect(struct session *s, struct life *life, enum nf_status status, const char *reason) {
    struct direct_ring *direct = life->out;
    for (int slot = 0; slot < DIRECT_OFFERS; slot++)
        if (direct->sends[slot]) settle(s, direct, slot, OFFER_TAKEN, status, reason);
    life->discarded = atomic_load(&direct->header->received) != direct->count;
    direct_ring_notify(s, direct, R_GONE, 0);
    life->out = NULL;
    free(direct);
}
