/* The calls that are not offered. Their slots cannot be NULL, because libfabric's wrappers call them
 * unchecked. */
#include "refused.h"
#include "endpoint.h"

int no_bind(struct fid *fid, struct fid *other, uint64_t flags) { return -FI_ENOSYS; }
int no_control(struct fid *fid, int command, void *argument) { return -FI_ENOSYS; }
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context) {
    return -FI_ENOSYS;
}
int no_tx_context(struct fid_ep *ep, int index, struct fi_tx_attr *attr, struct fid_ep **tx, void *context) {
    return -FI_ENOSYS;
}
int no_rx_context(struct fid_ep *ep, int index, struct fi_rx_attr *attr, struct fid_ep **rx, void *context) {
    return -FI_ENOSYS;
}
ssize_t no_size_left(struct fid_ep *ep) { return -FI_ENOSYS; }

/* Connections. */

static int no_set_name(struct fid *fid, void *address, size_t size) { return -FI_ENOSYS; }
static int no_peer(struct fid_ep *ep, void *address, size_t *size) { return -FI_ENOSYS; }
static int no_connect(struct fid_ep *ep, const void *address, const void *data, size_t size) {
    return -FI_ENOSYS;
}
static int no_listen(struct fid_pep *ep) { return -FI_ENOSYS; }
static int no_accept(struct fid_ep *ep, const void *data, size_t size) { return -FI_ENOSYS; }
static int no_reject(struct fid_pep *ep, struct fid *handle, const void *data, size_t size) {
    return -FI_ENOSYS;
}
static int no_shutdown(struct fid_ep *ep, uint64_t flags) { return -FI_ENOSYS; }
static int no_join(struct fid_ep *ep, const void *address, uint64_t flags, struct fid_mc **group,
                   void *context) {
    return -FI_ENOSYS;
}

struct fi_ops_cm NAMING_CALLS = {.size = UP_TO(fi_ops_cm, join),
                                 .setname = no_set_name,
                                 .getname = endpoint_name,
                                 .getpeer = no_peer,
                                 .connect = no_connect,
                                 .listen = no_listen,
                                 .accept = no_accept,
                                 .reject = no_reject,
                                 .shutdown = no_shutdown,
                                 .join = no_join};

/* Collectives. */

static ssize_t no_barrier(struct fid_ep *ep, fi_addr_t group, void *context) { return -FI_ENOSYS; }
static ssize_t no_broadcast(struct fid_ep *ep, void *buffer, size_t count, void *desc, fi_addr_t group,
                            fi_addr_t root, enum fi_datatype datatype, uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static ssize_t no_exchange(struct fid_ep *ep, const void *buffer, size_t count, void *desc, void *result,
                           void *result_desc, fi_addr_t group, enum fi_datatype datatype, uint64_t flags,
                           void *context) {
    return -FI_ENOSYS;
}
static ssize_t no_reduction(struct fid_ep *ep, const void *buffer, size_t count, void *desc, void *result,
                            void *result_desc, fi_addr_t group, enum fi_datatype datatype, enum fi_op op,
                            uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static ssize_t no_rooted_reduction(struct fid_ep *ep, const void *buffer, size_t count, void *desc,
                                   void *result, void *result_desc, fi_addr_t group, fi_addr_t root,
                                   enum fi_datatype datatype, enum fi_op op, uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static ssize_t no_rooted_exchange(struct fid_ep *ep, const void *buffer, size_t count, void *desc,
                                  void *result, void *result_desc, fi_addr_t group, fi_addr_t root,
                                  enum fi_datatype datatype, uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static ssize_t no_collective(struct fid_ep *ep, const struct fi_msg_collective *message,
                             struct fi_ioc *results, void **desc, size_t count, uint64_t flags) {
    return -FI_ENOSYS;
}

struct fi_ops_collective COLLECTIVE_CALLS = {.size = UP_TO(fi_ops_collective, msg),
                                             .barrier = no_barrier,
                                             .broadcast = no_broadcast,
                                             .alltoall = no_exchange,
                                             .allreduce = no_reduction,
                                             .allgather = no_exchange,
                                             .reduce_scatter = no_reduction,
                                             .reduce = no_rooted_reduction,
                                             .scatter = no_rooted_exchange,
                                             .gather = no_rooted_exchange,
                                             .msg = no_collective};
