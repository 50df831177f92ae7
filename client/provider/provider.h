/* The libfabric provider `nodefabric`: a map of its files, and the limits and helpers that all of them use.
 *
 * The endpoints of a libfabric domain share one *port*, which is a single endpoint of the client library, so
 * that a thread can wait for all of them at once. Each send, receive, read, write or atomic is an
 * *operation*, which runs one or more of the library's requests and ends in a completion.
 *
 *     libfabric's objects    info, domain, endpoint, av, address, cq, counter, eq, wait, region, refused
 *     libfabric's calls      calls, rma_calls, atomic_calls
 *     messages               transmit, receive, multi_receive, receipt
 *     one-sided operations   initiator, target, atomic, abort
 *     the port               port, operation, progress, fault, and wire.h for what two ports send each other
 *     the MPI library        job, open_mpi
 *     `fabricctl why`        why, callers, code, activity, python
 *
 * Headers include each other in one direction. The main line, in which each builds on those before it, is
 * provider, domain, wait, completion, endpoint, av, fault, port. port.h holds the state that the parts share.
 *
 * One lock guards a domain and all that is opened from it. A function that is given a port or an operation
 * must be called with that lock, unless its comment says otherwise. */
#pragma once

#include "base/list.h"

#undef container_of /* libfabric has its own */
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter" /* libfabric fixes the signatures */

#define PROVIDER_NAME "nodefabric"
#define MAX_MESSAGE (UINT64_C(1) << 40)

/* The completion levels that need word from the peer. */
#define PEER_LEVELS (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
/* The flags that a call may have. Any other flag is refused. */
#define COMMON_FLAGS (FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | FI_INJECT_COMPLETE | PEER_LEVELS)
#define TRANSMIT_FLAGS (COMMON_FLAGS | FI_INJECT | FI_SEND)
#define RECEIVE_FLAGS (COMMON_FLAGS | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_RECV)
/* The kinds of operation. They are adjacent bits, from FI_READ up, and index an endpoint's counters. */
#define EVENTS (FI_READ | FI_WRITE | FI_RECV | FI_SEND | FI_REMOTE_READ | FI_REMOTE_WRITE)

enum {
    EVENT_KINDS = 6,
    INJECT_SIZE = 1024,
    IOV_LIMIT = 4,
    QUEUE_SIZE = 1 << 19, /* in each direction, so that the two add up to the client library's limit */
    MR_BASIC = 1,         /* FI_MR_BASIC and FI_MR_SCALABLE, which newer headers lack */
    MR_SCALABLE = 2,
};

/* The size of a table of calls that ends with `last`. libfabric's own wrappers refuse the later calls. */
#define UP_TO(table, last) (offsetof(struct table, last) + sizeof(void (*)(void)))

/* Returns SIZE_MAX if the sum would overflow. */
static inline size_t total_size(const struct iovec *parts, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(size, parts[i].iov_len, &size)) return SIZE_MAX;
    return size;
}

/* Returns the end of what it has copied. */
static inline char *gather(char *to, const struct iovec *parts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (parts[i].iov_len) to = mempcpy(to, parts[i].iov_base, parts[i].iov_len);
    return to;
}

struct endpoint;
struct port;
