/* The endpoint: giving it a number on its domain's port, binding it, and closing it. */
#include "endpoint.h"
#include "address.h"
#include "callers.h"
#include "messages.h"
#include "one_sided.h"
#include "open_mpi.h"
#include "port.h"
#include "refused.h"

enum { MIN_MULTI_RECV = 16 << 10 };
/* Options of libfabric 1.21 and later. */
enum { OPT_MAX_MSG_SIZE = 12, OPT_INJECT_MSG_SIZE = 16, OPT_LAST_SIZE = 19 };

/* Closing. */

/* The continuation of an operation whose endpoint has closed. */
static void end_abandoned(struct port *port, struct operation *op) {
    if (op->request.flags & NF_ALLOCATE) free(op->request.buffer);
    port->lingering--;
    nf_request *request = &op->request;
    /* A receive may have matched just before it was cancelled. The sender must not be left waiting. */
    if (op->flags & FI_RECV && request->status == NF_TRUNCATED && request->message)
        nf_put_back(port->library, request);
    else if (op->flags & FI_RECV && (request->status == NF_OK || request->status == NF_TRUNCATED))
        receipt_give(port, &request->envelope, NO_ENDPOINT);
    /* If the port stays open, the target of an aborted write must be told to stop waiting for the payload. */
    bool aborts_write = op->flags & FI_WRITE && request->kind == NF_SEND && request->status == NF_CANCELLED &&
                        port->endpoint_count;
    if (aborts_write) send_ping(port, &request->envelope);
    if (aborts_write ||
        (op->answer && request->status == (request->kind == NF_SEND ? NF_OK : NF_CANCELLED))) {
        /* The reply or receipt is still to come. Receive it, or it would stay in the unexpected queue. */
        op->then = initiator_drop;
        op->awaited = false;
        prepare_own_receive(op, request->envelope.source, op->answer, op->answer_tag, (struct nf_room){0});
        operation_launch(port, op);
    } else {
        initiator_drop(port, op);
    }
}

/* Cancels a closing endpoint's operations, except the sends that the program regards as done: injected sends,
 * and under MPI all sends, since the program may have freed their requests. Those go on until they arrive or
 * their receiver ends. */
static void abandon_operations(struct endpoint *ep) {
    struct port *port = ep->port;
    multi_drop(ep);
    target_abort(port, NULL, ep);
    for (struct link *link = port->pending.next; link != &port->pending; link = link->next) {
        struct operation *op = operation_of(link);
        if (op->ep != ep) continue;
        bool goes_on =
            op->request.kind == NF_SEND && (op->flags & FI_INJECT || ep->domain->library != OTHER_LIBRARY);
        /* The receive for an answer without data stays posted. Otherwise that answer could complete a later
         * operation. */
        bool stays_posted = op->answer && op->request.kind == NF_RECEIVE && !op->room.capacity;
        if (!goes_on && !stays_posted) nf_cancel(port->library, &op->request, true);
        port->accesses -= (op->flags & (FI_READ | FI_WRITE)) != 0;
        port->injected -= op->flags & FI_INJECT && op->flags & FI_SEND && !op->answer;
        if (port->last_injected == op) port->last_injected = NULL;
        op->ep = NULL;
        op->then = stays_posted ? operation_free : end_abandoned;
        port->lingering += !stays_posted;
        port->awaited -= op->awaited && stays_posted;
        op->awaited &= !stays_posted;
    }
    operation_collect(port);
}

/* The `cause` of a queued error points into the port, which may close with this endpoint, so it is
 * cleared. */
static void unbind_cq(struct cq *cq, const struct endpoint *ep) {
    if (!cq) return;
    cq->bindings--;
    for (struct link *link = cq->completions.next; link != &cq->completions; link = link->next)
        if (operation_of(link)->ep == ep) operation_of(link)->cause = NULL;
}

static int endpoint_close(struct fid *fid) {
    struct endpoint *ep = (struct endpoint *)fid;
    struct domain *domain = ep->domain;
    struct port *port = ep->port;
    pthread_mutex_lock(&domain->opening);
    lock_domain(domain);
    port->endpoints[ep->number] = NULL;
    bool last = !--port->endpoint_count;
    abandon_operations(ep);
    if (!last) receive_add_sink(port, ep->number);
    for (operation_collect(port); !last && port->lingering;) progress_wait(port, NF_NEVER);
    unbind_cq(ep->transmit.cq, ep);
    unbind_cq(ep->receive.cq, ep);
    for (int i = 0; i < EVENT_KINDS; i++)
        if (ep->counters[i]) ep->counters[i]->bindings--;
    if (ep->av) ep->av->bindings--;
    unlock_domain(domain);
    if (last) port_close(port);
    pthread_mutex_unlock(&domain->opening);
    domain_count(domain, -1);
    free(ep);
    return 0;
}

/* Binding. */

static int bind_cq(struct endpoint *ep, struct cq *cq, uint64_t flags) {
    if (cq->domain != ep->domain) return -FI_EDOMAIN;
    if (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) return -FI_EBADFLAGS;
    if ((flags & FI_TRANSMIT && ep->transmit.cq) || (flags & FI_RECV && ep->receive.cq)) return -FI_EINVAL;
    int error = wait_attach(&cq->wait, ep->port);
    if (error) return error;
    bool selective = flags & FI_SELECTIVE_COMPLETION;
    if (flags & FI_TRANSMIT) ep->transmit = (struct direction){cq, ep->transmit.flags, selective};
    if (flags & FI_RECV) ep->receive = (struct direction){cq, ep->receive.flags, selective};
    cq->bindings += __builtin_popcountll(flags & (FI_TRANSMIT | FI_RECV));
    return 0;
}

static int bind_counter(struct endpoint *ep, struct counter *counter, uint64_t flags) {
    if (counter->domain != ep->domain) return -FI_EDOMAIN;
    if (flags & ~EVENTS) return -FI_EBADFLAGS;
    if (flags & ep->counted) return -FI_EINVAL;
    int error = wait_attach(&counter->wait, ep->port);
    if (error) return error;
    for (int i = 0; i < EVENT_KINDS; i++)
        if (flags & FI_READ << i) ep->counters[i] = counter;
    counter->bindings += __builtin_popcountll(flags);
    ep->counted |= flags;
    return 0;
}

static int bind_av(struct endpoint *ep, struct av *av) {
    if (av->domain != ep->domain) return -FI_EDOMAIN;
    if (ep->av) return -FI_EINVAL;
    ep->av = av;
    av->bindings++;
    return 0;
}

static int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *ep = (struct endpoint *)fid;
    int error = -FI_EINVAL;
    lock_domain(ep->domain);
    switch (other->fclass) {
    case FI_CLASS_CQ: error = bind_cq(ep, (struct cq *)other, flags); break;
    case FI_CLASS_CNTR: error = bind_counter(ep, (struct counter *)other, flags); break;
    case FI_CLASS_AV: error = bind_av(ep, (struct av *)other); break;
    case FI_CLASS_EQ: error = 0; break;
    default: break;
    }
    unlock_domain(ep->domain);
    return error;
}

/* Settings. */

static int enable(struct endpoint *ep) {
    if (!ep->transmit.cq && !ep->receive.cq) return -FI_ENOCQ;
    if (!ep->av) return -FI_ENOAV;
    lock_domain(ep->domain);
    ep->enabled = true;
    unlock_domain(ep->domain);
    return 0;
}

static int endpoint_control(struct fid *fid, int command, void *argument) {
    struct endpoint *ep = (struct endpoint *)fid;
    if (command == FI_ENABLE) return enable(ep);
    if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
    uint64_t *flags = argument, side = *flags & (FI_TRANSMIT | FI_RECV);
    if (side != FI_TRANSMIT && side != FI_RECV) return -FI_EINVAL;
    struct direction *direction = side == FI_RECV ? &ep->receive : &ep->transmit;
    if (command == FI_GETOPSFLAG)
        *flags = direction->flags;
    else if (*flags & ~(side == FI_RECV ? RECEIVE_FLAGS : TRANSMIT_FLAGS))
        return -FI_EBADFLAGS;
    else
        direction->flags = *flags & ~side;
    return 0;
}

/* The limit that an option stands for, or 0 for any other option. The first four options are the largest
 * sizes of messages, tagged messages, RMA and atomics. The next four are their largest inject sizes. */
static size_t size_limit(int option) {
    if (option < OPT_MAX_MSG_SIZE || option > OPT_LAST_SIZE) return 0;
    return option >= OPT_INJECT_MSG_SIZE       ? INJECT_SIZE
           : option == OPT_INJECT_MSG_SIZE - 1 ? MAX_ATOMIC
                                               : MAX_MESSAGE;
}

static int get_option(struct fid *fid, int level, int option, void *value, size_t *size) {
    bool is_minimum = option == FI_OPT_MIN_MULTI_RECV;
    size_t answer = is_minimum ? ((struct endpoint *)fid)->min_multi_recv : size_limit(option);
    if (level != FI_OPT_ENDPOINT || (!is_minimum && !answer)) return -FI_ENOPROTOOPT;
    if (*size < sizeof answer) return -FI_ETOOSMALL;
    memcpy(value, &answer, *size = sizeof answer);
    return 0;
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t size) {
    bool is_minimum = option == FI_OPT_MIN_MULTI_RECV;
    size_t wanted;
    if (level != FI_OPT_ENDPOINT || (!is_minimum && !size_limit(option))) return -FI_ENOPROTOOPT;
    if (size != sizeof wanted) return -FI_EINVAL;
    memcpy(&wanted, value, size);
    if (is_minimum) ((struct endpoint *)fid)->min_multi_recv = wanted;
    return is_minimum || wanted <= size_limit(option) ? 0 : -FI_EINVAL;
}

static struct operation *find(struct link *list, const struct endpoint *ep, const void *context) {
    for (struct link *link = list->next; link != list; link = link->next)
        if (operation_of(link)->ep == ep && operation_of(link)->entry.op_context == context)
            return operation_of(link);
    return NULL;
}

/* An operation that needs a reply or a receipt from its peer cannot be cancelled. */
static ssize_t cancel(struct fid *fid, void *context) {
    struct endpoint *ep = (struct endpoint *)fid;
    struct port *port = ep->port;
    if (!context) return 0;
    lock_domain(ep->domain);
    operation_collect(port);
    struct operation *op = find(&port->pending, ep, context);
    if (op && !op->answer) {
        /* If a message has just filled part of a multi-receive buffer, the rest is not posted again. */
        op->last = true;
        nf_cancel(port->library, &op->request, false);
    } else if (!op && (op = find(&ep->held, ep, context))) {
        list_remove(&op->link);
        op->error = FI_ECANCELED;
        op->entry.flags |= op->flags & FI_MULTI_RECV;
        operation_report(port, op);
    }
    operation_collect(port);
    unlock_domain(ep->domain);
    return 0;
}

int endpoint_name(struct fid *fid, void *address, size_t *size) {
    const struct endpoint *ep = (struct endpoint *)fid;
    size_t room = *size;
    *size = ADDRESS_SIZE;
    address_write(ep->port->attachment.address, ep->number, address, room);
    return room < ADDRESS_SIZE ? -FI_ETOOSMALL : 0;
}

/* Opening. */

/* Numbers are assigned round-robin, so that a late message for a closed endpoint is unlikely to reach a new
 * one. */
static int take_number(struct endpoint *ep, const char *address, int64_t number) {
    struct port *port = ep->port = ep->domain->port;
    if (port->endpoint_count == MAX_ENDPOINTS) return -FI_ENOSPC;
    if (address && strcmp(address, port->attachment.address) != 0) return -FI_EADDRNOTAVAIL;
    if (address && port->endpoints[number]) return -FI_EADDRINUSE;
    while (!address && port->endpoints[number = port->next_number++ % MAX_ENDPOINTS]) continue;
    receive_remove_sink(port, number);
    port->endpoints[ep->number = number] = ep;
    port->endpoint_count++;
    ep->domain->children++;
    return 0;
}

/* Puts the endpoint on its domain's port, and opens the port if need be. A source address other than
 * ANY_ADDRESS comes from an earlier endpoint, and the program wants the new endpoint to have that address. */
static int join_port(struct endpoint *ep, const struct fi_info *info, const void *caller) {
    struct domain *domain = ep->domain;
    char address[MAX_ADDRESS + 1];
    bool named = info->src_addr && info->src_addrlen == ADDRESS_SIZE &&
                 memcmp(info->src_addr, ANY_ADDRESS, ADDRESS_SIZE) != 0;
    int64_t number = named ? address_read(info->src_addr, address) : 0;
    struct control daemon = {0};
    int error = number < 0 || (named && !address_resolve(address, &daemon)) ? -FI_EADDRNOTAVAIL : 0;
    control_free(&daemon);
    if (!error && !domain->port) {
        callers_start();
        struct job job;
        const char *problem = job_find(&job, caller, info->ep_attr ? info->ep_attr->mem_tag_format : 0);
        if (problem) print_error("%s", problem);
        error = problem ? -FI_EINVAL : port_open(domain, &job, named ? strchr(address, '/') + 1 : NULL);
    }
    if (error) return error;
    lock_domain(domain);
    error = take_number(ep, named ? address : NULL, number);
    unlock_domain(domain);
    if (!domain->port->endpoint_count) port_close(domain->port);
    return error;
}

int endpoint_open(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context) {
    static struct fi_ops base = BASE_CALLS(endpoint_close, endpoint_bind, endpoint_control);
    static struct fi_ops_ep ops = {UP_TO(fi_ops_ep, tx_size_left),
                                   cancel,
                                   get_option,
                                   set_option,
                                   no_tx_context,
                                   no_rx_context,
                                   no_size_left,
                                   .tx_size_left = no_size_left};
    struct endpoint *ep = malloc(sizeof *ep);
    if (!ep) return -FI_ENOMEM;
    *ep = (struct endpoint){
        .public = {{FI_CLASS_EP, context, &base},
                   &ops,
                   &NAMING_CALLS,
                   &UNTAGGED_CALLS,
                   &RMA_CALLS,
                   &TAGGED_CALLS,
                   &ATOMIC_CALLS,
                   &COLLECTIVE_CALLS},
        .domain = (struct domain *)fid,
        .transmit.flags = info->tx_attr ? info->tx_attr->op_flags : 0,
        .receive.flags = info->rx_attr ? info->rx_attr->op_flags : 0,
        .caps = caps_implied(info->caps),
        .min_multi_recv = MIN_MULTI_RECV,
    };
    list_init(&ep->held);
    /* fi_endpoint is an inline function, so our return address lies in the MPI library. */
    const void *caller = __builtin_return_address(0);
    pthread_mutex_lock(&ep->domain->opening);
    int error = join_port(ep, info, caller);
    pthread_mutex_unlock(&ep->domain->opening);
    if (error) {
        free(ep);
        return error;
    }
    if (ep->domain->library == OPEN_MPI) open_mpi_skip_sleep(caller);
    *result = &ep->public;
    return 0;
}
