/* Sends. A small one goes straight into the ring, and the rest become requests. */
#include "provider.h"

enum { BACKLOG = 256 }; /* injected sends that may wait for room in the ring */

static void gather(char *to, const struct fi_msg_tagged *message) {
    for (const struct iovec *part = message->msg_iov; part < message->msg_iov + message->iov_count; part++)
        if (part->iov_len) to = mempcpy(to, part->iov_base, part->iov_len);
}

/* Only a wait that ends by itself may be put on the caller, who will retry within MPI_Isend. Sends that wait
 * for their receives are kept, up to the library's limit. */
static bool must_wait(struct endpoint *ep) {
    if (ep->injected < BACKLOG || !ep->youngest) return false;
    enum nf_state state = nf_inspect(ep->attachment.library, &ep->youngest->request).state;
    return state == NF_UNBOUND || state == NF_QUEUED || ep->injected >= QUEUE_SIZE;
}

static ssize_t start(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags, size_t size) {
    struct nf_envelope to = {.context = flags & FI_TAGGED ? CONTEXT_TAGGED : CONTEXT_UNTAGGED,
                             .tag = (int64_t)(message->tag & INT64_MAX)};
    if (message->tag >> 63) to.context |= CONTEXT_TOP_BIT;
    if (flags & FI_REMOTE_CQ_DATA) to.context |= CONTEXT_HAS_DATA | (uint32_t)message->data;
    int error = av_contact(ep, message->addr, &to.source);
    if (error) return error;
    ep->looped |= to.source == ep->self;
    bool whole = message->iov_count == 1;
    char small[MAX_INJECT], *payload = whole ? message->msg_iov->iov_base : small;
    if (!whole && size <= sizeof small) gather(small, message);

    struct operation *op = operation_new(ep->domain, message->context, flags);
    if (!op) return -FI_ENOMEM;
    if ((whole || size <= sizeof small) && !(flags & FI_MATCH_COMPLETE) &&
        nf_inject(ep->attachment.library, to.source, to.context, to.tag, payload, (int64_t)size)) {
        progress_note_send(ep);
        operation_report(ep, op);
        return 0;
    }
    /* A rank that has died is not looked for again, since its name may be another job's by now. */
    const char *ending = nf_ending(ep->attachment.library, to.source, 0);
    if (ending) fault_raise(ep, to.source, ending);
    bool copies = size && (flags & FI_INJECT || !whole);
    error = ep->fault                              ? fault_take(ep)
            : flags & FI_INJECT && must_wait(ep)   ? -FI_EAGAIN
            : copies && !(op->copy = malloc(size)) ? -FI_ENOMEM
                                                   : 0;
    if (error) {
        operation_free(ep->domain, op);
        if (!progress(ep)) progress_idle(ep);
        return error;
    }
    if (copies) gather(op->copy, message);
    op->entry.tag = message->tag;
    op->request = (nf_request){.kind = NF_SEND,
                               .flags = flags & FI_MATCH_COMPLETE ? NF_SYNCHRONOUS : 0,
                               .buffer = copies || !size ? op->copy : payload,
                               .capacity = (int64_t)size,
                               .envelope = {.source = to.source, .context = to.context, .tag = to.tag}};
    progress_note_send(ep);
    operation_start(ep, op);
    return (flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT ? fault_take(ep)
                                                              : 0; /* it may never poll again */
}

ssize_t transmit(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    if (!ep->enabled || !ep->transmit.cq) return -FI_EOPBADSTATE;
    if (flags & FI_DELIVERY_COMPLETE) return -FI_EBADFLAGS;
    if (message->iov_count > MAX_GATHER) return -FI_EINVAL;
    size_t size = 0;
    for (size_t i = 0; i < message->iov_count; i++) size += message->msg_iov[i].iov_len;
    if (size > (flags & FI_INJECT ? MAX_INJECT : MAX_MESSAGE)) return -FI_EMSGSIZE;
    enter(ep->domain);
    ssize_t error =
        ep->fault ? fault_take(ep) : start(ep, message, (flags & ~(FI_RECV | FI_MULTI_RECV)) | FI_SEND, size);
    leave(ep->domain);
    return error;
}
