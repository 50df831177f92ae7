/* The fabric and the domain, from which all else is opened. */
#include "domain.h"
#include "av.h"
#include "one_sided.h"
#include "refused.h"

/* Open MPI opens one endpoint for messages and one for windows, and polls both in one loop. Before 5.0.10 it
 * opens a domain for each. It is given the same domain twice, so that a sleep on one endpoint also wakes for
 * the other. */
static struct domain *of_open_mpi;
static pthread_mutex_t sharing = PTHREAD_MUTEX_INITIALIZER;

void domain_count(struct domain *domain, int children) {
    lock_domain(domain)->children += children;
    unlock_domain(domain);
}

int domain_release(struct domain *domain, const int *bindings) {
    if (*bindings) return -FI_EBUSY;
    domain->children--;
    return 0;
}

static int domain_close(struct fid *fid) {
    struct domain *domain = (struct domain *)fid;
    pthread_mutex_lock(&sharing);
    bool busy = domain->opened == 1 && domain->children, ends = !busy && !--domain->opened;
    if (ends && domain == of_open_mpi) of_open_mpi = NULL;
    pthread_mutex_unlock(&sharing);
    if (!ends) return busy ? -FI_EBUSY : 0;
    for (struct link *link = domain->spare.next, *next; link != &domain->spare; link = next) {
        next = link->next;
        free(operation_of(link));
    }
    table_clear(&domain->regions);
    free(domain);
    return 0;
}

/* Accepts an event queue, but never writes to it: memory registration is always synchronous. */
static int domain_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    return other->fclass != FI_CLASS_EQ ? -FI_EINVAL : flags ? -FI_EBADFLAGS : 0;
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
static int no_collective(struct fid_domain *domain, enum fi_collective_op collective,
                         struct fi_collective_attr *attr, uint64_t flags) {
    return -FI_ENOSYS;
}

static struct domain *domain_new(const struct fi_info *info, enum library library, void *context) {
    static struct fi_ops base = BASE_CALLS(domain_close, domain_bind, no_control);
    static struct fi_ops_domain ops = {.size = UP_TO(fi_ops_domain, query_collective),
                                       .av_open = av_open,
                                       .cq_open = cq_open,
                                       .endpoint = endpoint_open,
                                       .scalable_ep = no_scalable_ep,
                                       .cntr_open = counter_open,
                                       .poll_open = no_poll_open,
                                       .stx_ctx = no_stx_ctx,
                                       .srx_ctx = no_srx_ctx,
                                       .query_atomic = atomic_query,
                                       .query_collective = no_collective};
    struct domain *domain = malloc(sizeof *domain);
    if (!domain) return NULL;
    *domain = (struct domain){{{FI_CLASS_DOMAIN, context, &base}, &ops, &REGISTRATION_CALLS},
                              .basic_regions = info->domain_attr && info->domain_attr->mr_mode == MR_BASIC,
                              .library = library,
                              .opening = PTHREAD_MUTEX_INITIALIZER};
    list_init(&domain->spare);
    return domain;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **result,
                       void *context) {
    /* fi_domain is an inline function, so our return address lies in the MPI library. */
    enum library library = job_library(__builtin_return_address(0));
    pthread_mutex_lock(&sharing);
    struct domain *domain =
        library == OPEN_MPI && of_open_mpi ? of_open_mpi : domain_new(info, library, context);
    if (library == OPEN_MPI) of_open_mpi = domain;
    if (domain) domain->opened++;
    pthread_mutex_unlock(&sharing);
    if (!domain) return -FI_ENOMEM;
    *result = &domain->public;
    return 0;
}

static int no_passive_ep(struct fid_fabric *fabric, struct fi_info *info, struct fid_pep **ep,
                         void *context) {
    return -FI_ENOSYS;
}
static int no_wait_set(struct fid_fabric *fabric, struct fi_wait_attr *attr, struct fid_wait **set) {
    return -FI_ENOSYS;
}

static int fabric_close(struct fid *fid) {
    free(fid);
    return 0;
}

int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    static struct fi_ops base = BASE_CALLS(fabric_close, no_bind, no_control);
    static struct fi_ops_fabric ops = {.size = UP_TO(fi_ops_fabric, trywait),
                                       .domain = domain_open,
                                       .passive_ep = no_passive_ep,
                                       .eq_open = eq_open,
                                       .wait_open = no_wait_set,
                                       .trywait = wait_try};
    if (!(*fabric = malloc(sizeof **fabric))) return -FI_ENOMEM;
    **fabric = (struct fid_fabric){{FI_CLASS_FABRIC, context, &base}, &ops, attr->api_version};
    return 0;
}
