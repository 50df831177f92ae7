/* libfabric's endpoint: a number on its domain's port, and the objects that are bound to it. */
#pragma once

#include "completion.h"

/* The transmit side or the receive side. */
struct direction {
    struct cq *cq;
    uint64_t flags; /* the defaults, for calls that take no flags */
    bool selective; /* FI_SELECTIVE_COMPLETION */
};

struct endpoint {
    struct fid_ep public;
    struct domain *domain;
    struct port *port;
    int64_t number;
    struct av *av;
    struct direction transmit, receive;
    uint64_t caps;
    uint64_t counted; /* the EVENTS that have a counter */
    struct counter *counters[EVENT_KINDS];
    bool enabled;
    /* For multi_receive.c: */
    size_t min_multi_recv;
    struct link held;                   /* receives that wait for a multi-receive buffer to be released */
    struct multi_buffer *multi_buffers; /* the multi-receive buffers that are posted */
};

static inline struct endpoint *endpoint_of(struct fid_ep *ep) { return (struct endpoint *)ep; }

static inline uint64_t with_completion(const struct direction *direction, uint64_t flags) {
    return direction->selective ? flags : flags | FI_COMPLETION;
}

/* The flags of a call that takes flags, such as fi_sendmsg. */
static inline uint64_t transmit_flags(struct fid_ep *ep, uint64_t flags) {
    return with_completion(&endpoint_of(ep)->transmit, flags);
}
static inline uint64_t receive_flags(struct fid_ep *ep, uint64_t flags) {
    return with_completion(&endpoint_of(ep)->receive, flags);
}

/* The flags of a call that takes none. An inject has neither a completion nor the endpoint's defaults. */
static inline uint64_t default_flags(const struct direction *direction, uint64_t flags) {
    return flags & FI_INJECT ? flags : with_completion(direction, direction->flags | flags);
}

/* Adds the capabilities that libfabric's rules imply to those that a program has asked for. It is in
 * info.c. */
uint64_t caps_implied(uint64_t asked);
int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context);
int endpoint_name(struct fid *fid, void *address, size_t *size);
