/* An operation's way from its start, through the client library, to a completion queue. */
#include "provider.h"

struct operation *operation_new(struct domain *domain, void *context, uint64_t flags) {
    bool spare = !list_empty(&domain->spare);
    struct operation *op = spare ? operation_of(domain->spare.prev) : malloc(sizeof *op);
    if (!op) return NULL;
    if (spare) list_remove(&op->link);
    memset(op, 0, offsetof(struct operation, request));
    list_init(&op->link);
    op->entry.op_context = context;
    op->entry.flags = flags & (FI_SEND | FI_RECV | FI_MSG | FI_TAGGED);
    op->flags = flags;
    return op;
}

void operation_free(struct domain *domain, struct operation *op) {
    if (op->copy) free(op->copy);
    list_remove(&op->link);
    list_insert(&domain->spare, &op->link);
}

void operation_report(struct endpoint *ep, struct operation *op) {
    struct direction *direction = op->flags & FI_SEND ? &ep->transmit : &ep->receive;
    ep->finished += op->error != FI_ENOMSG;
    if (op->error || op->flags & FI_COMPLETION || op->entry.flags & FI_MULTI_RECV)
        list_insert(&direction->cq->completions, &op->link);
    else
        operation_free(ep->domain, op);
}

/* Nobody awaits it: it is an injected send, or the provider's own. */
static bool is_unreported(const struct operation *op) {
    return op->flags & FI_INJECT && !(op->flags & FI_COMPLETION) && !op->entry.op_context;
}

static void take_status(struct endpoint *ep, struct operation *op) {
    const nf_request *request = &op->request;
    nf_contact *lost = NULL;
    op->cause = request->reason;
    switch (request->status) {
    case NF_OK: return;
    case NF_CANCELLED: op->error = FI_ECANCELED; return;
    case NF_TRUNCATED: op->error = FI_ETRUNC; return;
    case NF_LOST:
    case NF_DISCARDED:
        op->error = FI_EHOSTUNREACH;
        lost = request->envelope.source;
        break;
    case NF_LIMIT:
    case NF_NO_MEMORY: op->error = FI_ENOMEM; break;
    case NF_FAILED: op->error = FI_EIO; break;
    }
    if (!op->cause) op->cause = ep->failed ? ep->attachment.control.cause : "no reason is known";
    (is_unreported(op) ? fault_raise : fault_explain)(ep, lost, op->cause);
}

static void count(struct endpoint *ep, struct operation *op, int change) {
    if (!(op->flags & FI_MULTI_RECV)) ep->awaited += change;
    if (!(op->flags & FI_INJECT)) return;
    ep->injected += change;
    if (change > 0 || ep->youngest == op) ep->youngest = change > 0 ? op : NULL;
}

/* Returns the operation that follows from it, which is yet to be started. */
static struct operation *conclude(struct endpoint *ep, struct operation *op) {
    list_remove(&op->link);
    count(ep, op, -1);
    take_status(ep, op);
    if (op->request.kind == NF_REACH) { /* no work of the program's has finished */
        ep->asking = false;
        operation_free(ep->domain, op);
        return NULL;
    }
    struct operation *sequel = op->flags & FI_RECV ? receive_conclude(ep, op) : NULL;
    if (is_unreported(op)) op->error = 0;
    operation_report(ep, op);
    return sequel;
}

/* Returns whether it is over already. */
static bool launch(struct endpoint *ep, struct operation *op) {
    list_insert(&ep->pending, &op->link);
    count(ep, op, 1);
    return nf_start(ep->attachment.library, &op->request);
}

/* Concludes what has finished, in the order in which it did. `last` finished as it started. */
static void conclude_all(struct endpoint *ep, nf_request *last) {
    nf_request *first = NULL, **end = &first;
    for (;;) {
        for (*end = nf_reap(ep->attachment.library, &ep->reaped); *end;) end = &(*end)->next;
        if ((*end = last)) end = &last->next;
        if (!first) return;
        struct operation *op = container_of(first, struct operation, request);
        if (!(first = first->next)) end = &first;
        struct operation *sequel = conclude(ep, op);
        last = sequel && launch(ep, sequel) ? &sequel->request : NULL;
    }
}

void operation_collect(struct endpoint *ep) { conclude_all(ep, NULL); }

void operation_start(struct endpoint *ep, struct operation *op) {
    if (!(op->flags & FI_PEEK)) ep->idler.empty = 0;
    ep->idler.posted = !(op->flags & FI_PEEK);
    if (launch(ep, op)) conclude_all(ep, &op->request);
}
