/* How the leader, the one thread that waits for records, spins and sleeps. */
#include "endpoint/internal.h"

enum {
    MOST_WATCHED = 128, /* words of shared memory that a spin polls */
    EAGER_POLLS = 32,   /* polls of the direct links before a yield, while no other thread wants the core */
};

bool arm_all_routes(struct session *s) {
    if (s->link_count) {
        pairs_uncork(s);
        links_poll(s, true);
    }
    bool quiet = ring_arm(&s->inbound) && !pairs_ready(s);
    return direct_rings_arm(s) && quiet;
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

bool daemon_needs_core(nf_endpoint *ep) {
    struct session *s = &ep->session;
    struct path was = ep->path, *path = &ep->path;
    *path =
        (struct path){was.relayed, s->buffered_count + s->last_id, s->inbound.position, s->direct_activity};
    /* The daemon's ring also moves when the daemon wakes us for a direct route. That does not count as
     * relayed traffic. */
    if (path->sent != was.sent || path->direct_activity != was.direct_activity || path->read != was.read)
        path->relayed = path->sent != was.sent || path->direct_activity == was.direct_activity;
    int64_t core = sched_getcpu() + 1;
    store_relaxed(&s->header->client_core, core);
    return path->relayed && core == atomic_load_explicit(&s->header->daemon_core, memory_order_relaxed);
}

/* It is called without the lock. */
static bool links_have_work(nf_endpoint *ep) {
    struct session *s = enter(ep);
    session_poll(s);
    bool ready = pairs_ready(s);
    leave(ep);
    return ready;
}

/* The spin releases the lock, so it polls a snapshot of the words that would show work. Time that other
 * threads take during a yield extends it, by at most a time slice. */
bool leader_spin(nf_endpoint *ep, int64_t now, int64_t deadline) {
    struct session *s = &ep->session;
    if (daemon_needs_core(ep)) return false;
    struct watch watches[MOST_WATCHED] /* only the first `count` are set */;
    int64_t done = s->completions, end = now + ep->spinner.limit, latest = end + SPIN_SLICE;
    int count = 0;
    watches[count++] = (struct watch){&s->inbound.words->tail, s->inbound.position};
    watches[count++] = (struct watch){&ep->completions, done};
    for (struct link *link = s->watched_rings.next; link != &s->watched_rings && count < MOST_WATCHED;
         link = link->next)
        watches[count++] = (struct watch){container_of(link, struct direct_ring, watched)->word,
                                          container_of(link, struct direct_ring, watched)->seen};
    bool has_rings = count > 2, came = false, linked = s->link_count, got_data = false;
    ep->leader = SPINNING;
    store_relaxed(&s->header->attending, 1);
    leave(ep);
    while (!came && now < end && now < latest && now < deadline && spin_willing(&ep->spinner, now)) {
        for (int polls = !linked ? 0 : ep->alone ? EAGER_POLLS : 1; polls && !came; polls--)
            came = changed(watches, count) || (got_data = links_have_work(ep));
        if (came) break;
        if (linked) now = monotonic();
        if (has_rings && ep->alone && !linked) {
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
    /* If the record came through the daemon, so will our answer: see nf_yield_to_daemon. */
    bool answering = !got_data && spin_willing(&ep->spinner, now) && (!has_rings || changed(watches, 1));
    atomic_store_explicit(&ep->answering, answering, memory_order_relaxed);
    enter(ep);
    return came || s->completions != done;
}

bool leader_sleep(nf_endpoint *ep, int64_t time, bool hand_over) {
    bool woken = true;
    if (arm_all_routes(&ep->session)) {
        ep->leader = SLEEPING;
        /* Wake the daemon now, so that it spins on the core that we leave. Waking it later, on an idle core,
         * takes several times as long. */
        if (hand_over) ep->session.doorbell_due = true;
        int links = ep->session.sockets.poller;
        leave(ep);
        woken = time > 0 && sleep_on((int[]){ep->config.own, ep->leader_doorbell, -1}, links, time);
        enter(ep);
    }
    store_relaxed(&ep->session.inbound.words->asleep, 0);
    /* An event loop's request for a wake-up may have been cleared with ours, so have the loop ask again. */
    if (ep->listening) wake_program(ep);
    return woken;
}

void leader_step_down(nf_endpoint *ep) {
    store_relaxed(&ep->session.header->attending, 0);
    ep->leader = NO_LEADER;
    wake_followers(ep);
}
