/* libfabric's read and write calls. Each checks its arguments, and passes a `struct access` to
 * initiator.c. */
#include "endpoint.h"
#include "one_sided.h"

static ssize_t read_or_write(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags,
                             uint64_t event) {
    if (flags & ~(TRANSMIT_FLAGS | event | FI_RMA)) return -FI_EBADFLAGS;
    size_t count = message->iov_count;
    if (count > IOV_LIMIT || message->rma_iov_count != 1) return -FI_EINVAL;
    bool writes = event == FI_WRITE;
    size_t size = total_size(message->msg_iov, count);
    if (size > message->rma_iov->len) return -FI_EINVAL;
    if (size > (writes && flags & FI_INJECT ? INJECT_SIZE : MAX_MESSAGE)) return -FI_EMSGSIZE;
    struct access access; /* not zeroed, for speed: the unused operands and results are never read */
    access.head = (struct request){.key = message->rma_iov->key,
                                   .address = message->rma_iov->addr,
                                   .size = size,
                                   .data = (uint32_t)message->data,
                                   .action = !writes               ? READ
                                             : size > MAX_OPERANDS ? LONG_WRITE
                                                                   : WRITE,
                                   .has_data = writes && flags & FI_REMOTE_CQ_DATA};
    for (size_t i = 0; i < count; i++) (writes ? access.operands : access.results)[i] = message->msg_iov[i];
    access.operand_count = writes ? count : 0;
    access.result_count = writes ? 0 : count;
    access.target = message->addr;
    access.context = message->context;
    return initiate(endpoint_of(ep), &access, (flags & ~FI_SEND) | event | FI_RMA);
}

static ssize_t read_or_write_as(struct fid_ep *ep, const struct iovec *parts, size_t count, fi_addr_t target,
                                uint64_t address, uint64_t key, uint64_t data, void *context,
                                uint64_t flags) {
    struct fi_rma_iov range = {address, SIZE_MAX, key};
    struct fi_msg_rma message = {parts, NULL, count, target, &range, 1, context, data};
    return read_or_write(ep, &message, default_flags(&endpoint_of(ep)->transmit, flags),
                         flags & (FI_READ | FI_WRITE));
}

static ssize_t rma_read(struct fid_ep *ep, void *buffer, size_t size, void *desc, fi_addr_t target,
                        uint64_t address, uint64_t key, void *context) {
    return read_or_write_as(ep, &(struct iovec){buffer, size}, 1, target, address, key, 0, context, FI_READ);
}

static ssize_t rma_readv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                         fi_addr_t target, uint64_t address, uint64_t key, void *context) {
    return read_or_write_as(ep, parts, count, target, address, key, 0, context, FI_READ);
}

static ssize_t rma_readmsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return read_or_write(ep, message, transmit_flags(ep, flags), FI_READ);
}

static ssize_t rma_write(struct fid_ep *ep, const void *buffer, size_t size, void *desc, fi_addr_t target,
                         uint64_t address, uint64_t key, void *context) {
    return read_or_write_as(ep, &(struct iovec){(void *)buffer, size}, 1, target, address, key, 0, context,
                            FI_WRITE);
}

static ssize_t rma_writev(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                          fi_addr_t target, uint64_t address, uint64_t key, void *context) {
    return read_or_write_as(ep, parts, count, target, address, key, 0, context, FI_WRITE);
}

static ssize_t rma_writemsg(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return read_or_write(ep, message, transmit_flags(ep, flags), FI_WRITE);
}

static ssize_t rma_inject(struct fid_ep *ep, const void *buffer, size_t size, fi_addr_t target,
                          uint64_t address, uint64_t key) {
    return read_or_write_as(ep, &(struct iovec){(void *)buffer, size}, 1, target, address, key, 0, NULL,
                            FI_WRITE | FI_INJECT);
}

static ssize_t rma_writedata(struct fid_ep *ep, const void *buffer, size_t size, void *desc, uint64_t data,
                             fi_addr_t target, uint64_t address, uint64_t key, void *context) {
    return read_or_write_as(ep, &(struct iovec){(void *)buffer, size}, 1, target, address, key, data, context,
                            FI_WRITE | FI_REMOTE_CQ_DATA);
}

static ssize_t rma_injectdata(struct fid_ep *ep, const void *buffer, size_t size, uint64_t data,
                              fi_addr_t target, uint64_t address, uint64_t key) {
    return read_or_write_as(ep, &(struct iovec){(void *)buffer, size}, 1, target, address, key, data, NULL,
                            FI_WRITE | FI_INJECT | FI_REMOTE_CQ_DATA);
}

struct fi_ops_rma RMA_CALLS = {UP_TO(fi_ops_rma, injectdata),
                               rma_read,
                               rma_readv,
                               rma_readmsg,
                               rma_write,
                               rma_writev,
                               rma_writemsg,
                               rma_inject,
                               rma_writedata,
                               .injectdata = rma_injectdata};
