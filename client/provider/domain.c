/* The fabric and the domain, from which all else is opened. */
#include "provider.h"

int no_bind(struct fid *fid, struct fid *other, uint64_t flags) { return -FI_ENOSYS; }
int no_control(struct fid *fid, int command, void *argument) { return -FI_ENOSYS; }
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context) {
    return -FI_ENOSYS;
}

int free_object(struct fid *fid) {
    free(fid);
    return 0;
}

void domain_count(struct domain *domain, int children) {
    enter(domain)->children += children;
    leave(domain);
}

static int domain_close(struct fid *fid) {
    struct domain *domain = (struct domain *)fid;
    if (domain->children || domain->endpoint) return -FI_EBUSY;
    for (struct link *link = domain->spare.next, *next; link != &domain->spare; link = next) {
        next = link->next;
        free(operation_of(link));
    }
    return free_object(fid);
}

static int no_scalable_ep(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                          void *context) {
    return -FI_ENOSYS;
}
static int no_poll_open(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **set) {
    return -FI_ENOSYS;
}
static int no_stx_ctx(struct fid_domain *domain, struct fi_tx_attr *attr, struct fid_stx **stx,
                      void *context) {
    return -FI_ENOSYS;
}
static int no_srx_ctx(struct fid_domain *domain, struct fi_rx_attr *attr, struct fid_ep **ep, void *context) {
    return -FI_ENOSYS;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **result,
                       void *context) {
    static struct fi_ops base = ONLY_CLOSE(domain_close);
    /* libfabric's own wrappers refuse the calls that lie beyond `size`. */
    static struct fi_ops_domain ops = {.size = offsetof(struct fi_ops_domain, query_atomic),
                                       .av_open = av_open,
                                       .cq_open = cq_open,
                                       .endpoint = endpoint_open,
                                       .scalable_ep = no_scalable_ep,
                                       .cntr_open = counter_open,
                                       .poll_open = no_poll_open,
                                       .stx_ctx = no_stx_ctx,
                                       .srx_ctx = no_srx_ctx};
    struct domain *domain = malloc(sizeof *domain);
    if (!domain) return -FI_ENOMEM;
    *domain = (struct domain){{{FI_CLASS_DOMAIN, context, &base}, &ops, &REGISTRATION},
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&domain->spare);
    *result = &domain->public;
    return 0;
}

static int no_passive_ep(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **ep,
                         void *context) {
    return -FI_ENOSYS;
}
static int no_wait_open(struct fid_fabric *fabric, struct fi_wait_attr *attr, struct fid_wait **set) {
    return -FI_ENOSYS;
}
static int no_trywait(struct fid_fabric *fabric, struct fid **fids, int count) { return -FI_ENOSYS; }

int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    static struct fi_ops base = ONLY_CLOSE(free_object);
    static struct fi_ops_fabric ops = {.size = sizeof ops,
                                       .domain = domain_open,
                                       .passive_ep = no_passive_ep,
                                       .eq_open = eq_open,
                                       .wait_open = no_wait_open,
                                       .trywait = no_trywait};
    if (!(*fabric = malloc(sizeof **fabric))) return -FI_ENOMEM;
    **fabric = (struct fid_fabric){{FI_CLASS_FABRIC, context, &base}, &ops, attr->api_version};
    return 0;
}
