/* FI_MULTI_RECV: buffers that take many messages. After each message the rest of the buffer is posted as a
 * new receive, until too little is left.
 *
 * The new receive would queue behind receives that the program posted later, and lose messages to them. So a
 * later receive is *held* back for as long as a posted buffer matches every message that the receive
 * matches. */
#include "endpoint.h"
#include "messages.h"

struct multi_buffer {
    struct multi_buffer *next;
    const struct operation *op; /* the receive for what is left of the buffer */
};

/* Whether a posted buffer matches every message that `later` matches. A receive's `request.user` is the port
 * that it accepts messages from, or NULL for any, and its `pattern` names the endpoint on that port. */
static bool is_covered(const struct endpoint *ep, const struct operation *later) {
    for (const struct multi_buffer *buffer = ep->multi_buffers; buffer; buffer = buffer->next) {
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
        *buffer = (struct multi_buffer){ep->multi_buffers, op};
        ep->multi_buffers = buffer;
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
    struct multi_buffer **slot = &ep->multi_buffers;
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
    for (struct multi_buffer *buffer; (buffer = ep->multi_buffers); free(buffer))
        ep->multi_buffers = buffer->next;
}
