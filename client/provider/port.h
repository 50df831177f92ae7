/* The port: the one endpoint of the client library that a domain's libfabric endpoints share. */
#pragma once

#include "control/attachment.h"
#include "fault.h"
#include "progress.h"
#include "why.h"

enum { PEEKING_POLLS = 64 }; /* a peek within this many polls means that the program is in a probe */

/* The latest peek that found no message. */
struct missed_peek {
    struct nf_envelope envelope;
    int64_t ignore;
    int64_t since;           /* when peeks for this source and tag began to miss */
    int64_t finished, polls; /* the port's counts at the latest miss */
};

struct port {
    struct domain *domain;
    nf_endpoint *library;
    nf_contact *self;
    struct job job;

    /* For operation.c: */
    struct link pending;          /* operations that are launched and not yet collected */
    nf_request *done, **done_end; /* requests whose continuations have yet to run */
    int64_t awaited;              /* pending operations that the program may be waiting for */
    int64_t finished;             /* operations that were ever reported */
    int64_t reaped;               /* requests that the client library has ever handed back */

    /* For progress.c and wait.c: */
    struct poll_history history;
    bool sent_to_self;  /* the port has sent to itself since the last empty poll */
    bool syncing;       /* a poll is waiting for the daemon to deliver those messages */
    bool listening;     /* the program may be asleep on a wait object */
    int64_t polls;      /* all polls that have found nothing */
    int unlocked_users; /* threads that are in the client library without the domain's lock */

    /* For transmit.c, receive.c and receipt.c: */
    int64_t injected;                /* pending injects, each with a copy of its payload */
    struct operation *last_injected; /* the newest of those, while it is pending */
    struct missed_peek missed;
    int peek_error;   /* the error that the current peek's call is to return */
    int64_t receipts; /* how many receipts this port has ever asked for */

    /* For initiator.c and target.c: */
    int64_t last_id;
    int64_t accesses;        /* reads, writes and atomics that wait for their replies */
    int64_t served_in_a_row; /* requests that the current operation_collect has served */

    struct faults faults;
    struct why why;

    /* For port.c and endpoint.c: */
    struct attachment attachment;
    pthread_t watcher;   /* reads the control socket */
    _Atomic bool failed; /* the daemon has gone, and `attachment.control.cause` says how */
    bool closing;
    int64_t lingering; /* operations that must end before the closing endpoint is freed */
    struct link avs;   /* the address vectors that hold contacts of this port */
    int endpoint_count, next_number;
    struct endpoint *endpoints[MAX_ENDPOINTS];
    struct full_request inbox; /* the buffer for the next request from an initiator */
};

/* Whether a peek has missed, and no operation has finished since. */
static inline bool has_missed_peek(const struct port *port) {
    return port->missed.finished == port->finished;
}

static inline bool is_peeking(const struct port *port) {
    return has_missed_peek(port) && port->polls - port->missed.polls < PEEKING_POLLS;
}

/* Call these with the domain's `opening` mutex, and without its lock. If `name` is NULL, the port is named
 * after its job and rank. */
int port_open(struct domain *domain, const struct job *job, const char *name);
void port_close(struct port *port);
