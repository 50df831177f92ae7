/* The endpoint layer, whose interface is nf.h: the lock around the session, the doorbells, the threads that
 * wait, and the background thread. This header is what its files share. Times are in microseconds. */
#pragma once

#include "base/crowd.h"
#include "base/lock.h"
#include "direct_ring/direct_ring.h"
#include "progress/progress.h"
#include "protocol/protocol.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    EAGER_SPINS = 128, /* polls of memory before a yield, while no other thread wants the core: a few µs */
    HANDOVER = 1000,   /* the longest that one sleep leaves the core to the daemon */
    LONGEST_WORK = 64, /* steps in one call, so that a flood cannot keep a thread from its caller */
};

/* Whether the latest traffic passed through the daemon, and the session's counts when that was last
 * decided. */
struct path {
    bool relayed;
    int64_t sent, read, direct_activity;
};

/* The session's `latest_matched` and `dequeued` at the last chance to have records forwarded. */
struct chance {
    int64_t matched, dequeued;
};

struct nf_endpoint { // NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by their use
    struct session session;
    struct nf_config config;
    struct lock lock;
    _Atomic int64_t completions; /* a copy of the session's count, for threads that do not hold the lock */
    _Atomic int64_t reaped;

    /* Of the threads that wait, one is the leader: it spins, and then sleeps on the doorbell. The others are
     * followers, and sleep on the futex `turn`. */
    enum { NO_LEADER, SPINNING, SLEEPING } leader;
    struct spinner spinner;
    int leader_doorbell;            /* an eventfd that wakes the leader */
    int64_t idle_since, idle_until; /* the start and the end of the leader's last wait, if it found nothing */
    bool alone;                     /* at the last yield, no other thread had work */
    int followers;
    _Atomic uint32_t turn;
    _Atomic bool answering; /* a thread has waited for the daemon since the last nf_yield_to_daemon */
    bool listening;         /* an event loop sleeps on the doorbell */
    bool running;           /* the background thread is to go on */
    pthread_t thread;
    struct path path;
    int64_t submitted;        /* the end of the last record that the daemon is to read without delay */
    struct chance chances[2]; /* in any call but a send, and in a send */

    /* For a program that polls. */
    struct crowd crowd;
    int64_t yielded;   /* when nf_pause last yielded */
    int64_t misses;    /* the waits in a row in which yielding brought nothing, so that nf_pause slept */
    int64_t paused_in; /* the start of the last wait */
    int64_t slept_in;  /* the start of the last wait in which nf_pause slept */
    int spins_to_skip; /* calls of nf_progress to go before it tries a brief spin again */
    bool testing;      /* the last nf_pause said NF_TESTING */
    int64_t links_polled_at; /* when the links were last polled in that state */

    /* For the background thread. */
    int64_t alarm;         /* when the thread will wake by itself */
    void (*serve)(void *); /* see nf_serve_with; or NULL */
    void *owner;
    bool serving;              /* the thread has called `serve` since the program last polled */
    bool background_has_links; /* the program is not polling the links, so the thread sleeps on them */
    int64_t socket_polls;      /* the session's count when the thread last looked */
    bool corked;               /* some sends were corked at the end of the last call */
    int64_t uncork_at;         /* when the timer will wake the thread to send them */
};

/* Unless its comment says otherwise, each function is called with the lock, and returns with it. */

/* waking.c */
/* Without the lock: sleep until a doorbell is signalled or the epoll set `links` has events, and return true;
 * or return false after `time`, or on a signal. Any descriptor may be -1. */
bool sleep_on(const int doorbells[3], int links, int64_t time);
void wake_followers(nf_endpoint *ep);
void wake_threads(nf_endpoint *ep);
void wake_for_links(nf_endpoint *ep);

/* leader.c */
/* Ask every route for a wake-up. Returns false if work came first. */
bool arm_all_routes(struct session *s);
/* Whether our traffic passes through a daemon that shares our core, and so cannot run while we spin. */
bool daemon_needs_core(nf_endpoint *ep);
/* These two make this thread the leader, until leader_step_down. The first returns whether a record came or
 * another thread finished a request. The second returns false if only a signal or the clock woke it. */
bool leader_spin(nf_endpoint *ep, int64_t now, int64_t deadline);
bool leader_sleep(nf_endpoint *ep, int64_t time, bool hand_over);
void leader_step_down(nf_endpoint *ep);

/* waiting.c: wait until no thread is the leader. */
void dismiss_leader(nf_endpoint *ep);

/* forwarding.c: if the daemon shares our core, sleep until it has read our records. */
void await_forwarding(nf_endpoint *ep, struct chance *last);

/* polling.c: spin for a few microseconds on the direct rings. Returns whether a record came. */
bool spin_on_rings(nf_endpoint *ep);

/* background.c: the thread's function, which starts without the lock. */
void *background_main(void *endpoint);

/* These make their system calls by number, because libc's wrappers could cancel a thread that holds the lock.
 * They ignore errors: a doorbell that is full has been signalled already. */
static inline void signal_eventfd(int fd) { syscall(SYS_write, fd, &(uint64_t){1}, 8); }
static inline void signal_socket(int socket) {
    syscall(SYS_sendto, socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

/* The program sleeps on `own` and the background thread on `thread`, which are the ends of one socket
 * pair. */
static inline void wake_background(const nf_endpoint *ep) { signal_socket(ep->config.own); }
static inline void wake_program(const nf_endpoint *ep) { signal_socket(ep->config.thread); }

static inline struct session *enter(nf_endpoint *ep) {
    lock_take(&ep->lock);
    return &ep->session;
}

static inline void unlock(nf_endpoint *ep) { lock_give(&ep->lock); }

/* The daemon does not see what lies unread in a direct ring. So while requests are pending and the rings have
 * not been asked for a wake-up, the background thread must poll them. */
static inline bool rings_need_polling(const struct session *s) {
    return !list_empty(&s->watched_rings) && s->pending_count && !s->rings_armed;
}

static inline bool has_sleeper(const nf_endpoint *ep) { return ep->listening || ep->leader == SLEEPING; }

/* See nf_reap. */
static inline nf_request *reap(nf_endpoint *ep, int64_t *count) {
    struct session *s = &ep->session;
    nf_request *batch = s->done;
    s->done = NULL;
    s->done_end = &s->done;
    atomic_store_explicit(&ep->reaped, *count = s->completions, memory_order_relaxed);
    return batch;
}

/* Wake the threads and the daemon that the session's latest changes concern. Most concern only the daemon. */
ALWAYS_INLINE void wake_concerned(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (s->broken || s->completions != atomic_load_explicit(&ep->completions, memory_order_relaxed) ||
        s->due < ep->alarm || ((has_sleeper(ep) || ep->alarm == NF_NEVER) && rings_need_polling(s)))
        wake_threads(ep);
    if (s->link_count) wake_for_links(ep);
    if (!s->doorbell_due) return;
    s->doorbell_due = false;
    s->unsignalled = 0;
    ep->submitted = s->submissions.position;
    if (!ring_claim_wakeup(&s->submissions)) return;
    store_relaxed(&s->header->client_core, sched_getcpu() + 1);
    signal_eventfd(ep->config.daemon);
}

static inline void leave(nf_endpoint *ep) {
    wake_concerned(ep);
    unlock(ep);
}

/* Like wake_concerned, but it may sleep until the daemon has forwarded our records. After each message
 * received, one send and one other call get that chance, so a stream keeps its batches. */
ALWAYS_INLINE void wake_and_forward(nf_endpoint *ep, bool sends) {
    const struct session *s = &ep->session;
    wake_concerned(ep);
    if (ep->submitted > s->submissions.known && s->latest_matched != ep->chances[sends].matched)
        await_forwarding(ep, &ep->chances[sends]);
}
