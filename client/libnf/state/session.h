/* All the state of one endpoint. The layers below endpoint/ take no lock, and never block. */
#pragma once

#include "base/ring.h"
#include "base/sockets.h"
#include "nf.h"

/* A mapping of `alloc()` memory, which the daemon can read and write too. */
struct region {
    int64_t number;
    uintptr_t start, end;
};

struct session;

/* The clock, which a simulator replaces, and the call that reads another process's memory. */
struct driver {
    int64_t (*now)(struct session *);
    int64_t (*read)(int64_t pid, const struct iovec here[2], const struct iovec there[2]); /* bytes, or -1 */
};

struct session {
    struct arena_header *header;
    int64_t arena_size, eager_limit, connect_timeout;
    const struct driver *driver;
    int64_t due; /* the time by which session_step must be called, even if no record comes */
    enum { SESSION_OPEN, SESSION_CLOSING, SESSION_CLOSED, SESSION_FAILED } state;
    const char *failure;

    /* Records for the daemon. */
    struct ring submissions;
    char *overflow; /* encoded records that found the ring full */
    int64_t overflow_start, overflow_end, overflow_size;
    struct link owing;   /* lives whose receipts wait until `overflow` is empty */
    int64_t unsignalled; /* the budget that receipts have given back since the doorbell was last due */
    bool doorbell_due;   /* the daemon's doorbell must be signalled at the end of this call */
    const char *broken;  /* why the session must fail at the end of this call; or NULL */

    /* Requests. */
    struct link pending;
    struct link fenced; /* flushes and closes that wait for earlier sends to reach the daemon */
    struct link closes; /* closes that wait for all other requests to finish */
    int64_t pending_count, close_count;
    int64_t unsent; /* sends whose envelope has not left yet */
    int64_t serial; /* the order of the latest request */
    int64_t last_id, completions;
    struct table ids;
    nf_request *done, **done_end; /* the completion queue, which nf_reap empties */

    /* The directory. */
    struct table texts, lives;
    struct link discards, departed, superseded;
    int64_t departed_count;
    struct life *recent; /* caches the last look-up in `lives` */
    int64_t asking;      /* unanswered BINDs */
    struct region *regions;
    int region_count;

    /* Sends. */
    struct link backlog;     /* wait for room in the daemon's ring, or in a pair's log */
    struct link over_budget; /* were offered, but may be buffered as soon as the budget allows */
    struct link settling;    /* have their last record in `overflow` */
    int64_t buffered_count, buffered_bytes; /* all that was ever charged to the budget */

    /* Receives. */
    struct queue posted, unexpected, tentative;
    struct link held, claimed;
    struct table by_daemon_id, retired;
    struct message *spare;       /* saves a call to malloc for the next message */
    int64_t queued_unchecked;    /* bytes of unexpected messages since the headroom was last checked */
    nf_request *first_unmatched; /* the earliest receive that has lost its message, to be matched again */
    int64_t arrivals;            /* the order of the latest message */
    int64_t dequeued;            /* how many receives have found their message in `unexpected` */
    int64_t latest_matched;      /* the order of the latest receive that has been matched */

    /* Collectives. */
    struct link ready_runs;
    struct run *spare_run;

    /* Direct rings. */
    char *pool;
    int64_t pool_size, direct_after, pid;
    int64_t exposed;         /* pending sends on direct rings and links, of which the daemon knows nothing */
    int64_t direct_activity; /* rises with all traffic on direct rings and links */
    int64_t *secret;         /* lets a reader tell this process from a later one with the same pid; or NULL */
    struct link watched_rings; /* the direct rings that may bring work */
    bool rings_armed;          /* they have all been asked for a wake-up, and none has had traffic since */

    /* Direct links. */
    struct sockets sockets;
    struct link pairs;       /* the pairs that have links */
    struct link to_transmit; /* the pairs that have something to write, or are broken */
    struct link corked;      /* the pairs whose short sends wait to share a packet */
    struct link readable;    /* the links that may have something to read */
    int64_t link_count;
    int64_t polls;                 /* how often the program has polled or waited */
    int64_t socket_polls;          /* how often the sockets have been polled */
    struct direct_link *last_read; /* the link that was read last */
    int64_t streak;                /* how many reads in a row were from that link */
    bool busy_polling;             /* that link is read at every poll, and has left the epoll set */
    bool owes_acks;                /* some link has taken bytes that it has not acknowledged */
    bool wants_acks;               /* some pair is short of room, so a send polls for acks first */
    char *scratch;                 /* where a packet is assembled or encrypted */

    /* Progress. */
    struct ring inbound;
    nf_request *starting;    /* the request that session_start is starting, whose caller sees it finish */
    int64_t cancelled_flush; /* the id of a cancelled flush that the daemon has yet to answer; or 0 */
    bool behind;             /* see nf_was_behind */
    bool direct_first;       /* the daemon's ring and the direct routes take turns at being read first */
};

/* Store a shared word that orders no other memory: a counter, or a hint about whom to wake. */
static inline void store_relaxed(_Atomic int64_t *word, int64_t value) {
    atomic_store_explicit(word, value, memory_order_relaxed);
}

static inline void count_sent(struct session *s, int64_t size) {
    s->header->sent_bytes += size;
    s->header->sent_messages++;
}
static inline void count_received(struct session *s, int64_t size) { s->header->received_bytes += size; }

/* While this word is not 0, the daemon wakes the background thread for records that stay unread. */
static inline void publish_pending(struct session *s) {
    store_relaxed(&s->header->pending, s->pending_count + (s->overflow_end != 0));
}
