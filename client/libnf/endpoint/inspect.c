/* The calls of nf.h that describe requests and queued messages, for errors and for `fabricctl why`. */
#include "endpoint/internal.h"

static struct nf_info inspect(const nf_request *request) {
    struct life *life = request->message ? request->message->life : request->life;
    bool listed = request->state != NF_DONE && !list_empty(&request->waiting);
    return (struct nf_info){request->state, life ? &life->contact->public : request->envelope.source,
                            life ? life->handle.key : request->handle,
                            .absent = listed && (request->state == NF_UNBOUND || request->state == NF_POSTED),
                            .over_budget =
                                listed && request->state == NF_ANNOUNCED && request->kind == NF_SEND};
}

struct nf_info nf_inspect(nf_endpoint *ep, const nf_request *request) {
    enter(ep);
    struct nf_info info = inspect(request);
    leave(ep);
    return info;
}

int64_t nf_transfers(nf_endpoint *ep, const nf_request *collective, struct nf_transfer *out, int64_t room) {
    int64_t count = 0, next = 0;
    enter(ep);
    for (const nf_request *transfer; (transfer = collective_transfer(collective, &next));)
        if (count++ < room) *out++ = (struct nf_transfer){transfer->kind, transfer->size, inspect(transfer)};
    leave(ep);
    return count;
}

int64_t nf_pending(nf_endpoint *ep, void **users, int64_t room) {
    struct session *s = enter(ep);
    for (struct link *link = s->pending.next; link != &s->pending && room-- > 0; link = link->next)
        *users++ = container_of(link, nf_request, pending)->user;
    int64_t count = s->pending_count;
    leave(ep);
    return count;
}

int64_t nf_unexpected(nf_endpoint *ep, struct nf_envelope *out, int64_t room) {
    struct queue *queue = &enter(ep)->unexpected;
    int64_t count = 0;
    for (struct link *link = queue->entries.next; link != &queue->entries; link = link->next) {
        const struct message *message = container_of(entry_of(link), struct message, envelope);
        if (message->state == MESSAGE_EXPOSED && !direct_ring_offer_stands(message, false)) continue;
        if (count++ < room)
            *out++ = (struct nf_envelope){message->envelope.source, message->envelope.context,
                                          message->envelope.tag, 0};
    }
    leave(ep);
    return count;
}

bool nf_was_behind(nf_endpoint *ep) {
    struct session *s = enter(ep);
    bool behind = s->behind;
    s->behind = false;
    leave(ep);
    return behind;
}
