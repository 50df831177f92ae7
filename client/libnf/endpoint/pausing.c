/* Decides when a program that polls should give up its core, and whether by yielding or by sleeping. */
#include "endpoint/internal.h"

enum {
    MISSES = 4, /* after yielding has brought nothing in this many waits in a row, a wait sleeps at once */
    RETRY_EVERY = 64, /* one wait in this many then tries yielding again */
    /* In microseconds: */
    YIELD_GAP = 10,   /* the time between the yields that find out whether another thread wants the core */
    YIELD_TIME = 100, /* how long a wait on a crowded core yields before it sleeps */
    /* A sleep is short, as the caller may also wait for something that signals none of our doorbells. */
    SHORT_SLEEP = 500,
    LONGEST_PAUSE = 32000,
};

/* How long the caller is to sleep, or 0. Yielding is cheaper, but gives no time to a process of another
 * session or cgroup. So the caller yields only for as long as that brings answers. */
static int64_t sleep_time(nf_endpoint *ep, enum nf_idleness idleness, int64_t since, int64_t now) {
    bool needed = daemon_needs_core(ep), again = ep->slept_in == since;
    if (idleness == NF_TESTING) return 0;
    int64_t growing = min(SHORT_SLEEP + (now - since) / 8, LONGEST_PAUSE);
    if (idleness == NF_DISPLACED) return growing;
    bool fresh = ep->paused_in != since;
    /* If the last wait ended without a sleep, yielding works. */
    if (fresh && ep->slept_in != ep->paused_in) ep->misses = 0;
    ep->paused_in = since;
    /* A daemon that has gone to sleep since the last handover preempts us when it wakes. One that is still
     * awake would wait for the end of our time slice. */
    bool awake = !atomic_load_explicit(&ep->session.submissions.words->asleep, memory_order_relaxed);
    if (idleness == NF_AWAITING && needed && (!again || awake)) return HANDOVER;
    enum crowding crowding = crowd_measure(&ep->crowd, now);
    if (crowding == PACKED && now - since >= YIELD_TIME) return growing;
    if (crowding == UNCROWDED || idleness == NF_WAITING_ELSEWHERE) return 0;
    if (again || (fresh && ep->misses >= MISSES && ++ep->misses % RETRY_EVERY)) return SHORT_SLEEP;
    if (now - since < YIELD_TIME) return 0;
    ep->misses++;
    return SHORT_SLEEP;
}

bool nf_pause(nf_endpoint *ep, enum nf_idleness idleness, int64_t since, int64_t now) {
    enter(ep);
    ep->testing = idleness == NF_TESTING;
    int64_t time = ep->leader ? 0 : sleep_time(ep, idleness, since, now);
    if (time) {
        store_relaxed(&ep->session.header->attending, 1);
        leader_sleep(ep, time, ep->slept_in != since && daemon_needs_core(ep));
        ep->slept_in = since;
        leader_step_down(ep);
        ep->crowd.slept += min(monotonic() - now, time);
    } else if (!ep->alone || ep->path.relayed ||
               now - (since > ep->yielded ? since : ep->yielded) >= YIELD_GAP) {
        ep->yielded = now;
        if (idleness == NF_AWAITING && !ep->leader && spin_willing(&ep->spinner, now)) {
            leader_spin(ep, now, now + (ep->alone && !ep->path.relayed ? 1 : YIELD_GAP));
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
