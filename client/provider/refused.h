/* Calls that are not offered, for the slots of libfabric's tables. Each returns -FI_ENOSYS. */
#pragma once

#include "provider.h"

/* The `struct fi_ops` that every object has. */
#define BASE_CALLS(close, bind, control)                                                                     \
    { UP_TO(fi_ops, ops_open), close, bind, control, .ops_open = no_ops_open }

int no_bind(struct fid *fid, struct fid *other, uint64_t flags);
int no_control(struct fid *fid, int command, void *argument);
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);
int no_tx_context(struct fid_ep *ep, int index, struct fi_tx_attr *attr, struct fid_ep **tx, void *context);
int no_rx_context(struct fid_ep *ep, int index, struct fi_rx_attr *attr, struct fid_ep **rx, void *context);
ssize_t no_size_left(struct fid_ep *ep);

extern struct fi_ops_cm NAMING_CALLS; /* only fi_getname is offered */
extern struct fi_ops_collective COLLECTIVE_CALLS;
