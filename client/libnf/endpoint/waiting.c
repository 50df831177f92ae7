/* How a program polls and waits: when it spins, yields and sleeps. Each static function here is entered and
 * left with the lock, unless it says otherwise. */
#include "endpoint/endpoint.h"

enum {
    /* A signal that lands while we spin, or on another thread, is seen only after the next sleep. So sleeps
     * start short. */
    SHORTEST_SLEEP = 2000,
    LONGEST_SLEEP = 512000,
    SAME_WAIT = 100, /* a wait that begins this soon after one in vain does not spin again */
    MOST_WATCHED = 128,
    EAGER_POLLS = 32, /* of direct links before a yield, while nobody else has wanted the core */
};

/* For a caller that polls. */
enum {
    MISSES = 4,      /* yielding has failed that often in a row, before it is given up */
    RETRIAL = 64,    /* waits after which it gets another chance */
    IMPATIENCE = 32, /* the same for lingering, once that has been in vain */
    /* Microseconds: */
    PROBE = 10,      /* between the yields that find out whether anyone else wants the core */
    GLANCE = 8,      /* between looks at direct links, while the caller tests amid work */
    YIELDING = 100,  /* on a crowded core, before a nap */
    NAP = 500,       /* the caller may also wait for something that rings no doorbell of ours */
    HANDOVER = 1000, /* the longest that the daemon is left the core, in one wait */
    LONGEST_NAP = 32000,
};

static bool doze(struct session *s) {
    if (s->link_count) {
        pairs_uncork(s);
        pairs_listen(s, true);
    }
    bool quiet = ring_doze(&s->inbound) && !pairs_ready(s);
    return direct_doze(s) && quiet;
}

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

/* Whether a direct link has work. It is called without the lock. */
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
        woken = time > 0 && sleep_on((int[]){ep->config.own, ep->poke, -1}, links, time);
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

/* Until no thread sleeps on the doorbell any more. */
void dismiss_leader(nf_endpoint *ep) {
    while (ep->leader) {
        ring_eventfd(ep->poke);
        follow(ep, LONGEST_SLEEP);
    }
}

int nf_wait(nf_endpoint *ep, int64_t count, int64_t deadline) {
    struct session *s = enter(ep);
    int found = 0;
    ep->on_call = false;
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

/* A neighbour's answer takes less time than it would take the caller to give up its locks, and regain them.
 */
bool linger(nf_endpoint *ep) {
    if (!ep->alone || ep->leader || list_empty(&ep->session.routes)) return false;
    for (int spins = EAGER_SPINS; spins; spins--) {
        if (session_ready(&ep->session)) return true;
        spin_relax();
    }
    return false;
}

ALWAYS_INLINE int poll_once(nf_endpoint *ep) {
    struct session *s = &ep->session;
    ep->on_call = false;
    if (s->link_count && ep->testing)
        glance_at_links(ep);
    else
        session_poll(s);
    int found = 0, last = 1;
    for (int round = 1;; round++) {
        if (ep->config.clock && s->owes_acks) pairs_acknowledge(s);
        found |= last = session_step(s, false);
        if (last <= 0 || round == LONGEST_WORK || !session_ready(s)) return found;
        leave(ep);
        session_poll(enter(ep));
    }
}

int nf_poll(nf_endpoint *ep) {
    enter(ep);
    int found = poll_once(ep);
    leave(ep);
    return found;
}

int nf_progress(nf_endpoint *ep, bool patient, nf_request **batch, int64_t *count) {
    struct session *s = enter(ep);
    if (patient && !list_empty(&s->routes) && !s->link_count && !s->done && --ep->impatience < 0)
        ep->impatience = linger(ep) ? 0 : IMPATIENCE;
    int found = poll_once(ep);
    announce(ep);
    if (s->done) *batch = reap(ep, count);
    unlock(ep);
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
    int64_t growing = min(NAP + (now - since) / 8, LONGEST_NAP);
    if (idleness == NF_DISPLACED) return growing;
    bool fresh = ep->paused != since;
    if (fresh && ep->napped != ep->paused) ep->misses = 0; /* the last wait ended without a nap */
    ep->paused = since;
    /* Once is enough: a daemon that has slept so long takes the core by itself when it wakes. */
    if (idleness == NF_AWAITING && needed && !again) return HANDOVER;
    enum crowding crowding = crowd_measure(&ep->crowd, now);
    if (crowding == PACKED && now - since >= YIELDING) return growing;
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
