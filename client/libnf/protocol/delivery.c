/* Finishes matched receives, in an order that stays right if an earlier message is taken back. */
#include "protocol/internal.h"

void message_deliver(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    if (allocates(receive)) {
        receive->buffer = message->data;
        message->data = NULL;
    } else if (message->size > receive->capacity && receive->flags & NF_KEEP) {
        message->receive = NULL;
        list_insert(&s->claimed, &message->claimed);
        receive_finish(s, receive, &message->envelope, message->life, message->size, NF_TRUNCATED, NULL);
        return;
    } else if (message->size > receive->capacity) {
        message_decline(s, message);
        message_finish(s, message, NF_TRUNCATED, NULL);
        return;
    } else if (message->data) {
        copy_bytes(receive->buffer, message->data, message->size);
    }
    message_finish(s, message, NF_OK, NULL);
}

void message_deliver_in_order(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    if (receive->state == NF_MOVING || receive->state == NF_CANCELLING ||
        !overtakes(s, receive, &message->envelope)) {
        message_deliver(s, message);
        return;
    }
    struct link *next = &s->held;
    while (next->prev != &s->held &&
           container_of(next->prev, nf_request, waiting)->envelope.order > receive->envelope.order)
        next = next->prev;
    if (!message->held_until) message->held_until = s->driver->now(s) + LONGEST_HOLD;
    request_move(s, receive, NF_HELD, next);
}

void receive_commit_before(struct session *s, const nf_request *later) {
    while (s->tentative.count) {
        nf_request *receive = request_of(entry_of(s->tentative.entries.next));
        if (receive->envelope.order >= later->envelope.order) break;
        if (receive->state == NF_HELD)
            message_deliver(s, receive->message);
        else
            request_move(s, receive, NF_MOVING, NULL);
    }
}

void receive_finish_held(struct session *s) {
    for (nf_request *receive; (receive = first_waiting(&s->held));) {
        if (overtakes(s, receive, &receive->message->envelope)) {
            if (s->driver->now(s) < receive->message->held_until) {
                s->due = min(s->due, receive->message->held_until);
                return;
            }
            receive_commit_before(s, receive);
        }
        message_deliver(s, receive->message);
    }
}
