/* The client library: one endpoint's rings, matching, requests, transfers, waiting and background progress.
 *
 * It is private to the project. Any thread may call any function but nf_destroy. Times are microseconds on
 * CLOCK_MONOTONIC. Contacts last until nf_forget, and other strings as long as the endpoint.
 *
 * Each folder is a layer, and uses only the layers before it: base, state, direct_ring and direct_link,
 * protocol, progress, endpoint. This header is the interface of the last. control/ talks to the daemon's
 * control socket, and uses only base and this header. */
#pragma once

#include "base/match.h"

#define NF_NEVER (INT64_C(1) << 62)

typedef struct nf_endpoint nf_endpoint;

/* An address. Each opening of an endpoint at that address is a new *life*. */
typedef struct nf_contact {
    const char *address;
    void *user;
    /* Set this before the first use if the address is known to have been open. Requests then fail at once if
     * no endpoint has the address, and do not wait for one to open. */
    bool has_lived;
    _Atomic bool died; /* the latest of its lives that has ended was never closed */
} nf_contact;

enum nf_kind {
    NF_SEND,
    NF_RECEIVE,
    NF_PROBE,
    NF_CLAIM,      /* a probe that takes its message out of the queue, for a later receive */
    NF_REACH,      /* done when the peer has a life */
    NF_WATCH,      /* done when that life ends */
    NF_FLUSH,      /* done when every earlier send is at its receiver's node */
    NF_SYNC,       /* done when the daemon has obeyed every earlier record */
    NF_CLOSE,      /* cancels receives and ends the life; done when all other requests are */
    NF_CUSTOM,     /* done when the caller cancels it */
    NF_COLLECTIVE, /* runs a schedule */
    /* Says that no receive will come for a lower tag in its context, so such messages are discarded. Done at
     * once. */
    NF_RETIRE,
    /* Waits until the payload of an unexpected message is here, or will never come, so that the caller can
     * confirm its delivery. It picks the earliest message with exactly this envelope, and marks it by
     * clearing the bits of its context that are set in `capacity`. Cancelled at once if there is no such
     * message. */
    NF_ARRIVAL,
};

/* docs/internals/states.md has the table. */
enum nf_state {
    NF_NEW,
    NF_UNBOUND,   /* waits for its peer to have a life */
    NF_QUEUED,    /* waits for room in the ring, or for the sends before it to get there */
    NF_ANNOUNCED, /* its record is out, and nothing has answered */
    NF_EXPOSED,   /* a send that its receiver will read from our memory */
    NF_POSTED,    /* waits for a message */
    NF_TENTATIVE, /* matched, but its sender can still take the message back unnoticed */
    /* Its message is whole, but would go to an earlier, tentative receive if that lost its own message. */
    NF_HELD,
    NF_MOVING,     /* matched for good */
    NF_SETTLING,   /* a send whose last record is not yet in the ring */
    NF_CANCELLING, /* the daemon may be using its buffer, and has yet to answer */
    NF_DONE,
};

enum nf_status {
    NF_OK,
    NF_CANCELLED,
    NF_LOST,      /* the peer or its message is lost, for `reason` */
    NF_DISCARDED, /* not sent, since earlier sends to the peer may not have arrived, for `reason` */
    NF_TRUNCATED,
    NF_LIMIT,     /* `reason` says which */
    NF_NO_MEMORY, /* no message is lost, so the caller may try again */
    NF_FAILED,    /* the endpoint is closed or has failed; `reason` is set if the library found the cause */
};

enum nf_flags {
    NF_SYNCHRONOUS = 1, /* send: not done before it is matched */
    NF_TIMED = 2,       /* send: may be abandoned in mid-transfer, and must then leave no trace */
    NF_IMMEDIATE = 4,   /* probe or claim: cancelled at once if no message fits */
    NF_ALLOCATE = 8,    /* receive: sets `buffer` to memory from malloc, which is the caller's to free */
    NF_ABORT = 16,      /* close: take back the sends that have not returned */
    NF_GATHER = 32,     /* send of over `eager_limit`: `buffer` is an nf_parts of `capacity` bytes in all */
    /* receive: if it is truncated, it keeps its message as a claim does, and can be put back */
    NF_KEEP = 64,
};

struct nf_parts {
    int64_t count;
    struct nf_part {
        const char *base;
        int64_t start, end; /* its offsets in the message */
    } part[];
};

/* right[i] = left[i] op right[i], over `size` bytes. */
typedef void nf_reducer(const char *left, char *right, int64_t size);

enum nf_action { NF_DO_SEND, NF_DO_RECEIVE, NF_DO_WAIT, NF_DO_COPY, NF_DO_REDUCE, NF_DO_NOTE, NF_DO_EXPECT };

/* A step's `from` and `to` have a buffer's number in their high bits, and an offset in these low bits. Buffer
 * 0 is the schedule's scratch memory. */
enum { NF_OFFSET_BITS = 44 };

/* Sends and receives are *transfers*, numbered as they start. Ranks compare their sizes by *notices*:
 * NF_DO_NOTE writes a notice of the size in `transfer`, and NF_DO_EXPECT checks that another rank's notice
 * has the same. */
struct nf_step {
    enum nf_action action;
    nf_contact *peer;
    int64_t transfer, size, from, to;
};

/* One rank's part in a collective. It waits for each transfer. A message or a notice of the wrong size ends
 * it with NF_TRUNCATED. */
struct nf_schedule {
    const struct nf_step *steps;
    int64_t count, transfers, buffers, scratch;
    nf_reducer *reduce;
};

/* The caller zeroes a request, fills in the first group of fields, and keeps the request and its buffer until
 * nf_reap returns it. The second group is the result. */
typedef struct nf_request {
    enum nf_kind kind;
    unsigned flags;
    char *buffer;
    int64_t capacity;
    struct message *message;            /* what a claim holds; move it to the receive that takes it */
    const struct nf_schedule *schedule; /* a collective's `buffer` is an array of its buffers, from 1 */
    void *user;
    struct entry envelope; /* the peer, context, tag and ignore mask; at the end, those of the message */

    enum nf_status status;
    const char *reason;
    int64_t size, since;
    struct nf_request *next; /* in the batch that nf_reap returns */

    /* The library's own. */
    enum nf_state state;
    struct life *life; /* the peer's life, until the request is done */
    int64_t handle;    /* the handle of that life, from then on */
    struct run *run;   /* of a collective, and of its transfers */
    struct link pending, waiting;
    struct keyed id;
    /* For a send, the bytes supplied. For a flush or a close, the sends that it waits for. For a request that
     * is unbound or exposed, a deadline. For a finished receive, its message's order. */
    int64_t progress;
    /* For a send that was offered on a direct link: its id there, how many of its chunks are unacknowledged,
     * and the offset from which the daemon has taken the transfer over. */
    int64_t offer, flights, base;
} nf_request;

/* `own` is the program's doorbell and `thread` the background thread's. They are the ends of one socket pair:
 * a write to `own` wakes the thread, and a write to `thread` wakes the program. `daemon` is the daemon's
 * doorbell. Any of them may be -1. */
struct nf_config {
    void *arena;
    int64_t arena_size, eager_limit, connect_timeout, spin;
    int own, daemon, thread;
    int notify;           /* an eventfd, written when the background thread has left requests to reap */
    const int64_t *clock; /* a simulator's clock, and then no background thread runs; or NULL */
    void *pool;           /* for direct rings; or NULL */
    int64_t pool_size;
    int64_t direct_after; /* how many sends to a life precede asking for a direct ring; or 0 */
    int lender;           /* a socket by which the daemon lends links; or -1 */
    int64_t link_after;   /* the same as `direct_after`, for links */
};

struct nf_info {
    enum nf_state state;
    nf_contact *peer; /* also of a wildcard receive, once it is matched */
    int64_t life;     /* the handle of the life that it is bound to, or 0 */
    bool absent, over_budget;
};

/* What a collective still waits for. */
struct nf_transfer {
    enum nf_kind kind;
    int64_t size;
    struct nf_info info;
};

struct nf_envelope {
    nf_contact *source;
    int64_t context, tag, size;
};

struct nf_room {
    char *buffer;
    int64_t capacity;
    unsigned flags;
};

/* What a caller whose polls find nothing may be doing. */
enum nf_idleness {
    NF_TESTING,           /* it may have work between its polls, so it must not sleep */
    NF_WAITING_ELSEWHERE, /* it only waits, but expects nothing from us */
    NF_AWAITING,          /* it only waits, and for us */
    NF_DISPLACED,         /* it only waits, and yields to so many others that they should all sleep */
};

#pragma GCC visibility push(default)

/* NULL, with errno set. The arena and the descriptors stay the caller's. */
nf_endpoint *nf_open(const struct nf_config *config);
/* Finish every request with NF_FAILED, and refuse new ones. */
void nf_fail(nf_endpoint *ep);
/* nf_fail, and then wait until no thread uses the descriptors. */
void nf_stop(nf_endpoint *ep);
void nf_destroy(nf_endpoint *ep);
/* From now on the background thread calls `serve(owner)` in place of writing to `notify`, without the
 * library's lock. So the caller can answer its peers while the program computes. */
void nf_serve_with(nf_endpoint *ep, void (*serve)(void *), void *owner);

/* `address` is a valid node/name. NULL without memory. */
nf_contact *nf_contact_at(nf_endpoint *ep, const char *address);
/* Free the contacts that have no life and no use, except for the latest few thousand, if `let_go` agrees. It
 * must refuse a contact that a reaped request still names. Returns false if there are requests to reap
 * first. */
bool nf_forget(nf_endpoint *ep, bool (*let_go)(nf_contact *, void *), void *argument);
/* Buffers in a region are read and written in place. A size of 0 gives the region back. Returns false without
 * memory. */
bool nf_region(nf_endpoint *ep, int64_t number, void *base, int64_t size);

/* The calls that send, receive or poll may sleep for up to 1 ms, so that a daemon on this core can forward an
 * answer. endpoint/forwarding.c says why. */

/* Send with no request, if that can be done at once. Returns 0 if it cannot, 1 if the message is sent, and 2
 * if there are also requests to reap. */
int nf_inject(nf_endpoint *ep, nf_contact *to, int64_t context, int64_t tag, const void *data, int64_t size);
/* Receive with no request, if the next record is the message. `envelope` is the pattern, with -1 for any tag,
 * and becomes the message's envelope. With NF_ALLOCATE, a message that exceeds the room gets a new `buffer`.
 * Without NF_IMMEDIATE the call may wait a few microseconds. Returns 1 if it has the message; 0 if there is
 * no record, so that nf_spin and another try may succeed; or -1 if the caller must start a request. */
int nf_take(nf_endpoint *ep, struct nf_envelope *envelope, struct nf_room *room);
/* Returns true if the request is done already, and then nf_reap will not return it. */
bool nf_start(nf_endpoint *ep, nf_request *request);
/* Cancel a request unless it is matched. The outcome is known once its state is not NF_CANCELLING. With
 * `abandon`, a matched request lets go of its buffer too, and is done soon: a receive's message is queued
 * again, and a send's message arrives whole or not at all. */
void nf_cancel(nf_endpoint *ep, nf_request *request, bool abandon);
/* The program will never see this reaped request, so queue the message of a receive or a claim again, or the
 * report of an NF_DISCARDED. Returns false without memory. */
bool nf_put_back(nf_endpoint *ep, nf_request *request);
/* The requests that are done, oldest first. `count` is set to how many there have ever been. */
nf_request *nf_reap(nf_endpoint *ep, int64_t *count);

/* Operations and types have NumPy's names, such as "max" and "f8". NULL for a rare pair. */
nf_reducer *nf_reducer_for(const char *operation, const char *type);

/* These return 1 if they found work, 0 if not, and -1 if a message waits in the ring for want of memory. */
int nf_poll(nf_endpoint *ep);
/* nf_poll and nf_reap at once. It sets `batch` and `count` only if requests are done. For a caller that is
 * `patient`, it may first wait a few microseconds for a neighbour's answer. */
int nf_progress(nf_endpoint *ep, bool patient, nf_request **batch, int64_t *count);
/* Until more than `count` requests are done, or `deadline`. It also returns for signals, and now and then. */
int nf_wait(nf_endpoint *ep, int64_t count, int64_t deadline);

/* For a caller whose polls have found nothing from `since` until `now`: yield or sleep a little, if other
 * threads need the core. Returns whether it slept. */
bool nf_pause(nf_endpoint *ep, enum nf_idleness idleness, int64_t since, int64_t now);

/* For a simulator: the time by which nf_poll must be called, even if no record comes. */
int64_t nf_due(nf_endpoint *ep);

/* For an event loop, which sleeps on the descriptor from nf_doorbell, and drains `own` when it wakes. */
int nf_doorbell(nf_endpoint *ep);                /* or -1, with errno set */
bool nf_spin(nf_endpoint *ep, int64_t deadline); /* for a short while; true if a record came */
bool nf_listen(nf_endpoint *ep, bool on);        /* ask to be woken; false if a record came first */
void nf_slept(nf_endpoint *ep, int64_t time);
/* Call this after a blocking send. If the send answers a message that we waited for, a daemon on this core
 * gets to forward it at once. */
void nf_yield_to_daemon(nf_endpoint *ep);

struct nf_info nf_inspect(nf_endpoint *ep, const nf_request *request);
/* Each fills in up to `room`, oldest first, and returns how many there are. */
int64_t nf_pending(nf_endpoint *ep, void **users, int64_t room);
int64_t nf_transfers(nf_endpoint *ep, const nf_request *collective, struct nf_transfer *out, int64_t room);
int64_t nf_unexpected(nf_endpoint *ep, struct nf_envelope *out, int64_t room);
/* Whether, since the last call, the daemon has held records back because the ring was full. */
bool nf_was_behind(nf_endpoint *ep);
/* Why the life with that handle ended, or for 0 the contact's latest; NULL if it has not. */
const char *nf_ending(nf_endpoint *ep, nf_contact *contact, int64_t life);
/* Take the report that returned sends were lost: for `*contact`, or if that is NULL for any contact, which is
 * stored there. Returns the reason, or NULL. */
const char *nf_take_discard(nf_endpoint *ep, nf_contact **contact);

#pragma GCC visibility pop
