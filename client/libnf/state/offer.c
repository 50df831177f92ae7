/* The parts of a rendezvous send that are the same on every route. */
#include "state/state.h"

struct iovec offer_span(const nf_request *send, int64_t offset, int64_t size) {
    if (!size) return (struct iovec){0};
    if (!(send->flags & NF_GATHER)) return (struct iovec){send->buffer + offset, (size_t)size};
    const struct nf_parts *parts = (const void *)send->buffer;
    const struct nf_part *part = parts->part;
    for (int64_t left = parts->count; left > 1; left -= left / 2)
        if (part[left / 2].start <= offset) part += left / 2;
    return (struct iovec){(char *)part->base + (offset - part->start), (size_t)min(part->end - offset, size)};
}

void offer_again_by_daemon(struct session *s, nf_request *send, int64_t offer) {
    send->base = send->progress;
    outbox_put(s,
               &(struct record){.kind = R_OFFER,
                                .flags = F_AGAIN | (send->flags & NF_TIMED ? F_TIMED : 0),
                                .handle = send->life->handle.key,
                                .context = send->base,
                                .tag = offer,
                                .message = request_id(s, send),
                                .size = send->size - send->base},
               NULL);
}

void offer_withdraw(struct session *s, nf_request *send) {
    outbox_put_simple(s, R_WITHDRAW, send->life, send->id.key, 0);
    request_finish(s, send, NF_CANCELLED, NULL);
}
