/* The driver: one lock around the session, the doorbells, the threads that wait, and the one that does not.
 */
#include "crowd.h"
#include "session.h"
#include "spin.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    /* A signal that lands while we spin, or on another thread, is seen only after the next sleep. So sleeps
     * start short. */
    SHORTEST_SLEEP = 2000,
    LONGEST_SLEEP = 512000,
    SAME_WAIT = 100, /* a wait that begins this soon after one in vain does not spin again */
    LOOK = 10000,    /* between the background thread's looks at direct rings that are in use */
    CORK_TIME = 120, /* the longest that a send of a stream waits for the program's next poll */
    MOST_WATCHED = 128,
    EAGER_SPINS = 128, /* a few microseconds before a yield, while nobody else has wanted the core */
    EAGER_POLLS = 32,  /* the same, of direct links */
    STREAK = 16,       /* reads of one link in a row, after which it is favoured */
    LONGEST_WORK = 64, /* steps in one call, so that a flood cannot keep a thread from its caller */
};

/* For a caller that polls. */
enum {
    MISSES = 4,   /* yielding has failed that often in a row, before it is given up */
    RETRIAL = 64, /* waits after which it gets another chance */
    /* Microseconds: */
    PROBE = 10,      /* between the yields that find out whether anyone else wants the core */
    GLANCE = 8,      /* between looks at direct links, while the caller tests amid work */
    YIELDING = 100,  /* on a crowded core, before a nap */
    NAP = 500,       /* the caller may also wait for something that rings no doorbell of ours */
    HANDOVER = 1000, /* the longest that the daemon is left the core, in one wait */
    LONGEST_NAP = 8000,
};

/* Whether the latest traffic passed through the daemon, and the session's counts when we last asked. */
struct path {
    bool relayed;
    int64_t sent, read, stirred;
};

struct nf_endpoint {
    struct session session;
    struct nf_config config;
    _Atomic uint32_t lock;       /* 1 while it is held, and 2 if others may wait for it */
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
    int64_t alarm;           /* when the background thread will wake by itself */
    /* While the program uses its direct links, that thread keeps off them. */
    bool deserted;     /* it has not used them since the thread's last look, so the thread sleeps on them */
    int64_t link_work; /* the session's count after that look */
    bool testing;
    int64_t glanced;
    bool corked;       /* some sends wait, */
    int64_t uncork_at; /* and the timer will wake the thread for them then */
};

static int64_t tell_time(struct session *s) {
    const int64_t *clock = container_of(s, nf_endpoint, session)->config.clock;
    return clock ? *clock : monotonic();
}

/* Up to a tick behind, and cheaper to read. */
static int64_t roughly_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int64_t read_process(int64_t pid, const struct iovec here[2], const struct iovec there[2]) {
    return process_vm_readv((pid_t)pid, here, 2, there, 2, 0);
}

static const struct driver DRIVER = {tell_time, read_process};

/* A doorbell that is full has been rung already. Unlike write(), these cancel no thread that has the lock. */
static void ring_eventfd(int fd) { syscall(SYS_write, fd, &(uint64_t){1}, 8); }
static void ring_peer_of(int socket) {
    syscall(SYS_sendto, socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

/* Returns whether a bell was rung, and takes its rings; or whether a direct link has stirred. */
static bool sleep_on(int one, int other, int links, int64_t time) {
    struct pollfd bells[] = {{one, POLLIN, 0}, {other, POLLIN, 0}, {links, POLLIN, 0}};
    struct timespec span = {time / 1000000, time % 1000000 * 1000};
    char rings[512];
    bool rung = false;
    ppoll(bells, 3, &span, NULL);
    for (int i = 0; i < 2; i++)
        rung |= bells[i].revents & POLLIN && read(bells[i].fd, rings, sizeof rings) > 0;
    return rung || bells[2].revents;
}

static void wake_followers(nf_endpoint *ep) {
    if (!ep->followers) return;
    ep->turn++;
    syscall(SYS_futex, &ep->turn, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

/* A futex of our own, since pthread's mutex would be a tenth of a message's cost. */
static void contend(nf_endpoint *ep) {
    while (atomic_exchange(&ep->lock, 2)) syscall(SYS_futex, &ep->lock, FUTEX_WAIT_PRIVATE, 2, NULL);
}

static inline struct session *enter(nf_endpoint *ep) {
    if (!atomic_compare_exchange_strong(&ep->lock, &(uint32_t){0}, 1)) contend(ep);
    return &ep->session;
}

static inline void unlock(nf_endpoint *ep) {
    if (atomic_exchange(&ep->lock, 0) == 2) syscall(SYS_futex, &ep->lock, FUTEX_WAKE_PRIVATE, 1);
}

/* The daemon does not see what lies unread in a direct ring, so the background thread must look. */
static inline bool needs_a_look(const struct session *s) {
    return !list_empty(&s->routes) && s->pending_count && !s->dozing;
}

static bool doze(struct session *s) {
    if (s->link_count) {
        pairs_uncork(s);
        pairs_listen(s, true);
    }
    bool quiet = ring_doze(&s->inbound) && !pairs_ready(s);
    return direct_doze(s) && quiet;
}

static __attribute__((noinline)) void tell_threads(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (s->broken) session_fail(s, s->broken);
    if ((ep->listening || ep->leader == SLEEPING) && needs_a_look(s) && !direct_doze(s))
        ring_peer_of(ep->config.thread); /* a sleeper's request for wake-ups must cover every ring */
    if (s->completions != atomic_load_explicit(&ep->completions, memory_order_relaxed)) {
        /* Only a hint to take the lock, which orders the requests themselves. */
        atomic_store_explicit(&ep->completions, s->completions, memory_order_relaxed);
        if (ep->leader == SLEEPING) ring_eventfd(ep->poke);
        wake_followers(ep);
    }
    if (s->due < ep->alarm || (ep->alarm == NF_NEVER && needs_a_look(s))) {
        ep->alarm = min(s->due, NF_NEVER - 1);
        ring_peer_of(ep->config.own);
    }
}

static __attribute__((noinline)) void tell_of_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!list_empty(&s->corked) && !ep->corked) {
        int64_t now = container_of(s->corked.next, struct pair, corked)->last_send;
        if (ep->uncork_at < now + CORK_TIME / 2) {
            ep->uncork_at = now + CORK_TIME;
            sockets_set_timer(&s->sockets, CORK_TIME);
        }
    }
    ep->corked = !list_empty(&s->corked);
    if (ep->deserted && s->link_work != ep->link_work) {
        ep->deserted = false;
        ring_peer_of(ep->config.own);
    }
    bool sleeper = ep->listening || ep->leader == SLEEPING;
    if (!sleeper && !ep->deserted && s->streak >= STREAK && !s->favoured) pairs_favour(s);
    /* No socket will signal for what we have read from it, or have yet to write. */
    if (sleeper && pairs_ready(s)) ring_peer_of(ep->config.thread);
}

/* Tell everyone who is concerned by what the session has done. Most messages concern only the daemon. */
ALWAYS_INLINE void announce(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (s->broken || s->completions != atomic_load_explicit(&ep->completions, memory_order_relaxed) ||
        s->due < ep->alarm || needs_a_look(s))
        tell_threads(ep);
    if (s->link_count) tell_of_links(ep);
    if (!s->urgent) return;
    s->urgent = false;
    if (!ring_take_sleeper(&s->submissions)) return;
    hint(&s->header->client_core, sched_getcpu() + 1);
    ring_eventfd(ep->config.daemon);
}

static void leave(nf_endpoint *ep) {
    announce(ep);
    unlock(ep);
}

/* Waiting. Each of these is entered and left with the lock. */

struct watch {
    _Atomic int64_t *word;
    int64_t seen;
};

static inline bool changed(const struct watch *watches, int count) {
    for (int i = 0; i < count; i++)
        if (atomic_load_explicit(watches[i].word, memory_order_relaxed) != watches[i].seen) return true;
    return false;
}

/* Whether what we wait for takes a daemon that cannot run until we sleep. Then nobody may spin. */
static bool daemon_needs_core(nf_endpoint *ep) {
    struct session *s = &ep->session;
    struct path was = ep->path, *path = &ep->path;
    *path = (struct path){was.relayed, s->buffered_count + s->last_id, s->inbound.position, s->stirred};
    /* The daemon also writes a record to wake us for a direct route, which is no traffic of its own. */
    if (path->sent != was.sent || path->stirred != was.stirred || path->read != was.read)
        path->relayed = path->sent != was.sent || path->stirred == was.stirred;
    int64_t core = sched_getcpu() + 1;
    hint(&s->header->client_core, core);
    return path->relayed && core == atomic_load_explicit(&s->header->daemon_core, memory_order_relaxed);
}

/* The same for direct links, without the lock. */
static bool links_spoke(nf_endpoint *ep) {
    struct session *s = enter(ep);
    session_poll(s);
    bool ready = pairs_ready(s);
    leave(ep);
    return ready;
}

/* Returns whether a record came, or another thread finished a request. */
static bool spin(nf_endpoint *ep, int64_t now, int64_t deadline) {
    struct session *s = &ep->session;
    if (daemon_needs_core(ep)) return false;
    struct watch watches[MOST_WATCHED] /* only the first `count` are set */;
    int64_t done = s->completions, end = now + ep->spinner.limit, latest = end + SPIN_SLICE;
    int count = 0;
    watches[count++] = (struct watch){&s->inbound.words->tail, s->inbound.position};
    watches[count++] = (struct watch){&ep->completions, done};
    for (struct link *link = s->routes.next; link != &s->routes && count < MOST_WATCHED; link = link->next)
        watches[count++] = (struct watch){container_of(link, struct route, watched)->word,
                                          container_of(link, struct route, watched)->seen};
    bool came = false, linked = s->link_count, spoke = false;
    ep->leader = SPINNING;
    hint(&s->header->attending, 1);
    leave(ep);
    while (!came && now < end && now < latest && now < deadline && spin_willing(&ep->spinner, now)) {
        for (int polls = !linked ? 0 : ep->alone ? EAGER_POLLS : 1; polls && !came; polls--)
            came = changed(watches, count) || (spoke = links_spoke(ep));
        if (came) break;
        if (linked) now = monotonic();
        if (count > 2 && ep->alone && !linked) {
            for (int spins = EAGER_SPINS; spins && !(came = changed(watches, count)); spins--) spin_relax();
            if (came) break;
            now = monotonic();
        }
        int64_t before = now;
        now = spin_pause(&ep->spinner, now);
        end += ep->spinner.lent;
        came = changed(watches, count);
        ep->alone = now - before <= SPIN_SWITCH;
    }
    bool answering = !spoke && spin_willing(&ep->spinner, now) && (count == 2 || changed(watches, 1));
    atomic_store_explicit(&ep->answering, answering, memory_order_relaxed);
    enter(ep);
    return came || s->completions != done;
}

static void step_down(nf_endpoint *ep) {
    hint(&ep->session.header->attending, 0);
    ep->leader = NO_LEADER;
    wake_followers(ep);
}

/* Returns false if nothing woke it but a signal, or the clock. */
static bool sleep_for(nf_endpoint *ep, int64_t time, bool hand_over) {
    bool woken = true;
    if (doze(&ep->session)) {
        ep->leader = SLEEPING;
        /* Hand the core to the daemon, to spin on: waking it on an idle one takes several times as long. */
        if (hand_over) ep->session.urgent = true;
        int links = ep->session.sockets.poller;
        leave(ep);
        woken = time > 0 && sleep_on(ep->config.own, ep->poke, links, time);
        enter(ep);
    }
    hint(&ep->session.inbound.words->asleep, 0);
    if (ep->listening) ring_peer_of(ep->config.thread); /* the loop's own request may have been used up */
    return woken;
}

/* These two return false if they were woken for nothing: by a signal, or by the clock. */
static bool lead(nf_endpoint *ep, int64_t now, int64_t deadline) {
    bool woken = true;
    bool goes_on = now - ep->idle_until < SAME_WAIT;
    if (spin(ep, now, goes_on ? now : deadline)) {
        ep->idle_until = 0;
    } else {
        if (!goes_on) ep->idle_since = now;
        int64_t time = min(min(SHORTEST_SLEEP + now - ep->idle_since, LONGEST_SLEEP), deadline - monotonic());
        woken = sleep_for(ep, time, !goes_on && daemon_needs_core(ep));
        now = monotonic();
        ep->idle_until = woken || now >= deadline ? 0 : now;
        spin_learn(&ep->spinner, now - ep->idle_since);
    }
    step_down(ep);
    return woken;
}

static bool follow(nf_endpoint *ep, int64_t time) {
    uint32_t turn = ep->turn;
    struct timespec span = {0, min(time, LONGEST_SLEEP) * 1000};
    ep->followers++;
    leave(ep);
    syscall(SYS_futex, &ep->turn, FUTEX_WAIT_PRIVATE, turn, &span);
    enter(ep);
    ep->followers--;
    return ep->turn != turn;
}

int nf_wait(nf_endpoint *ep, int64_t count, int64_t deadline) {
    struct session *s = enter(ep);
    int found = 0;
    for (int round = 0; round < LONGEST_WORK && s->completions == count && s->state != SESSION_FAILED;
         round++) {
        session_poll(s);
        found = session_step(s, true);
        if (found < 0 || s->completions != count || s->broken) break;
        int64_t now = monotonic();
        if (now >= deadline) break;
        if (found) { /* the daemon needs our answers, and other threads the lock */
            leave(ep);
            enter(ep);
        } else if (!(ep->leader ? follow(ep, deadline - now) : lead(ep, now, deadline))) {
            break;
        }
    }
    leave(ep);
    return found;
}

/* A program that tests amid its work would spend most of its time on asking the kernel. */
static void glance_at_links(nf_endpoint *ep) {
    int64_t now = monotonic();
    pairs_uncork(&ep->session);
    if (now - ep->glanced < GLANCE) return;
    ep->glanced = now;
    pairs_listen(&ep->session, false);
}

int nf_poll(nf_endpoint *ep) {
    int found = 0, last = 1;
    for (int round = 0; round < LONGEST_WORK && last > 0; round++) {
        struct session *s = enter(ep);
        if (s->link_count && ep->testing && !round)
            glance_at_links(ep);
        else
            session_poll(s);
        if (ep->config.clock && s->owes_acks) pairs_acknowledge(s);
        found |= last = session_step(s, false);
        if (last > 0 && !session_ready(s)) last = 0;
        leave(ep);
    }
    return found;
}

int64_t nf_due(nf_endpoint *ep) {
    const struct session *s = &ep->session;
    return s->owes_acks || !list_empty(&s->corked) || pairs_ready(s) ? 0 : s->due;
}

int nf_bell(nf_endpoint *ep) {
    int bell = sockets_bell(&enter(ep)->sockets, ep->config.own);
    unlock(ep);
    return bell;
}

bool nf_spin(nf_endpoint *ep, int64_t deadline) {
    bool came = false;
    enter(ep);
    if (!ep->leader) {
        ep->idle_since = monotonic();
        came = spin(ep, ep->idle_since, deadline);
        ep->idle_until = came ? 0 : monotonic();
        step_down(ep);
    }
    leave(ep);
    return came;
}

/* How long a caller that polls is to sleep, or 0. Yielding is cheaper, but gives nothing to a process of
 * another session or cgroup, so it goes on only for as long as it brings answers. */
static int64_t nap_time(nf_endpoint *ep, enum nf_idleness idleness, int64_t since, int64_t now) {
    bool needed = daemon_needs_core(ep), again = ep->napped == since;
    if (idleness == NF_TESTING) return 0;
    bool fresh = ep->paused != since;
    if (fresh && ep->napped != ep->paused) ep->misses = 0; /* the last wait ended without a nap */
    ep->paused = since;
    /* Once is enough: a daemon that has slept so long takes the core by itself when it wakes. */
    if (idleness == NF_AWAITING && needed && !again) return HANDOVER;
    enum crowding crowding = crowd_measure(&ep->crowd, now);
    if (crowding == PACKED && now - since >= YIELDING) return min(NAP + (now - since) / 8, LONGEST_NAP);
    if (crowding == ROOMY || idleness == NF_GLANCING) return 0;
    if (again || (fresh && ep->misses >= MISSES && ++ep->misses % RETRIAL)) return NAP;
    if (now - since < YIELDING) return 0;
    ep->misses++;
    return NAP;
}

bool nf_pause(nf_endpoint *ep, enum nf_idleness idleness, int64_t since, int64_t now) {
    enter(ep);
    ep->testing = idleness == NF_TESTING;
    int64_t time = ep->leader ? 0 : nap_time(ep, idleness, since, now);
    if (time) {
        hint(&ep->session.header->attending, 1);
        sleep_for(ep, time, ep->napped != since && daemon_needs_core(ep));
        ep->napped = since;
        step_down(ep);
        ep->crowd.slept += min(monotonic() - now, time);
    } else if (!ep->alone || ep->path.relayed || now - (since > ep->yielded ? since : ep->yielded) >= PROBE) {
        ep->yielded = now;
        if (idleness == NF_AWAITING && !ep->leader && spin_willing(&ep->spinner, now)) {
            spin(ep, now, now + (ep->alone && !ep->path.relayed ? 1 : PROBE));
            step_down(ep);
        } else {
            leave(ep);
            sched_yield();
            bool alone = monotonic() - now <= SPIN_SWITCH;
            enter(ep);
            ep->alone = alone;
        }
    }
    leave(ep);
    return time;
}

bool nf_listen(nf_endpoint *ep, bool on) {
    struct session *s = enter(ep);
    ep->listening = false;                           /* the result tells the loop what a ring would */
    if (s->link_count && !on) pairs_listen(s, true); /* or its bell would stay readable */
    bool quiet = !(on || ep->leader) || s->state == SESSION_FAILED || doze(s);
    announce(ep);
    ep->listening = on;
    unlock(ep);
    return quiet;
}

void nf_slept(nf_endpoint *ep, int64_t time) {
    enter(ep);
    if (!ep->leader) spin_learn(&ep->spinner, time + ep->spinner.limit);
    leave(ep);
}

void nf_give_way(nf_endpoint *ep) {
    if (!atomic_load_explicit(&ep->answering, memory_order_relaxed)) return;
    atomic_store_explicit(&ep->answering, false, memory_order_relaxed);
    sched_yield();
}

/* The background thread's part in direct links. Returns whether the program is using them itself. */
static bool tend_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!s->link_count) return false;
    bool used = s->link_work != ep->link_work;
    pairs_uncork(s);
    if (!used) pairs_listen(s, true);
    return used;
}

/* The daemon wakes this thread when the program has left records lying. */
static void *attend(void *argument) {
    nf_endpoint *ep = argument;
    struct session *s = enter(ep);
    for (int64_t stirred = -1, acked_at = 0; ep->running;) {
        bool used = tend_links(ep);
        int found = used ? 0 : session_step(s, false);
        int64_t now = monotonic();
        if (s->owes_acks && (!used || now - acked_at >= LOOK)) {
            pairs_acknowledge(s);
            session_resume(s);
            acked_at = now;
        }
        ep->deserted = !used;
        ep->link_work = s->link_work;
        /* Rings that are in use are left alone, since each wake-up that we ask for costs the daemon one. */
        if (!found && s->stirred == stirred && needs_a_look(s)) direct_doze(s);
        /* It stays on the watch while they are, or each of the program's receives would wake it anew. */
        bool watching = used || needs_a_look(s) || (s->stirred != stirred && !list_empty(&s->routes));
        stirred = s->stirred;
        ep->alarm = watching ? min(s->due, now + LOOK) : s->due;
        int64_t time = !used && !found && pairs_ready(s) ? 0 : ep->alarm - now;
        int timer = s->sockets.timer, links = used ? -1 : s->sockets.poller;
        announce(ep);
        bool news = s->done;
        leave(ep);
        if (news) ring_eventfd(ep->config.notify);
        if (found <= 0 && time > 0) sleep_on(ep->config.thread, timer, links, time);
        enter(ep);
    }
    leave(ep);
    return NULL;
}

/* Beginning and ending. */

nf_endpoint *nf_open(const struct nf_config *config) {
    if (config->arena_size < COMPLETION_RING + RING_SIZE ||
        ((struct arena_header *)config->arena)->magic != ARENA_MAGIC) {
        errno = EPROTO;
        return NULL;
    }
    nf_endpoint *ep = malloc(sizeof *ep);
    if (!ep) return NULL;
    *ep = (nf_endpoint){.config = *config, .poke = -1, .alarm = NF_NEVER, .deserted = true};
    ep->spinner.least = ep->spinner.limit = config->spin;
    int error = session_init(&ep->session, config, &DRIVER, getpid()) ? 0 : ENOMEM;
    if (!error && !config->clock && (ep->poke = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0) error = errno;
    if (!error && !config->clock) {
        /* The thread must take no signal, or Ctrl-C would not interrupt the program's own wait. */
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        ep->running = true;
        if ((error = pthread_create(&ep->thread, NULL, attend, ep))) ep->running = false;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (!error) return ep;
    nf_destroy(ep);
    errno = error;
    return NULL;
}

void nf_fail(nf_endpoint *ep) {
    struct session *s = enter(ep);
    session_catch_up(s);
    session_fail(s, NULL);
    leave(ep);
}

void nf_stop(nf_endpoint *ep) {
    session_fail(enter(ep), NULL);
    bool running = ep->running;
    ep->running = false;
    ring_peer_of(ep->config.own);
    leave(ep);
    if (running) pthread_join(ep->thread, NULL);
    enter(ep);
    while (ep->leader) {
        ring_eventfd(ep->poke);
        follow(ep, LONGEST_SLEEP);
    }
    close(ep->poke);
    sockets_free(&ep->session.sockets);
    ep->poke = ep->config.own = ep->config.daemon = ep->config.thread = -1;
    leave(ep);
}

void nf_destroy(nf_endpoint *ep) {
    nf_stop(ep);
    session_free(&ep->session);
    free(ep);
}

/* Requests. */

int nf_inject(nf_endpoint *ep, nf_contact *to, int64_t context, int64_t tag, const void *data, int64_t size) {
    struct session *s = enter(ep);
    if (ring_ready(&s->inbound)) session_catch_up(s); /* the life may have ended */
    if (s->wants_acks) session_catch_up(s);
    int sent = send_inject(s, (struct contact *)to, context, tag, data, size);
    if (!list_empty(&s->talking)) session_resume(s); /* a link may have broken under it */
    sent += sent && s->done;
    announce(ep);
    unlock(ep);
    return sent;
}

/* A neighbour's answer takes less time than it would take the caller to give up its locks, and regain them.
 */
static __attribute__((noinline)) bool linger(nf_endpoint *ep) {
    if (!ep->alone || ep->leader || list_empty(&ep->session.routes)) return false;
    for (int spins = EAGER_SPINS; spins; spins--) {
        if (session_ready(&ep->session)) return true;
        spin_relax();
    }
    return false;
}

int nf_take(nf_endpoint *ep, struct nf_envelope *envelope, struct nf_room *room) {
    int taken = session_take(enter(ep), envelope, room);
    if (!taken && !(room->flags & NF_IMMEDIATE) && linger(ep))
        taken = session_take(&ep->session, envelope, room);
    announce(ep);
    unlock(ep);
    return taken;
}

bool nf_start(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    session_start(s, request);
    bool over = request->state == NF_DONE;
    if (!over) request->since = roughly_now();
    for (int round = 0; round < LONGEST_WORK && request->kind == NF_COLLECTIVE && request->state != NF_DONE;
         round++) {
        announce(ep);
        if (!linger(ep) || session_step(s, true) <= 0) break;
    }
    leave(ep);
    return over;
}

void nf_cancel(nf_endpoint *ep, nf_request *request, bool abandon) {
    struct session *s = enter(ep);
    if (!abandon) session_catch_up(s); /* its match may lie unread */
    session_cancel(s, request, abandon);
    leave(ep);
}

bool nf_put_back(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    bool kept = true;
    if (request->kind == NF_RECEIVE)
        kept = s->state != SESSION_OPEN || receive_put_back(s, request);
    else if (list_empty(&peer_of(request)->discard))
        list_insert(&s->discards, &peer_of(request)->discard);
    if (s->state != SESSION_FAILED) session_resume(s);
    leave(ep);
    return kept;
}

nf_request *nf_reap(nf_endpoint *ep, int64_t *count) {
    *count = atomic_load_explicit(&ep->reaped, memory_order_relaxed);
    if (*count == atomic_load_explicit(&ep->completions, memory_order_relaxed)) return NULL;
    struct session *s = enter(ep);
    nf_request *batch = s->done;
    s->done = NULL;
    s->done_end = &s->done;
    atomic_store_explicit(&ep->reaped, *count = s->completions, memory_order_relaxed);
    unlock(ep);
    return batch;
}

/* Names, and what `fabricctl why` asks. */

nf_contact *nf_contact_at(nf_endpoint *ep, const char *address) {
    struct contact *contact = directory_contact(enter(ep), address, strlen(address));
    leave(ep);
    return (nf_contact *)contact;
}

bool nf_region(nf_endpoint *ep, int64_t number, void *base, int64_t size) {
    bool kept = directory_region(enter(ep), number, base, size);
    leave(ep);
    return kept;
}

static struct nf_info inspect(const nf_request *request) {
    struct life *life = request->message ? request->message->life : request->life;
    bool listed = request->state != NF_DONE && !list_empty(&request->waiting);
    return (struct nf_info){
        request->state, life ? &life->contact->public : request->envelope.source, life ? life->handle.key : 0,
        .absent = listed && (request->state == NF_UNBOUND || request->state == NF_POSTED),
        .over_budget = listed && request->state == NF_ANNOUNCED && request->kind == NF_SEND};
}

struct nf_info nf_inspect(nf_endpoint *ep, const nf_request *request) {
    enter(ep);
    struct nf_info info = inspect(request);
    leave(ep);
    return info;
}

int64_t nf_transfers(nf_endpoint *ep, const nf_request *collective, struct nf_transfer *out, int64_t room) {
    int64_t count = 0, next = 0;
    enter(ep);
    for (const nf_request *transfer; (transfer = collective_transfer(collective, &next));)
        if (count++ < room) *out++ = (struct nf_transfer){transfer->kind, transfer->size, inspect(transfer)};
    leave(ep);
    return count;
}

int64_t nf_pending(nf_endpoint *ep, void **users, int64_t room) {
    struct session *s = enter(ep);
    for (struct link *link = s->pending.next; link != &s->pending && room-- > 0; link = link->next)
        *users++ = container_of(link, nf_request, pending)->user;
    int64_t count = s->pending_count;
    leave(ep);
    return count;
}

int64_t nf_unexpected(nf_endpoint *ep, struct nf_envelope *out, int64_t room) {
    struct queue *queue = &enter(ep)->unexpected;
    int64_t count = 0;
    for (struct link *link = queue->entries.next; link != &queue->entries; link = link->next) {
        const struct message *message = container_of(entry_of(link), struct message, envelope);
        if (message->state == MESSAGE_EXPOSED && !direct_stands(message, false)) continue;
        if (count++ < room)
            *out++ = (struct nf_envelope){message->envelope.source, message->envelope.context,
                                          message->envelope.tag, 0};
    }
    leave(ep);
    return count;
}

bool nf_was_behind(nf_endpoint *ep) {
    struct session *s = enter(ep);
    bool behind = s->behind;
    s->behind = false;
    leave(ep);
    return behind;
}

const char *nf_ending(nf_endpoint *ep, nf_contact *contact, int64_t handle) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)contact;
    struct life *life = handle ? directory_life(s, handle) : known->life ? NULL : known->last;
    const char *ending = life ? life->ending : NULL;
    leave(ep);
    return ending;
}

const char *nf_take_discard(nf_endpoint *ep, nf_contact **contact) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)*contact;
    if (!known && !list_empty(&s->discards)) known = container_of(s->discards.next, struct contact, discard);
    const char *reason = known && !list_empty(&known->discard) ? known->last->ending : NULL;
    if (reason) list_remove(&known->discard);
    *contact = (nf_contact *)known;
    leave(ep);
    return reason;
}
