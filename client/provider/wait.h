/* Wait objects, and the blocking calls of queues and counters. */
#pragma once

#include "domain.h"

struct wait_object {
    int poller, event; /* an epoll set and an eventfd in it. Both are -1 unless `kind` is FI_WAIT_FD */
    bool signalled;
    enum fi_wait_obj kind;
};

int wait_open(struct wait_object *wait, enum fi_wait_obj kind);
void wait_close(struct wait_object *wait);
int wait_control(struct wait_object *wait, int command, void *argument);
/* Adds the port's doorbell to the epoll set. */
int wait_attach(struct wait_object *wait, struct port *port);
void wait_signal(struct wait_object *wait);
void wait_reset(struct wait_object *wait);
/* Implements fi_trywait. */
int wait_try(struct fid_fabric *fabric, struct fid **fids, int count);

/* A negative time-out means never. */
int64_t deadline_after(int milliseconds);
/* One iteration of a blocking call's loop. Needs the lock, and releases it while it waits. Returns false once
 * the deadline has passed. */
bool wait_turn(struct domain *domain, int64_t deadline);
