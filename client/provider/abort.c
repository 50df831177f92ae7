/* Cleaning up after a long read or write that one side has aborted.
 *
 * The side that cancels its send cannot know whether the message will still arrive. So the peer may be left
 * with a receive that waits for ever, or with a message that no receive takes:
 *
 * - An initiator has cancelled the payload of a write. The target's receive for that payload stays posted.
 * - A target has cancelled the data of a read, and has sent a refusal instead. If the data arrives anyway,
 *   the refusal stays in the initiator's unexpected queue.
 *
 * Only the peer can tell what happened. So the aborting side sends a ping that names the cancelled message,
 * and the peer removes whatever is left. */
#include "one_sided.h"
#include "port.h"

static struct operation *find_receive(struct port *port, const nf_contact *from, int64_t context,
                                      int64_t id) {
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        const nf_request *request = &operation_of(link)->request;
        if (request->kind == NF_RECEIVE && request->envelope.source == from && request->envelope.tag == id &&
            (request->envelope.context & ~CONTEXT_DATA) == context)
            return operation_of(link);
    }
    return NULL;
}

void abort_discard_if_queued(struct port *port, nf_contact *from, int64_t context, int64_t id) {
    struct operation *op = discard_own(port, from, context, id);
    if (op) nf_cancel(port->library, &op->request, false);
}

void abort_pinged(struct port *port, nf_contact *from, int64_t context, int64_t id) {
    struct operation *op = find_receive(port, from, context, id);
    if (!op) {
        abort_discard_if_queued(port, from, context, id);
        return;
    }
    /* A matched receive may lose its message and take the refusal instead. So what is left over is known only
     * when the receive ends, and its continuation does the discarding. */
    op->peer_aborted = true;
    if (context == own_context(OWN_PAYLOAD)) nf_cancel(port->library, &op->request, false);
}
