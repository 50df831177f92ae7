/* Receives, peeks, claims, and buffers that take many messages. */
#include "provider.h"

enum { ALIGNMENT = 16 }; /* of each message in a multi-receive buffer, counted from its start */

static void aim(nf_request *request, const struct fi_msg_tagged *message, uint64_t flags,
                nf_contact *source) {
    bool peeks = flags & FI_PEEK, takes = flags & (FI_CLAIM | FI_DISCARD);
    bool fills = message->iov_count && !peeks && !(flags & FI_DISCARD);
    size_t capacity = fills ? message->msg_iov->iov_len : 0;
    *request = (nf_request){.kind = !peeks  ? NF_RECEIVE
                                    : takes ? NF_CLAIM
                                            : NF_PROBE,
                            .flags = peeks ? NF_IMMEDIATE : 0,
                            .user = source, /* the envelope will name the sender instead */
                            .buffer = fills ? message->msg_iov->iov_base : NULL,
                            .capacity = (int64_t)(capacity < MAX_MESSAGE ? capacity : MAX_MESSAGE),
                            .envelope = {.source = source,
                                         .context = (flags & FI_TAGGED ? CONTEXT_TAGGED : CONTEXT_UNTAGGED) |
                                                    (message->tag >> 63 ? CONTEXT_TOP_BIT : 0),
                                         .tag = (int64_t)(message->tag & INT64_MAX),
                                         .ignore = (int64_t)(message->ignore & INT64_MAX),
                                         .context_ignore = CONTEXT_DATA | CONTEXT_HAS_DATA |
                                                           (message->ignore >> 63 ? CONTEXT_TOP_BIT : 0)}};
}

/* A claim's message is kept in the caller's context, as libfabric intends. */
static void **claim_in(void *context) { return &((struct fi_context *)context)->internal[0]; }

/* MPICH's MPI_Dist_graph_create probes for any source, receives from any source, and takes the two for one
 * message. They differ if the probe finds ours while one to itself is still in MPICH's shared memory. A first
 * miss makes it look there again. Programs' own probes are not concerned. */
static bool must_miss(struct endpoint *ep, const struct fi_msg_tagged *peek) {
    return ep->job.library == MPICH && peek->addr == FI_ADDR_UNSPEC && ep->missed.finished != ep->finished &&
           job_read_tag(&ep->job, peek->tag, 0).collective;
}

static ssize_t start(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    bool redeems = flags & FI_CLAIM && !(flags & FI_PEEK);
    if (flags & FI_CLAIM && (!message->context || (redeems && !*claim_in(message->context))))
        return -FI_EINVAL;
    nf_contact *source = NULL;
    int error = ep->directed && !redeems && message->addr != FI_ADDR_UNSPEC
                    ? av_contact(ep, message->addr, &source)
                    : 0;
    if (error) return error;
    struct operation *op = operation_new(ep->domain, message->context, flags);
    if (!op) return -FI_ENOMEM;
    aim(&op->request, message, flags, source);
    op->entry.tag = message->tag;
    if (redeems) {
        op->request.message = *claim_in(message->context);
        *claim_in(message->context) = NULL;
    }
    if (flags & FI_PEEK && must_miss(ep, message))
        op->request.envelope.context = CONTEXT_TAGGED | CONTEXT_UNTAGGED;
    /* MPI_Probe is a loop of peeks, in which the completion queue is never empty. */
    if (flags & FI_PEEK && ep->missed.finished == ep->finished && !progress(ep)) progress_idle(ep);
    operation_start(ep, op);
    return 0;
}

ssize_t receive(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    if (!ep->enabled || !ep->receive.cq) return -FI_EOPBADSTATE;
    if (message->iov_count > 1) return -FI_EINVAL;
    if (flags & FI_TAGGED) flags &= ~FI_MULTI_RECV;
    if (flags & FI_PEEK) flags |= FI_COMPLETION;
    enter(ep->domain);
    ssize_t error = start(ep, message, (flags & ~(FI_SEND | FI_INJECT)) | FI_RECV);
    leave(ep->domain);
    return error;
}

static void note_miss(struct endpoint *ep, const struct entry *wanted) {
    struct peek *last = &ep->missed;
    bool again = last->finished == ep->finished && last->envelope.source == wanted->source &&
                 last->envelope.tag == wanted->tag;
    *last = (struct peek){{wanted->source, wanted->context, .tag = wanted->tag},
                          wanted->ignore,
                          again ? last->since : monotonic(),
                          ep->finished,
                          ep->polls};
}

/* The rest of a multi-receive buffer is posted anew after each message, until too little is left. */
static struct operation *rest_of(struct endpoint *ep, struct operation *op) {
    const nf_request *done = &op->request;
    int64_t used = (done->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, left = done->capacity - used;
    bool goes_on = !op->error && !op->last && left > 0 && (size_t)left >= ep->min_multi_recv;
    struct operation *rest = goes_on ? operation_new(ep->domain, op->entry.op_context, op->flags) : NULL;
    if (rest) {
        struct fi_msg_tagged message = {.msg_iov = &(struct iovec){done->buffer + used, (size_t)left},
                                        .iov_count = 1};
        aim(&rest->request, &message, op->flags, done->user);
    } else {
        op->entry.flags |= FI_MULTI_RECV;
    }
    return rest;
}

static struct operation *discard(struct endpoint *ep, struct message *claimed) {
    struct operation *op = operation_new(ep->domain, NULL, FI_RECV | FI_TAGGED | FI_DISCARD);
    if (op) op->request = (nf_request){.kind = NF_RECEIVE, .message = claimed};
    return op;
}

struct operation *receive_conclude(struct endpoint *ep, struct operation *op) {
    const nf_request *request = &op->request;
    const struct entry *envelope = &request->envelope;
    if (op->flags & FI_PEEK && op->error == FI_ECANCELED) {
        op->error = FI_ENOMSG;
        note_miss(ep, envelope);
    }
    if (!op->error || op->error == FI_ETRUNC) {
        if (op->flags & FI_DISCARD) op->error = 0;
        *(op->error ? &op->overflow : &op->entry.len) = (size_t)request->size; /* none of it is delivered */
        op->entry.buf = request->buffer;
        op->entry.tag = whole_tag(envelope->context, envelope->tag);
        op->entry.data = (uint64_t)(envelope->context & CONTEXT_DATA);
        op->entry.flags |= envelope->context & CONTEXT_HAS_DATA ? FI_REMOTE_CQ_DATA : 0;
    }
    if (request->kind == NF_CLAIM && !op->error && op->flags & FI_DISCARD)
        return discard(ep, request->message);
    if (request->kind == NF_CLAIM && !op->error) *claim_in(op->entry.op_context) = request->message;
    return op->flags & FI_MULTI_RECV ? rest_of(ep, op) : NULL;
}
