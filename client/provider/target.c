/* The target's half of a read, a write or an atomic: it checks a request, carries it out, and replies.
 *
 * One receive at a time takes the requests of all initiators, so each initiator's requests are served in
 * order. The program's thread serves them while it polls, and otherwise the client library's background
 * thread does. A long read or write is a *transfer*, which the client library moves straight from or to the
 * region. */
#include "messages.h"
#include "one_sided.h"
#include "port.h"

enum { MAX_BATCH = 4096 };  /* requests in a row, so that a flood cannot keep a poll from returning */
enum { ACK_TIME = 100000 }; /* microseconds to wait for a read's acknowledgement before aborting the read */

struct grant {
    struct endpoint *ep;
    struct memory_region *region;
    char *memory;
};

static bool is_atomic(const struct request *request) { return request->action >= ATOMIC; }

static bool returns_data(const struct request *request) {
    return request->action == READ || request->action > ATOMIC;
}

static uint64_t access_of(const struct request *request) {
    if (request->action == READ || (is_atomic(request) && request->op == FI_ATOMIC_READ))
        return FI_REMOTE_READ;
    return request->action > ATOMIC ? FI_REMOTE_READ | FI_REMOTE_WRITE : FI_REMOTE_WRITE;
}

static enum refusal check(struct port *port, const struct request *request, struct grant *grant) {
    if (request->endpoint >= MAX_ENDPOINTS || !(grant->ep = port->endpoints[request->endpoint]))
        return NO_ENDPOINT;
    uint64_t access = access_of(request);
    if ((access | (is_atomic(request) ? FI_ATOMIC : FI_RMA)) & ~grant->ep->caps) return NO_RIGHT;
    return region_find(port->domain, request, access, &grant->region, &grant->memory);
}

/* Counts a finished access at the target, and queues a completion if the access carries remote CQ data. */
static void count_access(struct port *port, const struct request *request, const struct grant *grant) {
    if (access_of(request) & FI_REMOTE_WRITE && grant->region->counter)
        counter_count(grant->region->counter, 0);
    uint64_t event = returns_data(request) ? FI_REMOTE_READ : FI_REMOTE_WRITE;
    if (!request->has_data && !(grant->ep->counted & event)) return;
    struct operation *op = operation_own(port, NULL);
    if (!op) return;
    op->ep = grant->ep;
    op->flags = request->has_data ? FI_COMPLETION : 0;
    op->entry = (struct fi_cq_tagged_entry){.flags = event | (is_atomic(request) ? FI_ATOMIC : FI_RMA) |
                                                     FI_REMOTE_CQ_DATA,
                                            .len = request->size,
                                            .data = request->data};
    operation_report(port, op);
}

static void perform(struct port *port, const struct request *request, const struct grant *grant,
                    const char *operands, char *result) {
    if (is_atomic(request))
        atomic_apply(request, grant->memory, operands, request->action == ATOMIC ? NULL : result);
    else if (request->size && request->action == READ)
        memmove(result, grant->memory, request->size);
    else if (request->size)
        memmove(grant->memory, operands, request->size);
    count_access(port, request, grant);
}

enum refusal target_apply(struct port *port, const struct request *request, const char *operands,
                          char *result) {
    struct grant grant;
    enum refusal refusal = check(port, request, &grant);
    if (!refusal) perform(port, request, &grant, operands, result);
    return refusal;
}

static void reply(struct port *port, nf_contact *to, int64_t id, enum refusal refusal) {
    send_own(port, to, own_context(OWN_REPLY) | refusal, id, NULL, 0);
}

/* Transfers. The `copy` of a transfer's operation holds a `struct transfer`. */

struct transfer {
    struct request request;
    struct grant grant;
    nf_contact *initiator;
    enum refusal refusal; /* GRANTED, or why the transfer was aborted */
};

static void transferred(struct port *port, struct operation *op) {
    const struct transfer *transfer = (void *)op->copy;
    const struct request *request = &transfer->request;
    enum nf_status status = op->request.status;
    bool writes = request->action == LONG_WRITE;
    bool whole = status == NF_OK && (uint64_t)op->request.size == request->size;
    transfer->grant.region->transfers--;
    if (whole && transfer->refusal != NO_ENDPOINT) count_access(port, request, &transfer->grant);
    if (op->peer_aborted)
        abort_discard_if_queued(port, transfer->initiator, own_context(OWN_PAYLOAD), request->id);
    else if (writes && status == NF_CANCELLED)
        discard_own(port, transfer->initiator, own_context(OWN_PAYLOAD), request->id);
    if (writes || !whole)
        reply(port, transfer->initiator, request->id,
              whole               ? GRANTED
              : transfer->refusal ? transfer->refusal
                                  : MALFORMED);
    if (!writes && status == NF_CANCELLED) send_ping(port, &op->request.envelope);
    port->lingering -= transfer->refusal == NO_ENDPOINT;
    operation_free(port, op);
}

static void start_transfer(struct port *port, nf_contact *initiator, const struct request *request,
                           const struct grant *grant) {
    struct operation *op = operation_own_with(port, transferred, sizeof(struct transfer));
    if (!op) return;
    *(struct transfer *)op->copy = (struct transfer){*request, *grant, initiator, GRANTED};
    grant->region->transfers++;
    struct nf_room room = {grant->memory, .capacity = (int64_t)request->size};
    if (request->action == LONG_WRITE)
        prepare_own_receive(op, initiator, own_context(OWN_PAYLOAD), request->id, room);
    else
        prepare_send(op, initiator, own_context(OWN_REPLY), request->id, room.buffer, room.capacity);
    operation_launch(port, op);
}

static struct transfer *transfer_of(const struct operation *op) {
    return op->then == transferred ? (void *)op->copy : NULL;
}

static bool is_being_read(struct port *port, const struct memory_region *region) {
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        const struct transfer *transfer = transfer_of(operation_of(link));
        if (transfer && transfer->grant.region == region && transfer->request.action == READ) return true;
    }
    return false;
}

void target_abort(struct port *port, const struct memory_region *region, const struct endpoint *ep) {
    /* A read completes at its initiator before the acknowledgement reaches us, so a correct program may close
     * the region while our send is still pending. Aborting that send would cost the pair its direct links, so
     * the acknowledgement is given some time. */
    int64_t deadline = monotonic() + ACK_TIME;
    while (region && is_being_read(port, region)) {
        progress_wait(port, deadline);
        if (monotonic() >= deadline) break;
    }
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        struct operation *op = operation_of(link);
        struct transfer *transfer = transfer_of(op);
        if (!transfer || transfer->refusal == NO_ENDPOINT) continue;
        if (transfer->grant.region != region && transfer->grant.ep != ep) continue;
        transfer->refusal = ep ? NO_ENDPOINT : NO_KEY;
        port->lingering += ep != NULL;
        nf_cancel(port->library, &op->request, true);
    }
    operation_collect(port);
}

/* Requests. */

/* A peer is not trusted to have checked its own request. */
static bool is_well_formed(const struct request *request, uint64_t operand_bytes) {
    if (request->action > COMPARE_ATOMIC || request->size > MAX_MESSAGE) return false;
    if (!is_atomic(request)) return operand_bytes == (request->action == WRITE ? request->size : 0);
    size_t element = atomic_size(request->action, request->datatype, request->op);
    uint64_t arrays = request->action == COMPARE_ATOMIC ? 2 : request->op != FI_ATOMIC_READ;
    return element && request->size <= MAX_ATOMIC && request->size % element == 0 &&
           operand_bytes == arrays * request->size;
}

static void serve(struct port *port, nf_contact *initiator, uint64_t operand_bytes) {
    const struct request *request = &port->inbox.head;
    if (request->action == PING) {
        int64_t context = (int64_t)request->key, tag = (int64_t)request->address;
        if (context & CONTEXT_OWN)
            abort_pinged(port, initiator, context, tag);
        else
            receipt_pinged(port, initiator, context, tag);
        return;
    }
    struct grant grant;
    enum refusal refusal = is_well_formed(request, operand_bytes) ? check(port, request, &grant) : MALFORMED;
    if (refusal) {
        if (request->action == LONG_WRITE)
            discard_own(port, initiator, own_context(OWN_PAYLOAD), request->id);
        reply(port, initiator, request->id, refusal);
    } else if (request->action == LONG_WRITE || request->size > MAX_OPERANDS) {
        start_transfer(port, initiator, request, &grant);
    } else {
        char result[MAX_OPERANDS];
        perform(port, request, &grant, port->inbox.operands, result);
        send_own(port, initiator, own_context(OWN_REPLY), request->id, result,
                 returns_data(request) ? (int64_t)request->size : 0);
    }
}

/* Serves a request, and posts the receive for the next. After MAX_BATCH requests it first waits for an
 * NF_SYNC. That lets the poll return to the program, and the daemon's answer wakes the background thread if
 * the program goes off to compute. */
static void requested(struct port *port, struct operation *op) {
    nf_request *request = &op->request;
    int64_t operand_bytes = request->size - (int64_t)sizeof(struct request);
    if (request->kind == NF_RECEIVE && request->status == NF_OK && operand_bytes >= 0 &&
        port->inbox.head.id >= 0 /* it becomes the reply's tag */)
        serve(port, request->envelope.source, (uint64_t)operand_bytes);
    if (port->closing || request->status == NF_FAILED) {
        operation_free(port, op);
    } else if (++port->served_in_a_row < MAX_BATCH) {
        operation_free(port, op);
        target_listen(port);
    } else {
        *request = (nf_request){.kind = NF_SYNC};
        operation_launch(port, op);
    }
}

void target_listen(struct port *port) {
    struct operation *op = operation_own(port, requested);
    if (!op) return;
    prepare_own_receive(op, NULL, own_context(OWN_REQUEST), 0,
                        (struct nf_room){(char *)&port->inbox, .capacity = sizeof port->inbox});
    operation_launch(port, op);
}
