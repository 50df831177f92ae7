/* libfabric's atomic calls. Each checks its arguments, and passes a `struct access` to initiator.c. */
#include "one_sided.h"
#include "port.h"

struct elements {
    const struct fi_ioc *parts;
    size_t count;
};

static const struct elements NONE;

/* Appends the elements to `parts`, with their counts converted to bytes. Returns the total, which exceeds
 * MAX_ATOMIC, but cannot overflow, if the elements are too many. */
static size_t append(struct iovec *parts, size_t *count, struct elements elements, size_t size) {
    size_t total = 0;
    for (const struct fi_ioc *part = elements.parts; elements.count--; part++) {
        parts[*count] =
            (struct iovec){part->addr, part->count > MAX_ATOMIC ? MAX_ATOMIC + 1 : part->count * size};
        total += parts[(*count)++].iov_len;
    }
    return total;
}

static ssize_t apply(struct fid_ep *ep, const struct fi_msg_atomic *message, struct elements compares,
                     struct elements results, uint64_t flags, enum action action) {
    size_t element = atomic_size(action, message->datatype, message->op);
    if (!element) return -FI_EOPNOTSUPP;
    if (flags & ~TRANSMIT_FLAGS) return -FI_EBADFLAGS;
    if (message->iov_count > IOV_LIMIT || compares.count > IOV_LIMIT || results.count > IOV_LIMIT ||
        message->rma_iov_count != 1)
        return -FI_EINVAL;
    struct access access = {.target = message->addr, .context = message->context};
    bool reads = message->op == FI_ATOMIC_READ;
    struct elements operands = reads ? NONE : (struct elements){message->msg_iov, message->iov_count};
    size_t size = append(access.operands, &access.operand_count, operands, element);
    size_t compared = append(access.operands, &access.operand_count, compares, element);
    size_t returned = append(access.results, &access.result_count, results, element);
    if (reads) size = returned;
    if (size > (flags & FI_INJECT && !reads ? INJECT_SIZE : MAX_ATOMIC)) return -FI_EMSGSIZE;
    if (size / element > message->rma_iov->count || (action != ATOMIC && returned != size) ||
        (action == COMPARE_ATOMIC && compared != size))
        return -FI_EINVAL;
    access.head = (struct request){.key = message->rma_iov->key,
                                   .address = message->rma_iov->addr,
                                   .size = size,
                                   .data = (uint32_t)message->data,
                                   .action = (uint8_t)action,
                                   .has_data = !reads && flags & FI_REMOTE_CQ_DATA,
                                   .datatype = (uint8_t)message->datatype,
                                   .op = (uint8_t)message->op};
    return initiate(endpoint_of(ep), &access,
                    (flags & ~FI_SEND) | FI_ATOMIC | (action == ATOMIC ? FI_WRITE : FI_READ));
}

static ssize_t apply_as(struct fid_ep *ep, struct elements operands, struct elements compares,
                        struct elements results, fi_addr_t target, uint64_t address, uint64_t key,
                        enum fi_datatype datatype, enum fi_op op, void *context, uint64_t flags,
                        enum action action) {
    struct fi_rma_ioc range = {address, SIZE_MAX, key};
    struct fi_msg_atomic message = {operands.parts, NULL, operands.count, target, &range, 1,
                                    datatype,       op,   context,        0};
    return apply(ep, &message, compares, results, default_flags(&endpoint_of(ep)->transmit, flags), action);
}

static ssize_t plain_many(struct fid_ep *ep, const struct fi_ioc *parts, void **desc, size_t count,
                          fi_addr_t target, uint64_t address, uint64_t key, enum fi_datatype datatype,
                          enum fi_op op, void *context) {
    return apply_as(ep, (struct elements){parts, count}, NONE, NONE, target, address, key, datatype, op,
                    context, 0, ATOMIC);
}

static ssize_t plain_one(struct fid_ep *ep, const void *buffer, size_t count, void *desc, fi_addr_t target,
                         uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op,
                         void *context) {
    return plain_many(ep, &(struct fi_ioc){(void *)buffer, count}, NULL, 1, target, address, key, datatype,
                      op, context);
}

static ssize_t plain_message(struct fid_ep *ep, const struct fi_msg_atomic *message, uint64_t flags) {
    return apply(ep, message, NONE, NONE, transmit_flags(ep, flags), ATOMIC);
}

static ssize_t plain_inject(struct fid_ep *ep, const void *buffer, size_t count, fi_addr_t target,
                            uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op) {
    return apply_as(ep, (struct elements){&(struct fi_ioc){(void *)buffer, count}, 1}, NONE, NONE, target,
                    address, key, datatype, op, NULL, FI_INJECT, ATOMIC);
}

static ssize_t fetch_many(struct fid_ep *ep, const struct fi_ioc *parts, void **desc, size_t count,
                          struct fi_ioc *results, void **result_desc, size_t result_count, fi_addr_t target,
                          uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op,
                          void *context) {
    return apply_as(ep, (struct elements){parts, count}, NONE, (struct elements){results, result_count},
                    target, address, key, datatype, op, context, 0, FETCH_ATOMIC);
}

static ssize_t fetch_one(struct fid_ep *ep, const void *buffer, size_t count, void *desc, void *result,
                         void *result_desc, fi_addr_t target, uint64_t address, uint64_t key,
                         enum fi_datatype datatype, enum fi_op op, void *context) {
    return fetch_many(ep, &(struct fi_ioc){(void *)buffer, count}, NULL, 1, &(struct fi_ioc){result, count},
                      NULL, 1, target, address, key, datatype, op, context);
}

static ssize_t fetch_message(struct fid_ep *ep, const struct fi_msg_atomic *message, struct fi_ioc *results,
                             void **result_desc, size_t result_count, uint64_t flags) {
    return apply(ep, message, NONE, (struct elements){results, result_count}, transmit_flags(ep, flags),
                 FETCH_ATOMIC);
}

static ssize_t compare_many(struct fid_ep *ep, const struct fi_ioc *parts, void **desc, size_t count,
                            const struct fi_ioc *compares, void **compare_desc, size_t compare_count,
                            struct fi_ioc *results, void **result_desc, size_t result_count, fi_addr_t target,
                            uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op,
                            void *context) {
    return apply_as(ep, (struct elements){parts, count}, (struct elements){compares, compare_count},
                    (struct elements){results, result_count}, target, address, key, datatype, op, context, 0,
                    COMPARE_ATOMIC);
}

static ssize_t compare_one(struct fid_ep *ep, const void *buffer, size_t count, void *desc,
                           const void *compare, void *compare_desc, void *result, void *result_desc,
                           fi_addr_t target, uint64_t address, uint64_t key, enum fi_datatype datatype,
                           enum fi_op op, void *context) {
    return compare_many(ep, &(struct fi_ioc){(void *)buffer, count}, NULL, 1,
                        &(struct fi_ioc){(void *)compare, count}, NULL, 1, &(struct fi_ioc){result, count},
                        NULL, 1, target, address, key, datatype, op, context);
}

static ssize_t compare_message(struct fid_ep *ep, const struct fi_msg_atomic *message,
                               const struct fi_ioc *compares, void **compare_desc, size_t compare_count,
                               struct fi_ioc *results, void **result_desc, size_t result_count,
                               uint64_t flags) {
    return apply(ep, message, (struct elements){compares, compare_count},
                 (struct elements){results, result_count}, transmit_flags(ep, flags), COMPARE_ATOMIC);
}

/* Queries for the supported operations. */

/* Intel MPI is offered no atomics, and so sends accumulates as its own messages. Otherwise it would split an
 * accumulate that exceeds MAX_ATOMIC, allocate descriptors for one part only, and overrun its heap. */
static int most_elements(const struct port *port, enum action action, enum fi_datatype datatype,
                         enum fi_op op, size_t *count) {
    if (port && port->job.intel) return -FI_EOPNOTSUPP;
    size_t size = atomic_size(action, datatype, op);
    if (size) *count = MAX_ATOMIC / size;
    return size ? 0 : -FI_EOPNOTSUPP;
}

static int plain_valid(struct fid_ep *ep, enum fi_datatype datatype, enum fi_op op, size_t *count) {
    return most_elements(endpoint_of(ep)->port, ATOMIC, datatype, op, count);
}

static int fetch_valid(struct fid_ep *ep, enum fi_datatype datatype, enum fi_op op, size_t *count) {
    return most_elements(endpoint_of(ep)->port, FETCH_ATOMIC, datatype, op, count);
}

static int compare_valid(struct fid_ep *ep, enum fi_datatype datatype, enum fi_op op, size_t *count) {
    return most_elements(endpoint_of(ep)->port, COMPARE_ATOMIC, datatype, op, count);
}

int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                 struct fi_atomic_attr *attr, uint64_t flags) {
    if (flags & FI_TAGGED) return -FI_EOPNOTSUPP;
    if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
    enum action action = !flags ? ATOMIC : flags == FI_FETCH_ATOMIC ? FETCH_ATOMIC : COMPARE_ATOMIC;
    attr->size = atomic_size(action, datatype, op);
    return most_elements(((struct domain *)domain)->port, action, datatype, op, &attr->count);
}

struct fi_ops_atomic ATOMIC_CALLS = {.size = UP_TO(fi_ops_atomic, compwritevalid),
                                     .write = plain_one,
                                     .writev = plain_many,
                                     .writemsg = plain_message,
                                     .inject = plain_inject,
                                     .readwrite = fetch_one,
                                     .readwritev = fetch_many,
                                     .readwritemsg = fetch_message,
                                     .compwrite = compare_one,
                                     .compwritev = compare_many,
                                     .compwritemsg = compare_message,
                                     .writevalid = plain_valid,
                                     .readwritevalid = fetch_valid,
                                     .compwritevalid = compare_valid};
