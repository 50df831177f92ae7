/* libfabric's eighteen send and receive calls. Each is reduced to the general form, a `fi_msg_tagged`. */
#include "endpoint.h"
#include "messages.h"

static ssize_t send_as(struct fid_ep *fid, const struct iovec *parts, size_t count, fi_addr_t to,
                       uint64_t tag, uint64_t data, void *context, uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    struct fi_msg_tagged message = {parts, NULL, count, to, tag, 0, context, data};
    flags = default_flags(&ep->transmit, flags);
    /* MPICH makes FI_DELIVERY_COMPLETE the endpoint's default, but needs it only for RMA. Honouring it would
     * cost every send a round trip. */
    if (ep->domain->library == MPICH) flags &= ~FI_DELIVERY_COMPLETE;
    return transmit(ep, &message, flags);
}

static ssize_t receive_as(struct fid_ep *fid, const struct iovec *parts, size_t count, fi_addr_t from,
                          uint64_t tag, uint64_t ignore, void *context, uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    struct fi_msg_tagged message = {parts, NULL, count, from, tag, ignore, context, 0};
    return receive(ep, &message, default_flags(&ep->receive, flags));
}

static struct fi_msg_tagged as_tagged(const struct fi_msg *message) {
    return (struct fi_msg_tagged){message->msg_iov, NULL,         message->iov_count, message->addr, 0, 0,
                                  message->context, message->data};
}

static ssize_t tagged_recv(struct fid_ep *ep, void *buffer, size_t size, void *desc, fi_addr_t from,
                           uint64_t tag, uint64_t ignore, void *context) {
    return receive_as(ep, &(struct iovec){buffer, size}, 1, from, tag, ignore, context, FI_TAGGED);
}

static ssize_t tagged_recvv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                            fi_addr_t from, uint64_t tag, uint64_t ignore, void *context) {
    return receive_as(ep, parts, count, from, tag, ignore, context, FI_TAGGED);
}

static ssize_t tagged_recvmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return receive(endpoint_of(ep), message, receive_flags(ep, flags | FI_TAGGED));
}

static ssize_t tagged_send(struct fid_ep *ep, const void *buffer, size_t size, void *desc, fi_addr_t to,
                           uint64_t tag, void *context) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, tag, 0, context, FI_TAGGED);
}

static ssize_t tagged_sendv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                            fi_addr_t to, uint64_t tag, void *context) {
    return send_as(ep, parts, count, to, tag, 0, context, FI_TAGGED);
}

static ssize_t tagged_sendmsg(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
    return transmit(endpoint_of(ep), message, transmit_flags(ep, flags | FI_TAGGED));
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *buffer, size_t size, fi_addr_t to, uint64_t tag) {
    return transmit_inject(endpoint_of(ep), (struct iovec){(void *)buffer, size}, to, tag, NULL);
}

static ssize_t tagged_senddata(struct fid_ep *ep, const void *buffer, size_t size, void *desc, uint64_t data,
                               fi_addr_t to, uint64_t tag, void *context) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, tag, data, context,
                   FI_TAGGED | FI_REMOTE_CQ_DATA);
}

static ssize_t tagged_injectdata(struct fid_ep *ep, const void *buffer, size_t size, uint64_t data,
                                 fi_addr_t to, uint64_t tag) {
    return transmit_inject(endpoint_of(ep), (struct iovec){(void *)buffer, size}, to, tag, &data);
}

struct fi_ops_tagged TAGGED_CALLS = {sizeof TAGGED_CALLS, tagged_recv,      tagged_recvv,   tagged_recvmsg,
                                     tagged_send,         tagged_sendv,     tagged_sendmsg, tagged_inject,
                                     tagged_senddata,     tagged_injectdata};

static ssize_t plain_recv(struct fid_ep *ep, void *buffer, size_t size, void *desc, fi_addr_t from,
                          void *context) {
    return receive_as(ep, &(struct iovec){buffer, size}, 1, from, 0, 0, context, FI_MSG);
}

static ssize_t plain_recvv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                           fi_addr_t from, void *context) {
    return receive_as(ep, parts, count, from, 0, 0, context, FI_MSG);
}

static ssize_t plain_recvmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    struct fi_msg_tagged general = as_tagged(message);
    return receive(endpoint_of(ep), &general, receive_flags(ep, flags | FI_MSG));
}

static ssize_t plain_send(struct fid_ep *ep, const void *buffer, size_t size, void *desc, fi_addr_t to,
                          void *context) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, 0, 0, context, FI_MSG);
}

static ssize_t plain_sendv(struct fid_ep *ep, const struct iovec *parts, void **desc, size_t count,
                           fi_addr_t to, void *context) {
    return send_as(ep, parts, count, to, 0, 0, context, FI_MSG);
}

static ssize_t plain_sendmsg(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    struct fi_msg_tagged general = as_tagged(message);
    return transmit(endpoint_of(ep), &general, transmit_flags(ep, flags | FI_MSG));
}

static ssize_t plain_inject(struct fid_ep *ep, const void *buffer, size_t size, fi_addr_t to) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, 0, 0, NULL, FI_MSG | FI_INJECT);
}

static ssize_t plain_senddata(struct fid_ep *ep, const void *buffer, size_t size, void *desc, uint64_t data,
                              fi_addr_t to, void *context) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, 0, data, context,
                   FI_MSG | FI_REMOTE_CQ_DATA);
}

static ssize_t plain_injectdata(struct fid_ep *ep, const void *buffer, size_t size, uint64_t data,
                                fi_addr_t to) {
    return send_as(ep, &(struct iovec){(void *)buffer, size}, 1, to, 0, data, NULL,
                   FI_MSG | FI_INJECT | FI_REMOTE_CQ_DATA);
}

struct fi_ops_msg UNTAGGED_CALLS = {
    sizeof UNTAGGED_CALLS, plain_recv,    plain_recvv,  plain_recvmsg,  plain_send,
    plain_sendv,           plain_sendmsg, plain_inject, plain_senddata, plain_injectdata};
