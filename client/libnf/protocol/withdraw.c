/* Undoes matches: when a sender takes its message back, and when the program gives up a request. */
#include "protocol/internal.h"

static struct message *unmatch(nf_request *receive) {
    struct message *message = receive->message;
    receive->message = NULL;
    message->receive = NULL;
    return message;
}

/* Some tentative receives have lost their messages. Match them again, and the tentative receives after them,
 * as if those messages had never come. */
void receive_match_again(struct session *s) {
    nf_request *first = s->first_unmatched;
    s->first_unmatched = NULL;
    struct link again;
    list_init(&again);
    int64_t latest = 0;
    for (struct link *link = first->envelope.links, *next; link != &s->tentative.entries; link = next) {
        nf_request *receive = request_of(entry_of(link));
        next = link->next;
        if (receive->message && receive->message->state == MESSAGE_IN_PLACE) continue;
        if (receive->message) {
            if (receive->message->envelope.order > latest) latest = receive->message->envelope.order;
            queue_add(&s->unexpected, &unmatch(receive)->envelope);
        }
        request_move(s, receive, NF_NEW, &again);
    }
    for (nf_request *receive; (receive = first_waiting(&again));) receive_start(s, receive);
    for (struct link *link = s->unexpected.entries.next, *next; link != &s->unexpected.entries; link = next) {
        next = link->next;
        if (entry_of(link)->order > latest) break;
        if (!queue_match(&s->posted, entry_of(link))) continue;
        queue_remove(&s->unexpected, entry_of(link));
        match_or_queue(s, message_of(entry_of(link)));
    }
}

/* A message whose send may have returned was lost with its node. Drop the sender's later messages too, since
 * delivering them would hide the gap. */
static void drop_after(struct session *s, struct message *lost) {
    for (struct link *link = lost->envelope.links->next, *next; link != &s->unexpected.entries; link = next) {
        next = link->next;
        if (message_of(entry_of(link))->life == lost->life) message_drop(s, message_of(entry_of(link)));
    }
}

/* Whether the receive's buffer is untouched, and no later receive has a message that it cannot give up. */
static bool can_match_again(const struct session *s, const struct message *message, bool touched_in_place) {
    const nf_request *receive = message->receive;
    if (touched_in_place || (message->fetched && !message->data) || receive->flags & CLAIMED) return false;
    return receive->state != NF_MOVING || receive->envelope.order == s->latest_matched;
}

void receive_withdraw(struct session *s, struct message *message, unsigned flags) {
    nf_request *receive = message->receive;
    if (!list_empty(&message->claimed)) {
        message_unregister(s, message);
        message->state = MESSAGE_WITHDRAWN;
    } else if (!receive) {
        bool may_have_returned = message->flags & F_BUFFERABLE || message->state != MESSAGE_ANNOUNCED;
        if (may_have_returned && !(flags & F_REFUSED)) drop_after(s, message);
        message_drop(s, message);
    } else if (flags & F_FAILED) {
        message_finish(s, message, NF_LOST,
                       message->life->end_reason ? message->life->end_reason : "it died in mid-message");
    } else if (receive->state == NF_CANCELLING) {
        message_finish(s, message, NF_CANCELLED, NULL);
    } else if (can_match_again(s, message, flags & F_TOUCHED)) {
        request_move(s, receive, NF_TENTATIVE, NULL);
        message_release(s, message);
        if (!s->first_unmatched || receive->envelope.order < s->first_unmatched->envelope.order)
            s->first_unmatched = receive;
    } else {
        message_finish(s, message, NF_LOST, "it took the message back in mid-transfer");
    }
}

/* Give up a matched receive, and queue its message again in the old order. If the daemon is writing to the
 * buffer, it is told to stop, and its ECHO calls this again. Without memory for a copy of the bytes that have
 * come, the receive goes on. */
void receive_abandon(struct session *s, nf_request *receive) {
    struct message *message = receive->message;
    if (message->state == MESSAGE_IN_PLACE && receive->state != NF_CANCELLING) {
        outbox_put_simple(s, R_REDIRECT, message->life, message->daemon_id.key, 0);
        outbox_put_simple(s, R_ECHO, NULL, request_id(s, receive), 0);
        request_move(s, receive, NF_CANCELLING, NULL);
        return;
    }
    if (s->state != SESSION_OPEN) {
        message_finish(s, message, NF_CANCELLED, NULL);
        return;
    }
    if (message->state == MESSAGE_IN_PLACE) {
        message->state = MESSAGE_MOVING;
        message->fetched = message->size;
    }
    if (message->fetched && !message->data) {
        if (!(message->data = allocate_payload(message->size))) return;
        copy_bytes(message->data, receive->buffer, message->fetched);
    }
    request_finish(s, receive, NF_CANCELLED, NULL);
    match_or_queue(s, unmatch(receive));
}

void withdraw_request(struct session *s, nf_request *request, bool abandon) {
    if (request->kind == NF_SEND && request->state >= NF_ANNOUNCED)
        send_cancel(s, request, abandon);
    else if (!request->message)
        request_finish(s, request, NF_CANCELLED, NULL);
    else if (abandon && request->state != NF_CANCELLING)
        receive_abandon(s, request);
}

bool receive_put_back(struct session *s, nf_request *receive) {
    struct message *kept = receive->message;
    if (kept) {
        receive->message = NULL;
        list_remove(&kept->claimed);
        (kept->state == MESSAGE_WITHDRAWN ? message_release : match_or_queue)(s, kept);
        return true;
    }
    struct life *life = directory_life_of(s, peer_of(receive), receive->handle);
    struct message *message =
        message_new(s, life, receive->envelope.context, receive->envelope.tag, receive->size);
    if (!message) return false;
    if (allocates(receive)) {
        message->data = receive->buffer;
        receive->buffer = NULL;
    } else if ((message->data = allocate_payload(message->size))) {
        copy_bytes(message->data, receive->buffer, message->size);
    } else {
        message_release(s, message);
        return false;
    }
    message->state = MESSAGE_WHOLE;
    message->envelope.order = receive->progress;
    count_received(s, -message->size); /* the next receive counts it again */
    match_or_queue(s, message);
    return true;
}
