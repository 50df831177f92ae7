/* A rendezvous send after its offer: supplying the payload to the daemon, or cancelling the send. */
#include "protocol/internal.h"

static void copy_payload(char *to, const nf_request *send, int64_t offset, int64_t size) {
    for (int64_t done = 0; done < size;) {
        struct iovec span = offer_span(send, offset + done, size - done);
        if (span.iov_len) memcpy(to + done, span.iov_base, span.iov_len);
        done += (int64_t)span.iov_len;
    }
}

/* The daemon has been given the last byte. The send returns once all of its records are in shared memory,
 * where they outlive this process. */
void send_hand_over(struct session *s, nf_request *send) {
    send->life->buffered_sends++;
    table_remove(&s->ids, &send->id);
    if (s->overflow_end)
        request_move(s, send, NF_SETTLING, &s->settling);
    else
        request_finish(s, send, NF_OK, NULL);
}

static nf_request *find_send(struct session *s, int64_t id) {
    nf_request *request = request_find(s, id);
    return request && request->kind == NF_SEND ? request : NULL;
}

void send_fill(struct session *s, const struct record *record) {
    nf_request *send = find_send(s, record->message);
    if (send && record->offset > send->size - send->base - record->size) {
        s->broken = "its daemon asked for bytes beyond the end of a message";
        return;
    }
    if (send && record->size)
        copy_payload((char *)s->header + record->shared_offset, send, send->base + record->offset,
                     record->size);
    outbox_put_simple(s, R_FILLED, NULL, 0, send ? 0 : F_REFUSED);
    if (!send) return;
    request_move(s, send, NF_MOVING, NULL);
    if ((send->progress += record->size) == send->size) send_hand_over(s, send);
}

void send_sent(struct session *s, const struct record *record) {
    nf_request *send = find_send(s, record->message);
    if (!send) return;
    enum nf_status status = record->flags & F_REFUSED  ? NF_CANCELLED
                            : record->flags & F_FAILED ? NF_LOST
                                                       : NF_OK;
    request_finish(s, send, status, send->life->end_reason);
}

/* Let the transfer go on from a copy of the payload, because the receiver already has the start of the
 * message in its buffer. Returns false without memory. */
static bool detach(struct session *s, nf_request *send) {
    nf_request *copy = malloc(sizeof *copy + (size_t)send->size);
    if (!copy) return false;
    *copy = (nf_request){.kind = NF_SEND,
                         .flags = DETACHED,
                         .buffer = (char *)(copy + 1),
                         .envelope = send->envelope,
                         .size = send->size,
                         .progress = send->progress,
                         .base = send->base};
    copy_payload(copy->buffer + send->progress, send, send->progress, send->size - send->progress);
    request_bind(copy, send->life);
    request_enter(s, copy);
    request_move(s, copy, NF_MOVING, NULL);
    table_add(&s->ids, &copy->id, send->id.key);
    return true;
}

void send_cancel(struct session *s, nf_request *send, bool abandon) {
    if (send->state == NF_EXPOSED) {
        direct_ring_cancel(s, send, abandon);
        /* If the send has just been offered again, it must now be withdrawn from the daemon. */
        if (send->state != NF_ANNOUNCED) return;
    }
    if (send->state == NF_SETTLING || (send->state != NF_ANNOUNCED && !abandon)) return;
    if (send->flags & LINKED && send->state == NF_ANNOUNCED) {
        pair_retract(s, send);
        return;
    }
    if (send->flags & LINKED) pair_unlink(s, send->life->pair);
    if (send->flags & IN_PLACE) { /* only the daemon knows whether it is too late */
        outbox_put_simple(s, R_WITHDRAW, send->life, send->id.key, abandon ? 0 : F_UNMATCHED);
        outbox_put_simple(s, R_ECHO, NULL, send->id.key, 0);
        request_move(s, send, NF_CANCELLING, NULL);
        return;
    }
    bool goes_on =
        send->state == NF_MOVING && !(send->flags & (NF_TIMED | NF_ABORT | DETACHED)) && detach(s, send);
    if (goes_on)
        request_finish(s, send, NF_CANCELLED, NULL);
    else
        offer_withdraw(s, send);
}
