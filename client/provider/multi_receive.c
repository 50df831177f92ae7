/* Buffers that take many messages. The rest of one is posted anew after each message, until too little is
 * left.
 *
 * That would put it behind the receives that came later. So those are held, if the buffer would take all that
 * they could, until it is released. */
#include "endpoint.h"
#include "messages.h"

struct multi_buffer {
    struct multi_buffer *next;
    const struct operation *op; /* the receive for what is left of the buffer */
};

/* A receive's `user` is the port that it wants its messages from, and its `pattern` has the endpoint there.
 */
static bool is_covered(const struct endpoint *ep, const struct operation *later) {
    for (const struct multi_buffer *buffer = ep->filling; buffer; buffer = buffer->next) {
        const void *source = buffer->op->request.user;
        if (!source || (source == later->request.user && buffer->op->pattern == later->pattern)) return true;
    }
    return false;
}

bool multi_admit(struct endpoint *ep, struct operation *op) {
    op->pattern = op->request.envelope.context;
    if (!op->request.message && is_covered(ep, op)) {
        list_insert(&ep->held, &op->link);
        return false;
    }
    if (!(op->flags & FI_MULTI_RECV)) return true;
    struct multi_buffer *buffer = malloc(sizeof *buffer);
    if (buffer) {
        *buffer = (struct multi_buffer){ep->filling, op};
        ep->filling = buffer;
    } else {
        op->error = FI_ENOMEM;
        op->entry.flags |= FI_MULTI_RECV;
        operation_report(ep->port, op);
    }
    return buffer;
}

static void admit_held(struct endpoint *ep) {
    for (struct link *link = ep->held.next, *next; link != &ep->held; link = next) {
        struct operation *op = operation_of(link);
        next = link->next;
        if (is_covered(ep, op)) continue;
        list_remove(link);
        if (multi_admit(ep, op)) operation_launch(ep->port, op);
    }
}

void multi_advance(struct port *port, struct operation *op) {
    struct endpoint *ep = op->ep;
    struct multi_buffer **slot = &ep->filling;
    while ((*slot)->op != op) slot = &(*slot)->next;
    struct multi_buffer *buffer = *slot;
    int64_t used = (int64_t)op->entry.len, left = op->room.capacity - used;
    bool goes_on = !op->error && !op->last && left > 0 && (size_t)left >= ep->min_multi_recv;
    struct operation *rest = goes_on ? operation_new(ep, op->entry.op_context, op->flags) : NULL;
    if (rest) {
        rest->room = (struct nf_room){op->room.buffer + used, .capacity = left};
        receive_prepare_untagged(rest, op->request.user, rest->pattern = op->pattern);
        buffer->op = rest;
        operation_launch(port, rest);
        return;
    }
    op->entry.flags |= FI_MULTI_RECV;
    *slot = buffer->next;
    free(buffer);
    admit_held(ep);
}

void multi_drop(struct endpoint *ep) {
    while (!list_empty(&ep->held)) {
        struct operation *op = operation_of(ep->held.next);
        list_remove(&op->link);
        operation_free(ep->port, op);
    }
    for (struct multi_buffer *buffer; (buffer = ep->filling); free(buffer)) ep->filling = buffer->next;
}
