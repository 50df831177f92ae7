/* The libfabric provider `nodefabric`: its objects, and what their files ask of each other.
 *
 * A domain has one lock for itself and all that is opened from it. Its endpoints share a *port*, which is one
 * endpoint of the client library, so that a thread can wait for all of them at once. A function that is given
 * a port or an operation needs the lock, unless it says otherwise. */
#pragma once

#include "base/lock.h"
#include "base/spin.h"
#include "control/attachment.h"
#include "job.h"
#include "wire.h"

#include <pthread.h>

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

/* The flags that a call may have. Any other is refused. */
#define PEER_LEVELS (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)
#define COMMON_FLAGS (FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | FI_INJECT_COMPLETE | PEER_LEVELS)
#define TRANSMIT_FLAGS (COMMON_FLAGS | FI_INJECT | FI_SEND)
#define RECEIVE_FLAGS (COMMON_FLAGS | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_RECV)
/* What an operation does. Each has one of these neighbouring bits, and an endpoint a counter for each. */
#define EVENTS (FI_READ | FI_WRITE | FI_RECV | FI_SEND | FI_REMOTE_READ | FI_REMOTE_WRITE)

enum {
    ADDRESS_SIZE = 56, /* bytes. NCCL's plug-in has no room for more */
    MAX_ADDRESS = 2 * MAX_NAME + 1,
    MAX_INJECT = 1024,
    MAX_GATHER = 4,
    QUEUE_SIZE = 1 << 19, /* each way: half of the library's limit */
    RECENT = 64,          /* polls in which a probing program peeks */
    EVENT_KINDS = 6,
    MR_BASIC = 1, /* FI_MR_BASIC, which newer headers lack */
    MR_SCALABLE = 2,
};

struct domain {
    struct fid_domain public;
    struct lock lock;
    struct port *port; /* while it has endpoints */
    struct link spare; /* operations */
    struct table regions;
    uint64_t last_key;
    bool basic_regions; /* we choose their keys, and they go by virtual addresses */
    enum library library;
    pthread_mutex_t opening; /* held, before the lock, while an endpoint opens or closes */
    int children, opened;
};

/* A descriptor for the program to sleep on. Both are -1 unless it has asked for one. */
struct wait_object {
    int poller, event;
    bool signalled;
    enum fi_wait_obj kind;
};

struct cq {
    struct fid_cq public;
    struct domain *domain;
    size_t entry_size;
    struct link completions;
    struct wait_object wait;
    int bindings;
    bool interrupted;
    char cause[MAX_CAUSE]; /* of the error that was read last */
};

struct counter {
    struct fid_cntr public;
    struct domain *domain;
    uint64_t value, errors;
    uint64_t seen_value, seen_errors; /* by the program */
    struct wait_object wait;
    int bindings;
};

struct av {
    struct fid_av public;
    struct domain *domain;
    struct peer {
        nf_contact *contact; /* the port's, from its first use */
        char *address;       /* node/name; NULL if the entry is free */
        int64_t number;      /* of the endpoint on that port */
        bool reopened;       /* a life of that name had ended before the first use, so this is a later one */
        bool mourned;        /* a receive from any source has failed for its death */
        bool sent_to;
    } * peers;
    size_t count, capacity, first_free;
    int bindings;
    struct link link; /* in the port's list, while it has contacts */
};

struct memory_region {
    struct fid_mr public;
    struct domain *domain;
    struct keyed key;
    uintptr_t start;
    uint64_t size, access;
    struct counter *counter; /* of remote writes */
    int64_t transfers;       /* that the library reads from it or writes to it */
};

struct operation;
typedef void step(struct port *port, struct operation *op);

/* One or more requests of the library, and then a completion. */
struct operation {
    struct link link; /* in the port's `pending`, an endpoint's `held`, a completion queue, or `spare` */
    struct fi_cq_tagged_entry entry;
    uint64_t flags;      /* the caller's, with FI_COMPLETION if success is to be reported */
    struct endpoint *ep; /* NULL if it is the provider's own */
    step *then;          /* takes it over when its request is done */
    int error;
    bool awaited;      /* it counts in the port's `awaited` */
    bool last;         /* in its multi-receive buffer */
    bool scatters;     /* its result comes to `copy`, and goes to several parts from there */
    bool peer_aborted; /* the peer has cancelled the send that this receive is for; see abort.c */
    const char *cause;
    size_t overflow;
    char *copy;                 /* of a payload, or other memory to free with it */
    struct nf_room room;        /* a receive's buffer, or the one that a reply fills */
    int64_t answer, answer_tag; /* the context and the tag of the reply or the receipt that ends it */
    int64_t pattern;            /* the context that an untagged receive, or a sink, was posted with */
    nf_request request;
};

struct direction {
    struct cq *cq;
    uint64_t flags; /* of the calls that take none */
    bool selective;
};

struct endpoint {
    struct fid_ep public;
    struct domain *domain;
    struct port *port;
    int64_t number;
    struct av *av;
    struct direction transmit, receive;
    uint64_t caps, counted; /* the EVENTS that have a counter */
    struct counter *counters[EVENT_KINDS];
    bool enabled;
    /* multi_receive.c */
    size_t min_multi_recv;
    struct link held; /* receives that wait for a multi-receive buffer to fill */
    struct buffer {
        struct buffer *next;
        const struct operation *op;
    } * filling;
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
    int64_t counted, thronged_until; /* when the runnable threads were last counted, and what came of it */
    bool posted;                     /* an operation has started since the program last took a completion */
};

/* A peer, or with none the port itself, and why it has gone. */
struct loss {
    nf_contact *peer;
    const char *cause;
};

struct port {
    struct domain *domain;
    nf_endpoint *library;
    nf_contact *self;
    struct job job;

    /* operation.c */
    struct link pending;
    nf_request *done, **done_end; /* that are yet to be taken over */
    int64_t awaited;              /* pending operations that the program may be waiting for */
    int64_t finished, reaped;
    /* progress.c and wait.c */
    struct idler idler;
    bool looped;    /* it has sent to itself since it last had nothing to do */
    bool echoing;   /* and now waits for the daemon to pass that on */
    bool listening; /* the program may sleep on a wait object */
    int64_t polls;  /* that found nothing */
    int guests;     /* threads that use the library without the lock */
    /* transmit.c, receive.c and receipt.c */
    int64_t injected;           /* copies that are pending */
    struct operation *youngest; /* of those */
    struct peek {
        struct nf_envelope envelope;
        int64_t ignore, since;
        int64_t finished, polls; /* the port's counts at the latest miss */
    } missed;                    /* what the program peeks for in vain, if nothing has finished since */
    int peek_error;
    int64_t receipts;
    /* initiator.c and target.c */
    int64_t last_id, accesses, served_in_a_row;
    /* fault.c */
    int64_t next_look;
    size_t next_peer;
    long mourned;          /* ranks */
    const char *complaint; /* the last cause that was printed */
    struct loss doom;      /* of the peek that misses */
    struct loss untold;    /* of sends that have no completion */
    int64_t untold_looks, untold_finished;
    bool told;   /* the program has had an error for some loss */
    bool asking; /* whether the peer that the program peeks for is still there */
    /* why.c */
    int64_t asked; /* when `why` asked, until a poll has noted its caller */
    struct {
        int64_t polls;
        double cpu, worked;
    } testified;
    /* port.c and endpoint.c */
    struct attachment attachment;
    pthread_t watcher;   /* hears the daemon */
    _Atomic bool failed; /* the daemon has gone, for `attachment.control.cause` */
    bool closing;
    int64_t lingering; /* operations that the closing endpoint waits for */
    struct link avs;
    int endpoint_count, next_number;
    struct endpoint *endpoints[MAX_ENDPOINTS];
    struct full_request inbox; /* the next request from an initiator */
};

static inline struct domain *enter(struct domain *domain) {
    lock_take(&domain->lock);
    return domain;
}
static inline void leave(struct domain *domain) { lock_give(&domain->lock); }
static inline struct endpoint *endpoint_of(struct fid_ep *ep) { return (struct endpoint *)ep; }
static inline struct operation *operation_of(struct link *link) {
    return container_of(link, struct operation, link);
}
static inline bool is_peeking(const struct port *port) {
    return port->missed.finished == port->finished && port->polls - port->missed.polls < RECENT;
}
static inline uint64_t with_completion(const struct direction *direction, uint64_t flags) {
    return direction->selective ? flags : flags | FI_COMPLETION;
}
/* Of a call that takes no flags. An inject has neither a completion nor the endpoint's defaults. */
static inline uint64_t default_flags(const struct direction *direction, uint64_t flags) {
    return flags & FI_INJECT ? flags : with_completion(direction, direction->flags | flags);
}
/* SIZE_MAX if the sum would wrap. */
static inline size_t total_size(const struct iovec *parts, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(size, parts[i].iov_len, &size)) return SIZE_MAX;
    return size;
}
static inline char *gather(char *to, const struct iovec *parts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (parts[i].iov_len) to = mempcpy(to, parts[i].iov_base, parts[i].iov_len);
    return to;
}

/* The size of a table of calls that ends with `last`. libfabric's own wrappers refuse the later ones. */
#define UP_TO(table, last) (offsetof(struct table, last) + sizeof(void (*)(void)))
#define BASE_CALLS(close, bind, control)                                                                     \
    { UP_TO(fi_ops, ops_open), close, bind, control, .ops_open = no_ops_open }

/* refused.c */
int no_bind(struct fid *fid, struct fid *other, uint64_t flags);
int no_control(struct fid *fid, int command, void *argument);
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);
int no_tx_context(struct fid_ep *ep, int index, struct fi_tx_attr *attr, struct fid_ep **tx, void *context);
int no_rx_context(struct fid_ep *ep, int index, struct fi_rx_attr *attr, struct fid_ep **rx, void *context);
ssize_t no_size_left(struct fid_ep *ep);
extern struct fi_ops_cm NAMING_CALLS;
extern struct fi_ops_collective COLLECTIVE_CALLS;

/* info.c and domain.c */
uint64_t caps_implied(uint64_t asked);
int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
void domain_count(struct domain *domain, int children);
/* Takes an object off its domain's count. Fails with -FI_EBUSY while anything is bound to it. */
int domain_release(struct domain *domain, const int *bindings);

/* address.c. `address_write` fills at most `room` bytes. `address_read` returns the number, or -1. */
extern const char ANY_ADDRESS[ADDRESS_SIZE];
bool address_is_plain(const char *text);
void address_write(const char *text, int64_t number, void *address, size_t room);
int64_t address_read(const void *address, char text[MAX_ADDRESS + 1]);
/* For a text that was read: puts a node's name in place of its digest. `control` starts out zeroed. */
bool address_resolve(char text[MAX_ADDRESS + 1], struct control *control);

/* av.c. `av_peer` needs the lock. It returns 0 or a negative error. */
int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context);
int av_meet(struct endpoint *ep, fi_addr_t address);
void av_forget_contacts(struct port *port);
static inline int av_peer(struct endpoint *ep, fi_addr_t address, struct peer **peer) {
    int error = address < ep->av->count && ep->av->peers[address].contact ? 0 : av_meet(ep, address);
    if (!error) *peer = &ep->av->peers[address];
    return error;
}

/* cq.c, counter.c and eq.c */
int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);
int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **counter,
                 void *context);
void counter_count(struct counter *counter, int error); /* with the lock */
int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context);
bool eq_is_empty(struct fid *eq);

/* wait.c */
int wait_open(struct wait_object *wait, enum fi_wait_obj kind);
void wait_close(struct wait_object *wait);
int wait_control(struct wait_object *wait, int command, void *argument);
int wait_attach(struct wait_object *wait, struct port *port);
void wait_signal(struct wait_object *wait);
void wait_reset(struct wait_object *wait);
int wait_try(struct fid_fabric *fabric, struct fid **fids, int count);
int64_t deadline_after(int milliseconds);
/* One turn of a blocking call, which has the lock. False once the deadline has passed. */
bool wait_turn(struct domain *domain, int64_t deadline);

/* endpoint.c */
int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context);
int endpoint_name(struct fid *fid, void *address, size_t *size);

/* port.c, with `opening` and without the lock. `name` is NULL for the rank's own. */
int port_open(struct domain *domain, const struct job *job, const char *name);
void port_close(struct port *port);

/* operation.c */
bool operation_restock(struct domain *domain);
/* If it is true, the next operation_new cannot fail. */
static inline bool operation_reserve(struct domain *domain) {
    return !list_empty(&domain->spare) || operation_restock(domain);
}
struct operation *operation_new(struct endpoint *ep, void *context, uint64_t flags);
/* One of the provider's own, with a `copy` of `size` bytes. Without memory, it fails the port. */
struct operation *operation_own_with(struct port *port, step *then, size_t size);
static inline struct operation *operation_own(struct port *port, step *then) {
    return operation_own_with(port, then, 0);
}
step operation_free;
/* `launch` is for a step, and `start` for a call of the program's: it also collects. */
void operation_launch(struct port *port, struct operation *op);
void operation_start(struct port *port, struct operation *op);
void operation_collect(struct port *port);
bool operation_poll(struct port *port, bool patient); /* nf_progress, and then it collects */
void operation_report(struct port *port, struct operation *op);
/* Sends a message that nobody awaits, from a copy if need be. */
void send_own(struct port *port, nf_contact *to, int64_t context, int64_t tag, const void *data,
              int64_t size);
/* Makes the request a receive of one of the provider's own messages. */
void expect_own(nf_request *request, nf_contact *from, int64_t context, int64_t tag, struct nf_room room);

/* progress.c */
void progress_note_send(struct port *port);
bool progress(struct port *port);
void progress_poll(struct port *port);                   /* it may let go of the lock meanwhile */
void progress_wait(struct port *port, int64_t deadline); /* this too */

/* fault.c */
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...); /* it needs no lock */
/* Gives the operation the error of its request, and says the cause. Returns whether there is one. */
bool fault_take(struct port *port, struct operation *op);
void fault_give(struct port *port, struct operation *op, struct loss loss);
void fault_refuse(struct port *port, struct operation *op, enum refusal refusal);
step fault_note; /* for a send that has no completion */
struct loss fault_foreseen(struct port *port, const struct peer *peer); /* a cause, if sending is futile */
void fault_look(struct port *port, int64_t now);                        /* once `next_look` has come */

/* transmit.c, receive.c and initiator.c take the lock themselves. */
ssize_t transmit(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);
ssize_t transmit_inject(struct endpoint *ep, struct iovec part, fi_addr_t to, uint64_t tag,
                        const uint64_t *data);
ssize_t receive(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);
void receive_again(struct operation *op, nf_contact *source, int64_t context); /* aims at its `room` */
void receive_sink(struct port *port, int64_t number); /* drops what comes for a closed endpoint */
void receive_unsink(struct port *port, int64_t number);

/* multi_receive.c */
bool multi_admit(struct endpoint *ep, struct operation *op); /* false if it is held, or has failed */
void multi_go_on(struct port *port, struct operation *op);   /* before a buffer's operation is reported */
void multi_drop(struct endpoint *ep);

/* receipt.c */
int64_t receipt_ask(struct port *port, struct operation *op, int64_t context, int64_t size); /* marks it */
void receipt_ping(struct port *port, const struct entry *message);
void receipt_pinged(struct port *port, nf_contact *from, const struct request *ping);
void receipt_give(struct port *port, const struct entry *message, enum refusal refusal);

/* initiator.c */
struct access {
    struct request head;
    struct iovec operands[2 * MAX_GATHER], results[MAX_GATHER];
    size_t operand_count, result_count;
    fi_addr_t target;
    void *context;
};
ssize_t initiate(struct endpoint *ep, struct access *access, uint64_t flags);
step sent_before_answer;
step initiator_drop;

/* abort.c */
struct operation *discard_own(struct port *port, nf_contact *from, int64_t context, int64_t id);
void abort_discard_if_queued(struct port *port, nf_contact *from, int64_t context, int64_t id);
void abort_pinged(struct port *port, nf_contact *from, int64_t context, int64_t id);

/* target.c */
void target_listen(struct port *port);
/* Carries out a request whose operands and result lie in this process. */
enum refusal target_apply(struct port *port, const struct request *request, const char *operands,
                          char *result);
/* Begins to end the long reads and writes of a region, or else of an endpoint. */
void target_abort(struct port *port, const struct memory_region *region, const struct endpoint *ep);

/* region.c */
extern struct fi_ops_mr REGISTRATION_CALLS;
enum refusal region_find(struct domain *domain, const struct request *request, uint64_t access,
                         struct memory_region **region, char **place);

/* atomic.c */
size_t atomic_size(enum action action, unsigned datatype, unsigned op); /* of an element; 0 if unsupported */
void atomic_apply(const struct request *request, char *target, const char *operands, char *result);

/* calls.c, rma_calls.c and atomic_calls.c */
extern struct fi_ops_msg UNTAGGED_CALLS;
extern struct fi_ops_tagged TAGGED_CALLS;
extern struct fi_ops_rma RMA_CALLS;
extern struct fi_ops_atomic ATOMIC_CALLS;
int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                 struct fi_atomic_attr *attr, uint64_t flags);

/* open_mpi.c */
void open_mpi_skip_sleep(const void *caller);
void open_mpi_truncated(struct port *port, const struct entry *message);

/* why.c */
void testify(struct port *port);     /* it takes the lock itself */
void note_caller(struct port *port); /* in a poll, if `asked` is set */
