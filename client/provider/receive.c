/* Receives, peeks and claims. */
#include "messages.h"
#include "open_mpi.h"
#include "port.h"

static continuation received;

static bool has_message(const nf_request *request) {
    return request->status == NF_OK || request->status == NF_TRUNCATED;
}

/* Where a claimed message is kept: in the caller's fi_context, which libfabric reserves for the provider. */
static void **claim_in(void *context) { return &((struct fi_context *)context)->internal[0]; }

/* The client library overwrites the envelope's source with the actual sender, so `user` keeps the source that
 * was asked for. With NF_KEEP, the request holds on to a message that is too long, for truncate_message. */
static inline void prepare_receive(struct operation *op, nf_contact *source, int64_t context, uint64_t tag,
                                   uint64_t ignore) {
    op->then = received;
    op->request = (nf_request){
        .kind = NF_RECEIVE,
        .flags = op->room.capacity ? NF_KEEP : 0,
        .user = source,
        .buffer = op->room.buffer,
        .capacity = op->room.capacity,
        .envelope = {.source = source,
                     .context = context | (tag >> 63 ? CONTEXT_TOP_BIT : 0),
                     .tag = (int64_t)(tag & INT64_MAX),
                     .ignore = (int64_t)(ignore & INT64_MAX),
                     .context_ignore = ignored_from(source) | (ignore >> 63 ? CONTEXT_TOP_BIT : 0)}};
}

void receive_prepare_untagged(struct operation *op, nf_contact *source, int64_t context) {
    prepare_receive(op, source, context, 0, 0);
}

static inline void describe(struct operation *op) {
    const struct entry *envelope = &op->request.envelope;
    op->entry.len = (size_t)op->request.size;
    op->entry.tag = whole_tag(envelope->context, envelope->tag);
    op->entry.data = (uint64_t)(envelope->context & CONTEXT_DATA);
    op->entry.flags |= envelope->context & CONTEXT_HAS_DATA ? FI_REMOTE_CQ_DATA : 0;
}

/* Receives. */

/* libfabric wants as much of a long message as fits, but the client library delivers all of a message or
 * nothing. So the message is received again, into a temporary buffer. Returns true if this call has launched
 * that second receive, and false once the start of the message is in the caller's buffer. */
static bool truncate_message(struct port *port, struct operation *op) {
    nf_request *request = &op->request;
    if (request->status == NF_TRUNCATED && request->flags & NF_KEEP) {
        *request = (nf_request){
            .kind = NF_RECEIVE, .flags = NF_ALLOCATE, .message = request->message, .user = request->user};
        operation_launch(port, op);
        return true;
    }
    if (request->flags & NF_ALLOCATE) {
        memcpy(op->room.buffer, request->buffer, (size_t)op->room.capacity);
        free(request->buffer);
    }
    if (!(op->flags & FI_DISCARD)) {
        op->error = FI_ETRUNC;
        op->entry.len = (size_t)op->room.capacity;
        op->overflow = (size_t)(request->size - op->room.capacity);
    }
    if (port->job.library == OPEN_MPI) open_mpi_truncated(port, &request->envelope);
    return false;
}

static void received(struct port *port, struct operation *op) {
    const nf_request *request = &op->request;
    if (has_message(request)) {
        describe(op);
        op->entry.buf = op->room.buffer;
        if (request->size > op->room.capacity && truncate_message(port, op)) return;
        if (request->envelope.context & CONTEXT_RECEIPT) receipt_give(port, &request->envelope, GRANTED);
    } else {
        fault_from_request(port, op);
    }
    if (op->flags & FI_MULTI_RECV) multi_advance(port, op);
    operation_report(port, op);
}

/* Peeks. */

/* Works around a race in MPICH's MPI_Dist_graph_create, which probes for any source, receives from any
 * source, and assumes that both find the same message. They do not if the probe finds one of our messages
 * while the rank's message to itself is still in MPICH's shared memory. So the first such peek misses, which
 * makes MPICH check its shared memory again. Only peeks within collectives are affected, and never a
 * program's own probes. */
static bool must_miss(struct port *port, const struct operation *peek) {
    return port->job.library == MPICH && !peek->request.user && !has_missed_peek(port) &&
           job_read_tag(&port->job, peek->entry.tag, 0).collective;
}

static void discarded(struct port *port, struct operation *op) {
    if (has_message(&op->request)) receipt_give(port, &op->request.envelope, GRANTED);
    operation_free(port, op);
}

static void note_miss(struct port *port, struct operation *op) {
    const struct entry *wanted = &op->request.envelope;
    struct missed_peek *last = &port->missed;
    bool same_source = last->finished == port->finished && last->envelope.source == wanted->source;
    *last = (struct missed_peek){{wanted->source, wanted->context, .tag = wanted->tag},
                                 wanted->ignore,
                                 same_source && last->envelope.tag == wanted->tag ? last->since : monotonic(),
                                 port->finished,
                                 port->polls};
    op->error = FI_ENOMSG;
    if (!port->faults.peek_loss.cause || (wanted->source && wanted->source != port->faults.peek_loss.peer))
        return;
    fault_from_loss(port, op, port->faults.peek_loss);
    port->faults.peek_loss.cause = NULL;
}

static void peeked(struct port *port, struct operation *op) {
    const nf_request *request = &op->request;
    if (request->status == NF_CANCELLED)
        note_miss(port, op);
    else if (!fault_from_request(port, op))
        describe(op);
    if (op->error && op->error != FI_ENOMSG && port->job.library == OPEN_MPI) {
        /* Open MPI exits on a peek's error completion, but handles an error that the call returns. */
        port->peek_error = op->error;
        operation_free(port, op);
        return;
    }
    struct operation *rest = !op->error && op->flags & FI_DISCARD ? operation_own(port, discarded) : NULL;
    if (rest) {
        rest->request = (nf_request){.kind = NF_RECEIVE, .message = request->message};
        operation_launch(port, rest);
    } else if (!op->error && op->flags & FI_CLAIM) {
        *claim_in(op->entry.op_context) = request->message;
    }
    operation_report(port, op);
}

static __attribute__((noinline)) ssize_t peek(struct port *port, struct operation *op) {
    op->then = peeked;
    op->request.kind = op->flags & (FI_CLAIM | FI_DISCARD) ? NF_CLAIM : NF_PROBE;
    op->request.flags = NF_IMMEDIATE;
    if (must_miss(port, op)) op->request.envelope.context = own_context(OWN_UNUSED);
    /* MPI_Probe is a loop of peeks, each with a completion. Its reads of the completion queue therefore never
     * poll, and so the peek must. */
    if (has_missed_peek(port)) progress_poll(port);
    port->peek_error = 0;
    operation_start(port, op);
    return -port->peek_error;
}

static inline ssize_t start(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    bool takes_claim = flags & FI_CLAIM && !(flags & FI_PEEK);
    if (flags & FI_CLAIM && (!message->context || (takes_claim && !*claim_in(message->context))))
        return -FI_EINVAL;
    nf_contact *source = NULL;
    int64_t context = ep->number << TARGET_SHIFT | (flags & FI_TAGGED ? CONTEXT_TAGGED : 0);
    if (ep->caps & FI_DIRECTED_RECV && !takes_claim && message->addr != FI_ADDR_UNSPEC) {
        struct peer *peer;
        int error = av_peer(ep, message->addr, &peer);
        if (error) return error;
        source = peer->contact;
        context |= peer->number << SOURCE_SHIFT;
    }
    struct operation *op = operation_new(ep, message->context, flags);
    if (!op) return -FI_ENOMEM;
    const struct iovec *part =
        message->iov_count && !(flags & (FI_PEEK | FI_DISCARD)) ? message->msg_iov : NULL;
    op->room.buffer = part ? part->iov_base : NULL;
    op->room.capacity = !part ? 0 : (int64_t)(part->iov_len < MAX_MESSAGE ? part->iov_len : MAX_MESSAGE);
    op->entry.tag = message->tag;
    op->awaited = !(flags & FI_MULTI_RECV);
    prepare_receive(op, source, context, message->tag, message->ignore);
    if (flags & FI_PEEK) return peek(ep->port, op);
    if (takes_claim) {
        op->request.message = *claim_in(message->context);
        *claim_in(message->context) = NULL;
    }
    if (flags & FI_TAGGED || multi_admit(ep, op)) operation_start(ep->port, op);
    return 0;
}

ssize_t receive(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    if (!ep->enabled || !ep->receive.cq) return -FI_EOPBADSTATE;
    if (flags & ~(RECEIVE_FLAGS | FI_MSG | FI_TAGGED) ||
        (flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)) == FI_DISCARD)
        return -FI_EBADFLAGS;
    if (message->iov_count > 1) return -FI_EINVAL;
    /* FI_MULTI_RECV may come from the endpoint's default flags, and applies only to plain receives. */
    if (flags & (FI_TAGGED | FI_PEEK | FI_CLAIM)) flags &= ~FI_MULTI_RECV;
    if (flags & FI_PEEK) flags |= FI_COMPLETION;
    lock_domain(ep->domain);
    ssize_t error = start(ep, message, flags | FI_RECV);
    unlock_domain(ep->domain);
    return error;
}

/* When an endpoint closes and its port stays open, a *sink* receives and discards the endpoint's messages.
 * Their senders would otherwise wait for ever. */

static void sink_received(struct port *port, struct operation *op) {
    const nf_request *request = &op->request;
    if (has_message(request)) receipt_give(port, &request->envelope, NO_ENDPOINT);
    int64_t number = op->pattern >> TARGET_SHIFT;
    if (has_message(request) && !port->endpoints[number]) receive_add_sink(port, number);
    operation_free(port, op);
}

void receive_add_sink(struct port *port, int64_t number) {
    struct operation *op = operation_own(port, sink_received);
    if (!op) return;
    op->room = (struct nf_room){0};
    prepare_receive(op, NULL, op->pattern = number << TARGET_SHIFT, 0, UINT64_MAX);
    op->request.envelope.context_ignore |= CONTEXT_TAGGED;
    op->then = sink_received;
    operation_launch(port, op);
}

void receive_remove_sink(struct port *port, int64_t number) {
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        struct operation *op = operation_of(link);
        if (op->then == sink_received && op->pattern == number << TARGET_SHIFT)
            nf_cancel(port->library, &op->request, false);
    }
}
