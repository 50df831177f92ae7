/* The endpoint: opening it under its rank's name, binding it, and closing it. */
#include "provider.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { NAME_ATTEMPTS = 4, MIN_MULTI_RECV = 16 << 10 };
enum { PATIENCE = 60000000 }; /* microseconds for a daemon or a peer, when all ranks start at once */

static void *watch(void *argument) {
    struct endpoint *ep = argument;
    for (enum news news; !attachment_hear(&ep->attachment, &news);)
        if (news == NEWS_WHY) testify(ep);
    ep->failed = true;
    nf_fail(ep->attachment.library);
    return NULL;
}

/* The thread must take no signal: they are the program's. */
static int start_threads(struct endpoint *ep) {
    ep->attachment.config.connect_timeout = PATIENCE;
    ep->attachment.library = nf_open(&ep->attachment.config);
    int error = ep->attachment.library ? 0 : errno;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!error) error = pthread_create(&ep->watcher, NULL, watch, ep);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    // NOLINTNEXTLINE(*-mt-unsafe)
    if (error) complain("cannot start the endpoint's threads: %s. %s", strerror(error), remedy_for(error));
    return -error;
}

/* Ends every request that is still pending. They may be freed afterwards. */
static void detach(struct attachment *attachment) {
    if (attachment->library) nf_destroy(attachment->library);
    attachment->library = NULL;
    attachment_close(attachment);
    attachment_free(attachment);
}

static int attach(struct attachment *attachment, const char *name) {
    attachment_init(attachment, PATIENCE, NULL);
    int error = control_find(&attachment->control);
    if (!error) error = control_connect(&attachment->control, attachment->control.path);
    return error ? error : attachment_open(attachment, name);
}

/* The name is `job.rank`. If that is taken, by another endpoint of this rank or by a job of the same name, or
 * makes the address too long, the job's part becomes a digest. */
static int attach_as_rank(struct endpoint *ep) {
    static _Atomic uint32_t clashes;
    struct attachment *attachment = &ep->attachment;
    struct job job = ep->job; /* `why` must still find the rank under the job's own name */
    int error = 0;
    for (int attempt = 0; attempt < NAME_ATTEMPTS; attempt++) {
        char name[MAX_NAME + 1];
        (void)snprintf(name, sizeof name, "%s.%ld", job.name, job.rank);
        error = attach(attachment, name);
        bool fits = !error && strlen(attachment->address) <= (attempt ? MAX_ADDRESS : ADDRESS_SIZE);
        if (fits && !(error = start_threads(ep))) return 0;
        detach(attachment);
        if (fits) return error;
        if (error && error != EADDRINUSE) break;
        job_digest_name(&job, error ? (uint64_t)getpid() << 32 | ++clashes : 0);
    }
    if (error)
        complain("%s%s", attachment->control.cause, error == ECONNREFUSED ? ", or use `fabricctl exec`" : "");
    else
        complain("this node's name is too long for an MPI library's addresses. Set `node` in the daemon's "
                 "config to one of at most 64 characters");
    return error ? -error : -FI_EINVAL;
}

/* The caller has been told that injected sends are done, so they are seen through. The rest is dropped. */
static void drain(struct endpoint *ep) {
    nf_endpoint *library = ep->attachment.library;
    for (struct link *link = ep->pending.next; link != &ep->pending; link = link->next)
        if (!(operation_of(link)->flags & FI_INJECT)) nf_cancel(library, &operation_of(link)->request, true);
    nf_request closing = {.kind = NF_CLOSE};
    int64_t count;
    if (nf_start(library, &closing)) return;
    for (;;) {
        for (nf_request *done = nf_reap(library, &count); done; done = done->next)
            if (done == &closing) return;
        nf_wait(library, count, NF_NEVER);
    }
}

static void forget_causes(struct cq *cq) {
    if (!cq) return;
    for (struct link *link = cq->completions.next; link != &cq->completions; link = link->next)
        operation_of(link)->cause = NULL;
}

static int endpoint_close(struct fid *fid) {
    struct endpoint *ep = (struct endpoint *)fid;
    struct domain *domain = enter(ep->domain);
    domain->endpoint = NULL;
    leave(domain);
    drain(ep);
    control_hang_up(&ep->attachment.control);
    pthread_join(ep->watcher, NULL);
    detach(&ep->attachment);
    enter(domain);
    while (!list_empty(&ep->pending)) operation_free(domain, operation_of(ep->pending.next));
    for (size_t i = 0; ep->av && i < ep->av->count; i++) ep->av->peers[i].contact = NULL;
    forget_causes(ep->transmit.cq);
    forget_causes(ep->receive.cq);
    leave(domain);
    return free_object(fid);
}

static int bind_cq(struct endpoint *ep, struct cq *cq, uint64_t flags) {
    if (cq->domain != ep->domain) return -FI_EDOMAIN;
    if ((flags & FI_TRANSMIT && ep->transmit.cq) || (flags & FI_RECV && ep->receive.cq)) return -FI_EINVAL;
    bool selective = flags & FI_SELECTIVE_COMPLETION;
    if (flags & FI_TRANSMIT) ep->transmit = (struct direction){cq, ep->transmit.flags, selective};
    if (flags & FI_RECV) ep->receive = (struct direction){cq, ep->receive.flags, selective};
    return 0;
}

static int bind_av(struct endpoint *ep, struct av *av) {
    if (av->domain != ep->domain) return -FI_EDOMAIN;
    if (ep->av) return -FI_EINVAL;
    enter(ep->domain);
    ep->av = av;
    leave(ep->domain);
    return 0;
}

static int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *ep = (struct endpoint *)fid;
    switch (other->fclass) {
    case FI_CLASS_CQ: return bind_cq(ep, (struct cq *)other, flags);
    case FI_CLASS_AV: return bind_av(ep, (struct av *)other);
    case FI_CLASS_CNTR: return flags & (FI_SEND | FI_RECV) ? -FI_ENOSYS : 0;
    case FI_CLASS_EQ: return 0;
    default: return -FI_EINVAL;
    }
}

static int endpoint_control(struct fid *fid, int command, void *argument) {
    struct endpoint *ep = (struct endpoint *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    if (!ep->transmit.cq && !ep->receive.cq) return -FI_ENOCQ;
    if (!ep->av) return -FI_ENOAV;
    ep->enabled = true;
    return 0;
}

static ssize_t cancel(struct fid *fid, void *context) {
    struct endpoint *ep = (struct endpoint *)fid;
    enter(ep->domain);
    operation_collect(ep);
    struct link *link = ep->pending.next;
    while (link != &ep->pending && operation_of(link)->entry.op_context != context) link = link->next;
    if (context && link != &ep->pending) {
        /* If a message has just filled part of a multi-receive buffer, the rest is not posted again. */
        operation_of(link)->last = true;
        nf_cancel(ep->attachment.library, &operation_of(link)->request, false);
        operation_collect(ep);
    }
    leave(ep->domain);
    return 0;
}

static int get_option(struct fid *fid, int level, int option, void *value, size_t *size) {
    if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
    if (*size < sizeof(size_t)) return -FI_ETOOSMALL;
    memcpy(value, &((struct endpoint *)fid)->min_multi_recv, *size = sizeof(size_t));
    return 0;
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t size) {
    if (level != FI_OPT_ENDPOINT || option != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
    if (size != sizeof(size_t)) return -FI_EINVAL;
    memcpy(&((struct endpoint *)fid)->min_multi_recv, value, size);
    return 0;
}

static int get_name(struct fid *fid, void *address, size_t *size) {
    size_t room = *size;
    *size = ADDRESS_SIZE;
    address_write(((struct endpoint *)fid)->attachment.address, address, room);
    return room < ADDRESS_SIZE ? -FI_ETOOSMALL : 0;
}

static int no_set_name(struct fid *fid, void *address, size_t size) { return -FI_ENOSYS; }
static ssize_t no_size_left(struct fid_ep *ep) { return -FI_ENOSYS; }

int endpoint_open(struct fid_domain *fid, struct fi_info *info, struct fid_ep **result, void *context) {
    static struct fi_ops base = {sizeof base, endpoint_close, endpoint_bind, endpoint_control,
                                 .ops_open = no_ops_open};
    static struct fi_ops_ep ops = {sizeof ops,
                                   cancel,
                                   get_option,
                                   set_option,
                                   .rx_size_left = no_size_left,
                                   .tx_size_left = no_size_left};
    static struct fi_ops_cm naming = {offsetof(struct fi_ops_cm, getpeer), no_set_name, .getname = get_name};
    struct domain *domain = (struct domain *)fid;
    if (domain->endpoint) return -FI_EBUSY;
    struct endpoint *ep = malloc(sizeof *ep);
    if (!ep) return -FI_ENOMEM;
    *ep = (struct endpoint){
        .public = {{FI_CLASS_EP, context, &base}, &ops, &naming, &UNTAGGED_CALLS, .tagged = &TAGGED_CALLS},
        .domain = domain,
        .transmit.flags = info->tx_attr ? info->tx_attr->op_flags : 0,
        .receive.flags = info->rx_attr ? info->rx_attr->op_flags : 0,
        .directed = info->caps & FI_DIRECTED_RECV,
        .min_multi_recv = MIN_MULTI_RECV,
        .missed.finished = -1,
    };
    list_init(&ep->pending);
    /* fi_endpoint is inline, so we return straight to the MPI library. */
    const char *problem =
        job_find(&ep->job, __builtin_return_address(0), info->ep_attr ? info->ep_attr->mem_tag_format : 0);
    if (problem) complain("%s", problem);
    int error = problem ? -FI_EINVAL : attach_as_rank(ep);
    if (error) {
        free(ep);
        return error;
    }
    ep->self = nf_contact_at(ep->attachment.library, ep->attachment.address);
    enter(domain)->endpoint = ep;
    leave(domain);
    *result = &ep->public;
    return 0;
}
