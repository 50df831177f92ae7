/* Reads, writes and atomics. Each is an *access*, which an initiator asks of a target. */
#pragma once

#include "operation.h"
#include "region.h"

/* rma_calls.c and atomic_calls.c */
extern struct fi_ops_rma RMA_CALLS;
extern struct fi_ops_atomic ATOMIC_CALLS;
int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                 struct fi_atomic_attr *attr, uint64_t flags);

/* initiator.c */
struct access {
    struct request head;
    struct iovec operands[2 * IOV_LIMIT]; /* followed by the values to compare, if there are any */
    struct iovec results[IOV_LIMIT];
    size_t operand_count, result_count;
    fi_addr_t target;
    void *context;
};
/* Starts an access. Takes the lock itself. */
ssize_t initiate(struct endpoint *ep, struct access *access, uint64_t flags);
/* The continuation of a send that needs an answer: the payload of a long write, or a message with a
 * receipt. */
continuation initiator_sent;
/* Frees an operation whose endpoint has closed. */
continuation initiator_drop;

/* target.c */
/* Posts the receive for the next request. */
void target_listen(struct port *port);
/* Carries out a request that this port has addressed to itself, without any message. */
enum refusal target_apply(struct port *port, const struct request *request, const char *operands,
                          char *result);
/* Begins to abort the long reads and writes of a region or of an endpoint. The other argument is NULL. */
void target_abort(struct port *port, const struct memory_region *region, const struct endpoint *ep);

/* atomic.c */
/* The size of one element, or 0 if the combination is not supported. */
size_t atomic_size(enum action action, unsigned datatype, unsigned op);
void atomic_apply(const struct request *request, char *target, const char *operands, char *result);

/* abort.c */
/* Handles a peer's ping that names a message which the peer has cancelled. */
void abort_pinged(struct port *port, nf_contact *from, int64_t context, int64_t id);
/* Drops the message if it has arrived, and leaves no receive behind if it has not. */
void abort_discard_if_queued(struct port *port, nf_contact *from, int64_t context, int64_t id);
