/* The initiator's half of a read, a write or an atomic: it sends a request, and completes on the reply.
 *
 * The reply is an ordinary receive from the target, straight into the caller's buffer. So a completion means
 * that the target has carried out the request, and the target's death fails the operation. The fabric
 * delivers each message exactly once, even across link failures and daemon restarts, so each atomic is
 * applied once. */
#include "one_sided.h"
#include "port.h"

enum { WINDOW = 1024 }; /* operations that may wait for their replies */

/* A result that the caller wants in several buffers is received into the operation's `copy`, in this form. */
struct scattered {
    struct iovec parts[IOV_LIMIT];
    size_t count;
    char bytes[];
};

static void finish(struct port *port, struct operation *op) {
    if (!op->error && op->scatters) {
        const struct scattered *result = (void *)op->copy;
        const char *from = result->bytes;
        for (const struct iovec *part = result->parts; part < result->parts + result->count; part++) {
            if (part->iov_len) memcpy(part->iov_base, from, part->iov_len);
            from += part->iov_len;
        }
    }
    port->accesses -= (op->flags & (FI_READ | FI_WRITE)) != 0;
    /* cq.c clears this when the completion is read, but the program may read another queue, or a counter. */
    port->history.posted = false;
    operation_report(port, op);
}

/* A read that its target has aborted may have received its data anyway, which leaves the refusal
 * unreceived. */
static void discard_late_refusal(struct port *port, const struct operation *op) {
    if (op->peer_aborted)
        abort_discard_if_queued(port, op->request.envelope.source, op->answer, op->answer_tag);
}

void initiator_drop(struct port *port, struct operation *op) {
    discard_late_refusal(port, op);
    operation_free(port, op);
}

static void answered(struct port *port, struct operation *op) {
    const nf_request *answer = &op->request;
    int64_t refusal = answer->envelope.context & CONTEXT_DATA;
    if (!fault_from_request(port, op) && (refusal || answer->size != op->room.capacity))
        fault_from_refusal(port, op, refusal && refusal < REFUSALS ? (enum refusal)refusal : MALFORMED);
    discard_late_refusal(port, op);
    finish(port, op);
}

static void await_answer(struct port *port, struct operation *op, nf_contact *from) {
    op->then = answered;
    prepare_own_receive(op, from, op->answer, op->answer_tag, op->room);
    operation_launch(port, op);
}

void initiator_sent(struct port *port, struct operation *op) {
    const struct entry *sent = &op->request.envelope;
    if (fault_from_request(port, op)) {
        finish(port, op);
        return;
    }
    if (sent->context & CONTEXT_PINGED) send_ping(port, sent);
    await_answer(port, op, sent->source);
}

static bool prepare_result(struct operation *op, const struct access *access) {
    op->room = (struct nf_room){.capacity = access->result_count ? (int64_t)access->head.size : 0};
    if (access->result_count == 1) op->room.buffer = access->results->iov_base;
    if (!(op->scatters = access->result_count > 1)) return true;
    struct scattered *result = malloc(sizeof *result + access->head.size);
    if (!result) return false;
    memcpy(result->parts, access->results, access->result_count * sizeof *access->results);
    result->count = access->result_count;
    op->copy = (char *)result;
    op->room.buffer = result->bytes;
    return true;
}

/* A long write is sent from the caller's buffer, or from a gathered copy if it has several. NULL without
 * memory. */
static char *long_payload(struct operation *op, const struct access *access) {
    if (access->operand_count == 1) return access->operands->iov_base;
    if ((op->copy = malloc(access->head.size))) gather(op->copy, access->operands, access->operand_count);
    return op->copy;
}

static ssize_t start(struct endpoint *ep, struct access *access, uint64_t flags) {
    struct port *port = ep->port;
    if (port->accesses >= WINDOW) {
        progress_poll(port);
        if (port->accesses >= WINDOW) return -FI_EAGAIN;
    }
    struct peer *peer;
    int error = av_peer(ep, access->target, &peer);
    if (error) return error;
    struct operation *op = operation_new(ep, access->context, flags);
    if (!op) return -FI_ENOMEM;
    struct full_request request; /* not zeroed, since it is large and only the part that is set is sent */
    bool is_long = access->head.action == LONG_WRITE;
    char *payload = is_long ? long_payload(op, access) : request.operands;
    if (!payload || !prepare_result(op, access)) {
        operation_free(port, op);
        return -FI_ENOMEM;
    }
    const char *end = is_long ? request.operands : gather(payload, access->operands, access->operand_count);
    request.head = access->head;
    request.head.endpoint = (uint16_t)peer->number;
    request.head.id = op->answer_tag = ++port->last_id;
    op->answer = own_context(OWN_REPLY);
    op->awaited = true;
    port->accesses++;
    nf_contact *to = peer->contact;
    if (to == port->self) {
        op->request.envelope.source = to;
        enum refusal refusal = target_apply(port, &request.head, payload, op->room.buffer);
        if (refusal) fault_from_refusal(port, op, refusal);
        finish(port, op);
        return 0;
    }
    int64_t size = end - (const char *)&request;
    if (!nf_inject(port->library, to, own_context(OWN_REQUEST), 0, &request, size)) {
        struct loss loss = fault_known_loss(port, peer);
        if (loss.cause) {
            fault_from_loss(port, op, loss);
            finish(port, op);
            return 0;
        }
        send_own(port, to, own_context(OWN_REQUEST), 0, &request, size);
    }
    progress_note_send(port);
    port->history.posted = true;
    if (is_long) {
        op->then = initiator_sent;
        prepare_send(op, to, own_context(OWN_PAYLOAD), request.head.id, payload, (int64_t)request.head.size);
        operation_launch(port, op);
    } else {
        await_answer(port, op, to);
    }
    return 0;
}

ssize_t initiate(struct endpoint *ep, struct access *access, uint64_t flags) {
    if (!ep->enabled || !ep->transmit.cq) return -FI_EOPBADSTATE;
    lock_domain(ep->domain);
    ssize_t error = start(ep, access, flags);
    operation_collect(ep->port);
    unlock_domain(ep->domain);
    return error;
}
