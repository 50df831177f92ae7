/* An operation's way from its start, through the client library, to a completion queue.
 *
 * When an operation's request is done, the continuation in its `then` reports the operation or launches
 * another request. Continuations never nest: operation_collect runs them in the order in which the requests
 * finished. */
#include "operation.h"
#include "port.h"

bool operation_restock(struct domain *domain) {
    struct operation *op = malloc(sizeof *op);
    if (op) list_insert(&domain->spare, &op->link);
    return op;
}

static inline struct operation *take_spare(struct domain *domain) {
    if (!operation_reserve(domain)) return NULL;
    struct operation *op = operation_of(domain->spare.prev);
    list_remove(&op->link);
    /* The fields are cleared in two short runs. For one long run, the compiler would use a slow string
     * instruction. */
    op->entry = (struct fi_cq_tagged_entry){0};
    memset(&op->flags, 0, offsetof(struct operation, room) - offsetof(struct operation, flags));
    op->answer = 0;
    return op;
}

struct operation *operation_new(struct endpoint *ep, void *context, uint64_t flags) {
    struct operation *op = take_spare(ep->domain);
    if (!op) return NULL;
    op->entry.op_context = context;
    op->entry.flags = flags & (EVENTS | FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC);
    op->flags = flags;
    op->ep = ep;
    return op;
}

/* A peer would wait for ever for the reply or receipt that we cannot send. Failing the whole port tells the
 * peer. */
static void run_out_of_memory(struct port *port) {
    print_error("%s: the process is out of memory", port->attachment.address);
    control_hang_up(&port->attachment.control);
    nf_fail(port->library);
}

struct operation *operation_own_with(struct port *port, continuation *then, size_t size) {
    char *copy = size ? malloc(size) : NULL;
    struct operation *op = copy || !size ? take_spare(port->domain) : NULL;
    if (!op) {
        free(copy);
        run_out_of_memory(port);
        return NULL;
    }
    op->then = then;
    op->copy = copy;
    return op;
}

void operation_free(struct port *port, struct operation *op) {
    if (op->copy) free(op->copy);
    list_insert(&port->domain->spare, &op->link);
}

void operation_report(struct port *port, struct operation *op) {
    struct endpoint *ep = op->ep;
    uint64_t event = op->entry.flags & EVENTS;
    port->finished += op->error != FI_ENOMSG;
    if (event & ep->counted && !(op->flags & FI_PEEK))
        counter_count(ep->counters[__builtin_ctzll(event / FI_READ)], op->error);
    struct cq *cq = event & (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE) ? ep->receive.cq : ep->transmit.cq;
    if (!cq || !(op->error || op->flags & FI_COMPLETION || op->entry.flags & FI_MULTI_RECV)) {
        operation_free(port, op);
        return;
    }
    if (op->copy) free(op->copy);
    list_insert(&cq->completions, &op->link);
    if (cq->wait.event >= 0) wait_signal(&cq->wait);
}

static inline void find_end(struct port *port) {
    while (*port->done_end) port->done_end = &(*port->done_end)->next;
}

static inline void reap(struct port *port) {
    *port->done_end = nf_reap(port->library, &port->reaped);
    find_end(port);
}

void operation_launch(struct port *port, struct operation *op) {
    list_insert(&port->pending, &op->link);
    port->awaited += op->awaited;
    if (!nf_start(port->library, &op->request)) return;
    reap(port); /* requests that finished earlier must come first in `done` */
    *port->done_end = &op->request;
    port->done_end = &op->request.next;
}

void operation_collect(struct port *port) {
    for (port->served_in_a_row = 0;;) {
        if (!port->done) reap(port);
        if (!port->done) return;
        struct operation *op = container_of(port->done, struct operation, request);
        if (!(port->done = port->done->next)) port->done_end = &port->done;
        list_remove(&op->link);
        port->awaited -= op->awaited;
        op->then(port, op);
    }
}

bool operation_poll(struct port *port, bool patient) {
    bool worked = nf_progress(port->library, patient, port->done_end, &port->reaped) > 0;
    if (!port->done) return worked;
    find_end(port);
    operation_collect(port);
    return worked;
}

void operation_start(struct port *port, struct operation *op) {
    if (!(op->flags & FI_PEEK)) port->history.empty_polls = 0;
    port->history.posted = !(op->flags & FI_PEEK);
    operation_launch(port, op);
    operation_collect(port);
}

void send_own(struct port *port, nf_contact *to, int64_t context, int64_t tag, const void *data,
              int64_t size) {
    if (nf_inject(port->library, to, context, tag, data, size)) return;
    struct operation *op = operation_own_with(port, fault_end_silent_send, (size_t)size);
    if (!op) return;
    if (size) memcpy(op->copy, data, (size_t)size);
    prepare_send(op, to, context, tag, op->copy, size);
    operation_launch(port, op);
}

void prepare_own_receive(struct operation *op, nf_contact *from, int64_t context, int64_t tag,
                         struct nf_room room) {
    op->request = (nf_request){
        .kind = NF_RECEIVE,
        .buffer = room.buffer,
        .capacity = room.capacity,
        .envelope = {.source = from, .context = context, .tag = tag, .context_ignore = ignored_from(from)}};
}

struct operation *discard_own(struct port *port, nf_contact *from, int64_t context, int64_t tag) {
    struct operation *op = operation_own(port, operation_free);
    if (!op) return NULL;
    prepare_own_receive(op, from, context, tag, (struct nf_room){0});
    operation_launch(port, op);
    return op;
}

void send_ping(struct port *port, const struct entry *sent) {
    struct request ping = {.action = PING, .key = (uint64_t)sent->context, .address = (uint64_t)sent->tag};
    send_own(port, sent->source, own_context(OWN_REQUEST), 0, &ping, sizeof ping);
}
