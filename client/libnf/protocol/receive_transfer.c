/* A rendezvous message after its offer: where the payload is written, and what happens when it is whole. */
#include "protocol/internal.h"

/* The caller's buffer is written only once the match is sure to stand. Until then the bytes go to a copy. */
static char *destination(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    bool revocable = message->flags & F_TIMED;
    if (receive && receive->state == NF_TENTATIVE && !revocable && !overtakes(s, receive, &message->envelope))
        request_move(s, receive, NF_MOVING, NULL);
    bool committed = receive && (receive->state == NF_MOVING || receive->state == NF_CANCELLING);
    if (!committed || allocates(receive) || revocable) {
        if (!message->data && !message->fetched) message->data = allocate_payload(message->size);
        if (message->data || !receive || receive->state == NF_HELD) return message->data;
        /* There is no memory for a copy, so commit the receive and use its own buffer. */
        receive_commit_before(s, receive);
        request_move(s, receive, receive->state == NF_TENTATIVE ? NF_MOVING : receive->state, NULL);
    } else if (message->data) {
        copy_bytes(receive->buffer, message->data, message->fetched);
        free(message->data);
        message->data = NULL;
    }
    return receive->buffer;
}

char *receive_destination(struct session *s, struct message *message, int64_t end) {
    /* Between a REDIRECT and its ECHO, the rest of the payload still goes to the buffer that has the
     * start. */
    char *to = message->state == MESSAGE_IN_PLACE ? message->receive->buffer : destination(s, message);
    if (to && end > message->fetched) message->fetched = end;
    return to;
}

bool receive_fetch(struct session *s, const struct record *record, const char *payload) {
    struct message *message = message_find(s, record->message);
    int64_t size = record->kind == R_PART ? record->length : record->size;
    if (message &&
        (message->state == MESSAGE_ANNOUNCED || record->offset > message->size - message->base - size)) {
        s->broken = "its daemon delivered bytes that were not asked for";
    } else if (message && size) {
        int64_t offset = message->base + record->offset;
        char *to = receive_destination(s, message, offset + size);
        if (!to) return false;
        copy_bytes(to + offset, payload, size);
    }
    if (record->kind == R_DRAIN) outbox_put_simple(s, R_DRAINED, NULL, 0, 0);
    return true;
}

bool receive_complete(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    bool in_buffer = message->state == MESSAGE_IN_PLACE || (message->fetched && !message->data);
    if (!in_buffer && !message->data && !(message->data = allocate_payload(message->size))) return false;
    message_unregister(s, message);
    message->state = MESSAGE_WHOLE;
    if (in_buffer)
        message_deliver(s, message);
    else if (receive && receive->state != NF_HELD)
        message_deliver_in_order(s, message);
    return true;
}

/* The daemon sends a small payload unasked once it has credit. From then on the message is like an eager
 * one. */
bool receive_pushed(struct session *s, struct life *life, const struct record *record, const char *payload) {
    struct message *message = message_find(s, record->message);
    if (!message) { /* we have declined it */
        outbox_receipt(s, life, record->length);
        return true;
    }
    if (message->size != record->length) {
        s->broken = "its daemon delivered a payload that differs in size from its message";
        return true;
    }
    if (message->size) {
        char *to = receive_destination(s, message, message->size);
        if (!to) return false;
        copy_bytes(to, payload, message->size);
    }
    message->receipt = BY_DAEMON;
    if (receive_complete(s, message)) return true;
    message->receipt = NO_ROUTE;
    return false;
}

/* The daemon offers the rest of a message that was first offered on a direct ring or link. If the first offer
 * is no longer open, we have received or declined the message, and only our answer was lost. */
void receive_offered_again(struct session *s, struct life *life, const struct record *record) {
    struct message *message =
        life->in ? direct_ring_find_offer(life->in, record->tag) : pair_find_offer(life->pair, record->tag);
    if (!message || record->size != message->size - record->context || record->context > message->fetched) {
        if (s->state == SESSION_OPEN) outbox_put_simple(s, R_DECLINE, life, record->message, 0);
        return;
    }
    message_unregister(s, message);
    table_add(&s->by_daemon_id, &message->daemon_id, record->message);
    message->base = record->context;
    message->flags = record->flags & F_TIMED;
    if (message->state == MESSAGE_EXPOSED) message->state = MESSAGE_ANNOUNCED;
    if (message->state == MESSAGE_MOVING) outbox_put_simple(s, R_ACCEPT, life, record->message, 0);
}

static struct entry *find_claimed(struct session *s, const struct entry *wanted) {
    for (struct link *link = s->claimed.next; link != &s->claimed; link = link->next) {
        struct entry *found = &container_of(link, struct message, claimed)->envelope;
        if (found->source == wanted->source && found->context == wanted->context && found->tag == wanted->tag)
            return found;
    }
    return NULL;
}

/* Start an NF_ARRIVAL. */
void receive_await_arrival(struct session *s, nf_request *request) {
    struct entry *claimed = find_claimed(s, &request->envelope);
    struct entry *found = claimed ? claimed : queue_match(&s->unexpected, &request->envelope);
    struct message *message = found ? message_of(found) : NULL;
    /* A payload that was offered on a direct ring or link moves only once a receive has matched it. */
    if (!message || (message->state != MESSAGE_WHOLE && !message->daemon_id.key)) {
        request_finish(s, request, NF_CANCELLED, NULL);
        return;
    }
    int64_t context = found->context & ~request->capacity;
    if (claimed)
        found->context = context;
    else
        queue_change_context(&s->unexpected, found, context);
    if (message->state == MESSAGE_WHOLE) {
        request_finish(s, request, NF_OK, NULL);
    } else {
        message->arrival = request_id(s, request);
        request_move(s, request, NF_ANNOUNCED, NULL);
    }
}
