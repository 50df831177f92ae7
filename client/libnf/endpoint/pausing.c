/* Decides when a program that polls should give up its core, and whether by yielding or by sleeping. */
#include "endpoint/internal.h"

enum {
    MISSES = 4,   /* after yielding has brought nothing in this many waits in a row, a wait sleeps at once */
    RETRIAL = 64, /* one wait in this many then tries yielding again */
    /* In microseconds: */
    PROBE = 10,     /* the time between the yields that find out whether another thread wants the core */
    YIELDING = 100, /* how long a wait on a crowded core yields before it sleeps */
    NAP = 500,      /* a sleep is short, as the caller may also wait for what signals none of our doorbells */
    HANDOVER = 1000, /* the longest that one wait leaves the core to the daemon */
    LONGEST_NAP = 32000,
};

/* How long the caller is to sleep, or 0. Yielding is cheaper, but gives no time to a process of another
 * session or cgroup. So the caller yields only for as long as that brings answers. */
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
        leader_sleep(ep, time, ep->napped != since && daemon_needs_core(ep));
        ep->napped = since;
        leader_step_down(ep);
        ep->crowd.slept += min(monotonic() - now, time);
    } else if (!ep->alone || ep->path.relayed || now - (since > ep->yielded ? since : ep->yielded) >= PROBE) {
        ep->yielded = now;
        if (idleness == NF_AWAITING && !ep->leader && spin_willing(&ep->spinner, now)) {
            leader_spin(ep, now, now + (ep->alone && !ep->path.relayed ? 1 : PROBE));
            leader_step_down(ep);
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

void nf_give_way(nf_endpoint *ep) {
    if (!atomic_load_explicit(&ep->answering, memory_order_relaxed)) return;
    atomic_store_explicit(&ep->answering, false, memory_order_relaxed);
    sched_yield();
}
