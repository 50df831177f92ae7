/* The libfabric provider `nodefabric`: its objects, and what their files ask of each other.
 *
 * A domain has at most one endpoint, and one lock for itself and all that is opened from it. */
#pragma once

#include "attachment.h"
#include "job.h"
#include "spin.h"

#include <pthread.h>
#include <stdatomic.h>

#undef container_of /* libfabric has its own */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter" /* libfabric fixes the signatures */

#define PROVIDER_NAME "nodefabric"
#define MAX_MESSAGE (UINT64_C(1) << 40)

enum {
    ADDRESS_SIZE = 64, /* bytes. MPICH and Open MPI have no room for more */
    MAX_ADDRESS = 83,  /* characters of node/name that those can hold */
    MAX_INJECT = 1024,
    MAX_GATHER = 4,
    QUEUE_SIZE = 1 << 19, /* each way: half of the library's limit */
    RECENT = 64,          /* polls in which a probing program peeks */
};

/* An envelope's tag has the low 63 bits of libfabric's. Its context has the rest. */
#define CONTEXT_DATA INT64_C(0xFFFFFFFF)
#define CONTEXT_HAS_DATA (INT64_C(1) << 32)
#define CONTEXT_TOP_BIT (INT64_C(1) << 33)
#define CONTEXT_UNTAGGED (INT64_C(1) << 34)
#define CONTEXT_TAGGED (INT64_C(1) << 35)

static inline uint64_t whole_tag(int64_t context, int64_t tag) {
    return (uint64_t)tag | (context & CONTEXT_TOP_BIT ? UINT64_C(1) << 63 : 0);
}

struct domain {
    struct fid_domain public;
    pthread_mutex_t lock;
    struct endpoint *endpoint;
    struct link spare; /* operations */
    int children;
};

/* A request, and then its completion. */
struct operation {
    struct link link; /* in the endpoint's `pending`, a completion queue, or `spare` */
    struct fi_cq_tagged_entry entry;
    uint64_t flags; /* the caller's, with FI_COMPLETION if success is to be reported */
    int error;
    bool last; /* in its multi-receive buffer */
    const char *cause;
    size_t overflow;
    char *copy; /* of a payload that was injected or gathered */
    nf_request request;
};

struct cq {
    struct fid_cq public;
    struct domain *domain;
    size_t entry_size;
    struct link completions;
    _Atomic bool signalled;
};

struct av {
    struct fid_av public;
    struct domain *domain;
    struct peer {
        nf_contact *contact; /* the endpoint's, from its first use */
        char address[MAX_ADDRESS + 1];
    } * peers;
    size_t count, capacity;
};

struct direction {
    struct cq *cq;
    uint64_t flags; /* of the calls that take none */
    bool selective;
};

struct idler {
    struct usage usage;    /* of the polling thread, */
    int64_t used_at;       /* after that many empty polls */
    int64_t empty, next;   /* polls since anything happened, and at which of them to read the clock */
    int64_t began, looked; /* when it was first read in those, and last */
    int64_t stride;        /* polls since then */
    int64_t working_until; /* its polls are taken for tests amid work */
    const void *waits_at;  /* the stack's depth in the last wait that slept until its answer came */
    int trust;
    bool posted; /* an operation has started since the program last took a completion */
};

struct endpoint {
    struct fid_ep public;
    struct domain *domain;
    struct av *av;
    struct direction transmit, receive;
    bool enabled, directed;
    size_t min_multi_recv;
    struct attachment attachment;
    pthread_t watcher;   /* hears the daemon */
    _Atomic bool failed; /* the daemon has gone, for `attachment.control.cause` */
    struct job job;
    nf_contact *self;

    /* operation.c */
    struct link pending;
    int64_t awaited; /* how many of those are not multi-receive buffers */
    int64_t finished, reaped;
    /* fault.c */
    int fault;             /* an error that is yet to be returned */
    const char *complaint; /* the last cause that was printed */
    int64_t next_look;
    size_t next_peer;
    bool asking; /* whether the peer that the program peeks for is still there */
    /* transmit.c and receive.c */
    int64_t injected;           /* copies that are pending */
    struct operation *youngest; /* of those */
    struct peek {
        struct nf_envelope envelope;
        int64_t ignore, since;
        int64_t finished, polls; /* the endpoint's counts at the latest miss */
    } missed;                    /* what the program peeks for in vain, if nothing has finished since */
    /* progress.c */
    struct idler idler;
    bool looped;   /* it has sent to itself since it last had nothing to do */
    int64_t polls; /* that found nothing */
    /* why.c */
    struct {
        int64_t polls;
        double cpu, worked;
    } testified;
};

static inline struct domain *enter(struct domain *domain) {
    pthread_mutex_lock(&domain->lock);
    return domain;
}
static inline void leave(struct domain *domain) { pthread_mutex_unlock(&domain->lock); }
static inline struct endpoint *endpoint_of(struct fid_ep *ep) { return (struct endpoint *)ep; }
static inline struct operation *operation_of(struct link *link) {
    return container_of(link, struct operation, link);
}
static inline bool is_peeking(const struct endpoint *ep) {
    return ep->missed.finished == ep->finished && ep->polls - ep->missed.polls < RECENT;
}

/* domain.c */
int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
void domain_count(struct domain *domain, int children);
int no_bind(struct fid *fid, struct fid *other, uint64_t flags);
int no_control(struct fid *fid, int command, void *argument);
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);
int free_object(struct fid *fid);
/* The operations of an object that can only be closed. */
#define ONLY_CLOSE(function)                                                                                 \
    { sizeof(struct fi_ops), function, no_bind, no_control, .ops_open = no_ops_open }

/* inert.c */
int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context);
int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **counter,
                 void *context);
extern struct fi_ops_mr REGISTRATION;

/* address.c. `address_write` fills at most `room` bytes. */
void address_write(const char *text, void *address, size_t room);
void address_read(const void *address, char text[MAX_ADDRESS + 1]);

/* av.c. `av_contact` needs the lock, and returns 0 or a negative error. */
int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context);
int av_contact(struct endpoint *ep, fi_addr_t address, nf_contact **contact);

/* cq.c */
int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);

/* endpoint.c */
int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context);

/* fault.c. All but the first need the lock. `lost` is the peer, or NULL if the endpoint has failed. */
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);
void fault_explain(struct endpoint *ep, nf_contact *lost, const char *cause);
void fault_raise(struct endpoint *ep, nf_contact *lost, const char *cause);
int fault_take(struct endpoint *ep);               /* 0 or a negative error */
void fault_look(struct endpoint *ep, int64_t now); /* while idle, once `next_look` has come */

/* transmit.c and receive.c */
ssize_t transmit(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);
ssize_t receive(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);
/* Fills in the entry. Returns the operation that is to go on in its buffer, if any. */
struct operation *receive_conclude(struct endpoint *ep, struct operation *op);

/* calls.c */
extern struct fi_ops_msg UNTAGGED_CALLS;
extern struct fi_ops_tagged TAGGED_CALLS;

/* operation.c and progress.c, with the lock */
struct operation *operation_new(struct domain *domain, void *context, uint64_t flags);
void operation_free(struct domain *domain, struct operation *op);
void operation_start(struct endpoint *ep, struct operation *op);
void operation_report(struct endpoint *ep, struct operation *op);
void operation_collect(struct endpoint *ep);
void progress_note_send(struct endpoint *ep);
bool progress(struct endpoint *ep);
void progress_idle(struct endpoint *ep);                   /* it lets go of the lock meanwhile */
void progress_wait(struct endpoint *ep, int64_t deadline); /* this too */

/* why.c */
void testify(struct endpoint *ep);
