/* The driver: one lock around the session, the doorbells, the threads that wait, and the one that does not.
 */
#pragma once

#include "base/crowd.h"
#include "base/lock.h"
#include "state/session.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    EAGER_SPINS = 128, /* a few microseconds before a yield, while nobody else has wanted the core */
    LONGEST_WORK = 64, /* steps in one call, so that a flood cannot keep a thread from its caller */
};

/* Whether the latest traffic passed through the daemon, and the session's counts when we last asked. */
struct path {
    bool relayed;
    int64_t sent, read, stirred;
};

struct nf_endpoint { // NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by their use
    struct session session;
    struct nf_config config;
    struct lock lock;
    _Atomic int64_t completions; /* the session's, for those who look without the lock */
    _Atomic int64_t reaped;
    /* Of the threads that wait, one leads: it spins, and then sleeps on the doorbell. The rest sleep on
     * `turn`. */
    enum { NO_LEADER, SPINNING, SLEEPING } leader;
    struct spinner spinner;         /* the leader's */
    int poke;                       /* an eventfd that wakes it */
    int64_t idle_since, idle_until; /* its last spin or sleep, if that was in vain */
    bool alone;                     /* its last yield found nobody else with work */
    int followers;
    _Atomic uint32_t turn;
    _Atomic bool answering; /* a thread has waited since the last nf_give_way */
    bool listening;         /* an event loop sleeps on the doorbell */
    bool running;
    pthread_t thread;
    struct path path;
    struct crowd crowd;
    int64_t yielded, misses; /* nf_pause's: its last yield, and the waits since one ended without a nap */
    int64_t paused, napped;  /* the start of the last wait, and of the last in which it slept */
    int impatience;          /* patient polls to go, before one lingers again */
    bool testing;            /* the last pause was amid work, */
    int64_t glanced;         /* and the links were last looked at then */
    int64_t alarm;           /* when the background thread will wake by itself */
    void (*serve)(void *);   /* which that thread calls with `owner`; or NULL */
    void *owner;
    bool on_call; /* the thread has served since the program last polled, so it listens for the doorbell */
    /* While the program reads its direct links, that thread keeps off them. */
    bool deserted;     /* it has not read them since the thread's last look, so the thread sleeps on them */
    int64_t listens;   /* the session's count after that look */
    bool corked;       /* some sends wait, */
    int64_t uncork_at; /* and the timer will wake the thread for them then */
};

/* waking.c */
bool sleep_on(const int bells[3], int links, int64_t time);
void wake_followers(nf_endpoint *ep);
void tell_threads(nf_endpoint *ep);
void tell_of_links(nf_endpoint *ep);

/* waiting.c */
bool linger(nf_endpoint *ep);
void dismiss_leader(nf_endpoint *ep);

/* background.c */
void *attend(void *endpoint);

/* A doorbell that is full has been rung already. Unlike write(), these cancel no thread that has the lock. */
static inline void ring_eventfd(int fd) { syscall(SYS_write, fd, &(uint64_t){1}, 8); }
static inline void ring_peer_of(int socket) {
    syscall(SYS_sendto, socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

static inline struct session *enter(nf_endpoint *ep) {
    lock_take(&ep->lock);
    return &ep->session;
}

static inline void unlock(nf_endpoint *ep) { lock_give(&ep->lock); }

/* The daemon does not see what lies unread in a direct ring, so the background thread must look. */
static inline bool needs_a_look(const struct session *s) {
    return !list_empty(&s->routes) && s->pending_count && !s->dozing;
}

static inline bool has_sleeper(const nf_endpoint *ep) { return ep->listening || ep->leader == SLEEPING; }

/* With the lock: see nf_reap. */
static inline nf_request *reap(nf_endpoint *ep, int64_t *count) {
    struct session *s = &ep->session;
    nf_request *batch = s->done;
    s->done = NULL;
    s->done_end = &s->done;
    atomic_store_explicit(&ep->reaped, *count = s->completions, memory_order_relaxed);
    return batch;
}

/* Tell everyone who is concerned by what the session has done. Most messages concern only the daemon. */
ALWAYS_INLINE void announce(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (s->broken || s->completions != atomic_load_explicit(&ep->completions, memory_order_relaxed) ||
        s->due < ep->alarm || ((has_sleeper(ep) || ep->alarm == NF_NEVER) && needs_a_look(s)))
        tell_threads(ep);
    if (s->link_count) tell_of_links(ep);
    if (!s->urgent) return;
    s->urgent = false;
    if (!ring_take_sleeper(&s->submissions)) return;
    hint(&s->header->client_core, sched_getcpu() + 1);
    ring_eventfd(ep->config.daemon);
}

static inline void leave(nf_endpoint *ep) {
    announce(ep);
    unlock(ep);
}
