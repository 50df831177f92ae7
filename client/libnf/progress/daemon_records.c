/* Acts on the daemon's records other than envelopes: about names, lives, transfers and direct routes. */
#include "progress/internal.h"

static bool take_bound(struct session *s, const struct record *record, const char *address) {
    struct contact *contact = directory_contact(s, address, record->length);
    if (!contact || !directory_bind(s, contact, record->handle)) return false;
    for (nf_request *request; (request = first_waiting(&contact->unbound));)
        if (request->state == NF_POSTED)
            request_move(s, request, NF_POSTED, NULL);
        else
            session_dispatch(s, request);
    return true;
}

/* The payload is an address, a space, and the reason why the address has no life. */
static bool take_absent(struct session *s, const char *text, size_t size) {
    const char *space = memchr(text, ' ', size);
    size_t length = space ? (size_t)(space - text) : size, skip = length + (space != NULL);
    struct contact *contact = directory_contact(s, text, length);
    if (contact) directory_absent(s, contact, directory_intern(s, text + skip, size - skip));
    return contact;
}

/* Withdraw the open offers of a pair that has lost its links. The peer has offered the others again through
 * the daemon, so it has cancelled these, or has died. */
static void withdraw_link_offers(struct session *s, struct pair *pair, int flags) {
    for (int slot = 0; slot < PAIR_OFFERS; slot++)
        if (pair->messages[slot]) receive_withdraw(s, pair->messages[slot], F_REFUSED | flags);
}

static void end_pair(struct session *s, struct pair *pair) {
    pair_close_links(s, pair);
    withdraw_link_offers(s, pair, F_FAILED);
    pair_end(s, pair);
}

static void lose_ring_writer(struct session *s, struct direct_ring *direct) {
    for (int slot = 0; slot < DIRECT_OFFERS; slot++)
        if (direct->messages[slot]) receive_withdraw(s, direct->messages[slot], F_REFUSED | F_FAILED);
    direct_ring_orphan(s, direct);
}

/* A receive that is just being started was meant for the contact's next life, so it starts again. */
static void take_ended(struct session *s, struct life *life, const struct record *record,
                       const char *reason) {
    struct contact *contact = life->contact;
    life->end_reason = directory_intern(s, reason, record->length);
    contact->public.died = record->message != 0;
    directory_end(s, life);
    if (life->out) direct_ring_disconnect(s, life, NF_LOST, life->end_reason);
    if (life->pair) end_pair(s, life->pair);
    if ((record->flags & F_FAILED || life->discarded || life->buffered_sends > record->size) &&
        list_empty(&contact->discard))
        list_insert(&s->discards, &contact->discard);
    nf_request *fresh = NULL, *request;
    for (struct link *link = s->posted.entries.next, *next; contact->posted; link = next) {
        next = link->next;
        request = container_of(entry_of(link), nf_request, envelope);
        if (peer_of(request) != contact) continue;
        if (request == s->starting)
            request_move(s, fresh = request, NF_NEW, NULL);
        else
            request_finish(s, request, NF_LOST, life->end_reason);
    }
    if (fresh) session_dispatch(s, fresh);
    while ((request = first_waiting(&contact->watchers))) request_finish(s, request, NF_OK, NULL);
}

static void take_echo(struct session *s, nf_request *request) {
    if (request->kind == NF_RECEIVE)
        receive_abandon(s, request);
    else if (request->kind == NF_SEND) /* too late to cancel, or a SENT would have come first */
        request_move(s, request, NF_MOVING, NULL);
    else if (request->kind == NF_CLOSE)
        request_move(s, request, NF_SETTLING, &s->closes);
    else if (request->kind == NF_FLUSH && !list_empty(&s->discards))
        report_discard(s, request, container_of(s->discards.next, struct contact, discard));
    else
        request_finish(s, request, NF_OK, NULL);
}

static void take_retract(struct session *s, struct pair *pair, int64_t offer) {
    struct message *message = pair_find_offer(pair, offer);
    if (message) receive_withdraw(s, message, F_REFUSED);
}

static void take_for_pair(struct session *s, const struct record *record, const char *payload,
                          struct pair *pair) {
    switch (record->kind) {
    case R_MARK: pair_take_mark(s, pair, record->message); break;
    case R_RETRACT: take_retract(s, pair, record->message); break;
    case R_UNLINK: pair_unlink(s, pair); break;
    case R_REPLAYED:
        pair_take_replayed(s, pair, record, payload);
        withdraw_link_offers(s, pair, record->flags & F_FAILED);
        break;
    default: break;
    }
}

bool take_daemon_record(struct session *s, const struct record *record, const char *payload,
                        struct life *life) {
    nf_request *request = record->kind == R_ECHO ? request_find(s, record->message) : NULL;
    if ((record->kind == R_FILL || record->kind == R_DRAIN) &&
        record->shared_offset > s->arena_size - record->size) {
        s->broken = "its daemon named an offset outside the shared memory";
        return true;
    }
    struct message *message =
        record->kind == R_RECEIVED || record->kind == R_WITHDRAW ? message_find(s, record->message) : NULL;
    if (message && record->kind == R_WITHDRAW) receive_withdraw(s, message, record->flags);
    switch (record->kind) {
    case R_DRAIN: return receive_fetch(s, record, (char *)s->header + record->shared_offset);
    case R_PART: return receive_fetch(s, record, payload);
    case R_RECEIVED: return !message || receive_complete(s, message);
    case R_PUSH: return !life || receive_pushed(s, life, record, payload);
    case R_BOUND: return take_bound(s, record, payload);
    case R_ABSENT: return take_absent(s, payload, record->length);
    case R_FILL: send_fill(s, record); break;
    case R_SENT: send_sent(s, record); break;
    default: break;
    }
    if (life && record->kind == R_CONNECT) return direct_ring_connect(s, life, record);
    if (life && record->kind == R_LINKS) return pair_connect(s, life, record);
    if (life && record->kind == R_OFFER) receive_offered_again(s, life, record);
    if (life && life->pair) take_for_pair(s, record, payload, life->pair);
    if (life && record->kind == R_ENDED && !life->end_reason) take_ended(s, life, record, payload);
    if (life && record->kind == R_MARK && life->in) direct_ring_take_mark(s, life->in, record->message);
    if (life && record->kind == R_GONE && !(record->flags & F_SHARED) && life->in)
        lose_ring_writer(s, life->in);
    if (life && record->kind == R_GONE && record->flags & F_SHARED && life->out)
        direct_ring_disconnect(s, life, NF_LOST, "it was closed, or its process ended");
    if (record->kind == R_ECHO && record->message == s->cancelled_flush) s->cancelled_flush = 0;
    if (request) take_echo(s, request);
    return true;
}
