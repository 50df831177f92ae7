/* Sends. A small message is copied straight into the ring. Any other becomes a request of the client
 * library. */
#include "messages.h"
#include "one_sided.h"
#include "port.h"

enum { BACKLOG = 256 }; /* injected sends that may wait for room in the ring */

struct send {
    struct fi_msg_tagged message;
    uint64_t flags;
    struct peer *peer;
    int64_t context, tag, size;
    char *payload; /* NULL if the message has several parts, and is too long to gather on the stack */
};

/* Whether the send has neither a completion nor a context, so that no entry could report its error. */
static bool is_unreported(uint64_t flags, const void *context) {
    return !(flags & FI_COMPLETION) && !context;
}

/* Whether an inject is to fail with -FI_EAGAIN. MPI libraries retry inside MPI_Isend, which must not block on
 * the receiver. So an inject is refused only while the backlog waits for something that comes by itself: room
 * in the ring, or the look-up of a peer. Sends that wait for their receives may pile up to QUEUE_SIZE. */
static bool must_wait(struct port *port) {
    if (port->injected < BACKLOG || !port->last_injected) return false;
    enum nf_state state = nf_inspect(port->library, &port->last_injected->request).state;
    return state == NF_UNBOUND || state == NF_QUEUED || port->injected >= QUEUE_SIZE;
}

static void sent(struct port *port, struct operation *op) {
    port->injected -= (op->flags & FI_INJECT) != 0;
    if (port->last_injected == op) port->last_injected = NULL;
    if (op->request.status != NF_OK && is_unreported(op->flags, op->entry.op_context)) {
        fault_end_silent_send(port, op);
        return;
    }
    fault_from_request(port, op);
    operation_report(port, op);
}

/* Fails a send at its start: by an error completion if it can have one, and otherwise by the call's
 * result. */
static ssize_t fail(struct port *port, struct operation *op, struct loss loss) {
    fault_from_loss(port, op, loss);
    int error = is_unreported(op->flags, op->entry.op_context) ? op->error : 0;
    (error ? operation_free : operation_report)(port, op);
    return -error;
}

static __attribute__((noinline)) ssize_t start_request(struct endpoint *ep, struct send send) {
    struct port *port = ep->port;
    const struct fi_msg_tagged *message = &send.message;
    if (send.flags & FI_INJECT && must_wait(port)) {
        progress_poll(port);
        return -FI_EAGAIN;
    }
    struct operation *op = operation_new(ep, message->context, send.flags);
    op->entry.tag = message->tag;
    op->awaited = true;
    struct loss loss = fault_known_loss(port, send.peer);
    if (loss.cause) return fail(port, op, loss);
    if (send.size && (send.flags & FI_INJECT || message->iov_count > 1)) {
        if (!(send.payload = op->copy = malloc((size_t)send.size))) {
            operation_free(port, op);
            return -FI_ENOMEM;
        }
        gather(op->copy, message->msg_iov, message->iov_count);
    }
    nf_contact *to = send.peer->contact;
    progress_note_send(port);
    if (send.flags & PEER_LEVELS) send.context = receipt_ask(port, op, send.context, send.size);
    if (send.flags & FI_INJECT && !op->answer) {
        port->injected++;
        port->last_injected = op;
    }
    op->then = op->answer ? initiator_sent : sent;
    prepare_send(op, to, send.context, send.tag, send.payload, send.size);
    operation_start(port, op);
    return 0;
}

ALWAYS_INLINE ssize_t start(struct endpoint *ep, struct send *send) {
    struct port *port = ep->port;
    const struct fi_msg_tagged *message = &send->message;
    uint64_t flags = send->flags;
    int error = av_peer(ep, message->addr, &send->peer);
    if (error) return error;
    if (!operation_reserve(ep->domain)) return -FI_ENOMEM;
    nf_contact *to = send->peer->contact;
    send->peer->sent_to = true;
    port->sent_to_self |= to == port->self;
    send->context = send->peer->number << TARGET_SHIFT | ep->number << SOURCE_SHIFT |
                    (flags & FI_TAGGED ? CONTEXT_TAGGED : 0) | (message->tag >> 63 ? CONTEXT_TOP_BIT : 0) |
                    (flags & FI_REMOTE_CQ_DATA ? CONTEXT_HAS_DATA | (uint32_t)message->data : 0);
    int injected = flags & PEER_LEVELS || (send->size && !send->payload)
                       ? 0
                       : nf_inject(port->library, to, send->context, send->tag, send->payload, send->size);
    if (!injected) return start_request(ep, *send);
    progress_note_send(port);
    if (flags & FI_COMPLETION || ep->counted & FI_SEND)
        operation_report(port, operation_new(ep, message->context, flags));
    else
        port->finished++;
    if (injected > 1) operation_collect(port);
    return 0;
}

ALWAYS_INLINE ssize_t check_and_start(struct endpoint *ep, const struct fi_msg_tagged *message,
                                      uint64_t flags) {
    if (!ep->enabled || !ep->transmit.cq) return -FI_EOPBADSTATE;
    if (flags & ~(TRANSMIT_FLAGS | FI_MSG | FI_TAGGED)) return -FI_EBADFLAGS;
    if (message->iov_count > IOV_LIMIT) return -FI_EINVAL;
    size_t size = total_size(message->msg_iov, message->iov_count);
    if (size > (flags & FI_INJECT ? INJECT_SIZE : MAX_MESSAGE)) return -FI_EMSGSIZE;
    struct send send = {*message, flags | FI_SEND, .tag = (int64_t)(message->tag & INT64_MAX),
                        .size = (int64_t)size};
    char small[INJECT_SIZE];
    if (message->iov_count == 1)
        send.payload = message->msg_iov->iov_base;
    else if (size && size <= sizeof small)
        gather(send.payload = small, message->msg_iov, message->iov_count);
    lock_domain(ep->domain);
    ssize_t error = start(ep, &send);
    unlock_domain(ep->domain);
    return error;
}

ssize_t transmit(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return check_and_start(ep, message, flags);
}

/* Most of MPI's short messages come this way. check_and_start is inlined here with constant flags, so that
 * the compiler drops the branches that an inject does not need. */
ssize_t transmit_inject(struct endpoint *ep, struct iovec part, fi_addr_t to, uint64_t tag,
                        const uint64_t *data) {
    struct fi_msg_tagged message = {&part, .iov_count = 1, .addr = to, .tag = tag, .data = data ? *data : 0};
    return check_and_start(ep, &message, FI_TAGGED | FI_INJECT | (data ? FI_REMOTE_CQ_DATA : 0));
}
