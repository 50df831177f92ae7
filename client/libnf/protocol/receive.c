/* Matching: a new receive or probe searches the unexpected queue, and a new message the posted queue. */
#include "base/headroom.h"
#include "protocol/internal.h"

/* Ask the sender for the payload. A message that still has its slot in a direct ring is accepted later, when
 * the daemon offers it again. */
static void accept_offer(struct session *s, nf_request *receive, struct message *message) {
    if (message->linked || message->slotted) {
        message->state = MESSAGE_MOVING;
        if (message->linked) pair_answer(s, message, true);
        return;
    }
    bool direct = !allocates(receive) && !(message->flags & F_TIMED);
    int64_t offset = direct ? region_offset(s, receive->buffer, receive->capacity) : -1;
    if (offset >= 0 && overtakes(s, receive, &message->envelope)) receive_commit_before(s, receive);
    message->state = offset < 0 ? MESSAGE_MOVING : MESSAGE_IN_PLACE;
    outbox_put(s,
               &(struct record){.kind = R_ACCEPT,
                                .flags = offset < 0 ? 0 : F_SHARED,
                                .handle = message->life->handle.key,
                                .message = message->daemon_id.key,
                                .shared_offset = offset < 0 ? 0 : offset},
               NULL);
}

/* Give a message that is in no queue to the receive that it matched. Returns false if the message is left for
 * another receive, because this one is a probe or has no memory. */
static bool assign(struct session *s, nf_request *receive, struct message *message) {
    bool ready = message->state == MESSAGE_WHOLE || message->state == MESSAGE_WITHDRAWN;
    bool starved =
        allocates(receive) && !ready && !message->data && !(message->data = allocate_payload(message->size));
    if (receive->kind != NF_RECEIVE || starved) {
        bool claims = receive->kind == NF_CLAIM;
        if (claims && overtakes(s, receive, &message->envelope)) receive_commit_before(s, receive);
        if (claims) list_insert(&s->claimed, &message->claimed);
        receive->message = claims ? message : NULL;
        receive_finish(s, receive, &message->envelope, message->life, message->size,
                       starved ? NF_NO_MEMORY : NF_OK, NULL);
        return claims;
    }
    receive->message = message;
    message->receive = receive;
    note_matched(s, receive);
    if (receive->flags & CLAIMED) request_move(s, receive, NF_MOVING, NULL);
    if (message->state == MESSAGE_WITHDRAWN) {
        message_finish(s, message, NF_LOST, "it took the message back, or died");
    } else if (ready || (!allocates(receive) && message->size > receive->capacity)) {
        message_deliver_in_order(s, message);
    } else {
        if (message->state == MESSAGE_ANNOUNCED) accept_offer(s, receive, message);
        /* A read of the sender's memory that failed half way has already changed the receive's buffer. */
        bool touched = message->fetched && !message->data;
        if (!(receive->flags & CLAIMED)) request_move(s, receive, touched ? NF_MOVING : NF_TENTATIVE, NULL);
    }
    return true;
}

enum match_result {
    TAKEN, /* the receive has the message */
    LEFT,  /* the receive is finished, and the message is still to be had */
    GONE,  /* the sender has taken the message back, and the receive is as it was */
};

/* Read an exposed payload at once: into the receive's buffer, or into a copy if the receive cannot take it
 * yet. */
static enum match_result match_exposed(struct session *s, nf_request *receive, struct message *message) {
    bool claims = receive->kind == NF_CLAIM,
         fits = claims || allocates(receive) || message->size <= receive->capacity;
    bool aside = claims || allocates(receive) || (!fits && receive->flags & NF_KEEP) ||
                 overtakes(s, receive, &message->envelope);
    char *data = aside ? allocate_payload(message->size) : NULL;
    if (aside && !data) {
        receive_finish(s, receive, &message->envelope, message->life, message->size, NF_NO_MEMORY, NULL);
        return LEFT;
    }
    if (!direct_ring_offer_stands(message, true)) { /* the sender has just cancelled it */
        free(data);
        message_release(s, message);
        return GONE;
    }
    message->data = data;
    if (direct_ring_fetch(s, message, aside ? data : fits ? receive->buffer : NULL))
        return assign(s, receive, message) ? TAKEN : LEFT;
    message->receive = receive;
    message_finish(s, message, NF_LOST,
                   "it died, took its message back in mid-transfer, or has it in memory that cannot be read");
    return TAKEN;
}

static enum match_result match(struct session *s, nf_request *receive, struct message *message) {
    if (message->state == MESSAGE_EXPOSED && receive->kind != NF_PROBE)
        return match_exposed(s, receive, message);
    return assign(s, receive, message) ? TAKEN : LEFT;
}

/* Whether the sender has cancelled an offer on a direct ring. It sends no record to say so. */
static bool is_cancelled(const struct message *message) {
    return message->state == MESSAGE_EXPOSED && !direct_ring_offer_stands(message, false);
}

void match_or_queue(struct session *s, struct message *message) {
    if (is_cancelled(message)) {
        message_release(s, message);
        return;
    }
    for (nf_request *receive; (receive = request_of(queue_match(&s->posted, &message->envelope)));)
        if (match(s, receive, message) != LEFT) return;
    if (s->retired.count && message_is_retired(s, message)) {
        message_decline(s, message);
        message_release(s, message);
    } else {
        queue_add(&s->unexpected, &message->envelope);
    }
}

/* Returns false if no unexpected message matches. */
static bool match_unexpected(struct session *s, nf_request *receive) {
    for (struct entry *found; (found = queue_match(&s->unexpected, &receive->envelope));) {
        if (is_cancelled(message_of(found))) {
            message_drop(s, message_of(found));
            continue;
        }
        if (receive->kind != NF_PROBE) queue_remove(&s->unexpected, found);
        enum match_result result = match(s, receive, message_of(found));
        if (result == LEFT && receive->kind != NF_PROBE) queue_add(&s->unexpected, found);
        s->dequeued += result == TAKEN;
        if (result != GONE) return true;
    }
    return false;
}

void receive_start(struct session *s, nf_request *receive) {
    struct message *claimed = receive->message;
    if (!claimed && match_unexpected(s, receive)) return;
    if (claimed) {
        receive->flags |= CLAIMED;
        list_remove(&claimed->claimed);
        if (!assign(s, receive, claimed)) match_or_queue(s, claimed);
    } else if (receive->flags & NF_IMMEDIATE) {
        request_finish(s, receive, NF_CANCELLED, NULL);
    } else if (peer_of(receive) && !peer_of(receive)->life) {
        directory_await(s, receive);
    } else {
        request_move(s, receive, NF_POSTED, NULL);
    }
}

/* Whether an unexpected message may be queued. The headroom is checked each time that a quarter of it could
 * have been used up. */
static bool may_queue(struct session *s, int64_t length) {
    s->queued_unchecked += (int64_t)sizeof(struct message) + length;
    if (s->queued_unchecked < HEADROOM / 4) return true;
    if (!has_headroom()) return false;
    s->queued_unchecked = 0;
    return true;
}

static void take_ring_offer(struct session *s, struct message *message, const struct record *record) {
    struct message *cancelled = message->life->in->messages[record->offset];
    /* The writer uses a slot again only after it has cancelled the offer there. */
    if (cancelled) message_drop(s, cancelled);
    direct_ring_add_offer(message, record);
}

bool receive_arrive(struct session *s, const struct record *record, const char *payload, struct life *life,
                    enum route route, nf_request *first) {
    bool eager = record->kind == R_SEND;
    if (eager && first && first->kind == NF_RECEIVE &&
        (allocates(first) || record->length <= first->capacity)) {
        struct entry envelope; /* not zeroed, to save time: its links are never read */
        envelope.source = &life->contact->public;
        envelope.context = record->context;
        envelope.tag = record->tag;
        envelope.order = ++s->arrivals;
        if (!overtakes(s, first, &envelope)) { /* copy straight from the ring, with no message */
            if (allocates(first) && !(first->buffer = allocate_payload(record->length))) return false;
            copy_bytes(first->buffer, payload, record->length);
            send_receipt(s, life, route, record->length);
            receive_finish(s, first, &envelope, life, record->length, NF_OK, NULL);
            return true;
        }
    }
    if (!first && !may_queue(s, record->length)) return false;
    struct message *message =
        message_new(s, life, record->context, record->tag, eager ? record->length : record->size);
    if (!message) return false;
    if (eager && !(message->data = allocate_payload(message->size))) {
        message_release(s, message);
        return false;
    }
    if (eager) {
        copy_bytes(message->data, payload, message->size);
        message->state = MESSAGE_WHOLE;
        message->receipt = route;
    } else if (route == BY_RING) {
        take_ring_offer(s, message, record);
    } else if (route == BY_LINK) {
        pair_add_offer(message, record);
    } else {
        table_add(&s->by_daemon_id, &message->daemon_id, record->message);
        message->flags = record->flags;
    }
    message->envelope.order = ++s->arrivals;
    match_or_queue(s, message);
    return true;
}
