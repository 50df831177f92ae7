/* nf_wait: a thread blocks until requests finish, as the leader or as a follower. */
#include "endpoint/internal.h"

/* In microseconds. */
enum {
    /* A signal that arrives during a spin, or on another thread, is seen only after the next sleep. So sleeps
     * start short, and grow. */
    SHORTEST_SLEEP = 2000,
    LONGEST_SLEEP = 512000,
    SAME_WAIT = 100, /* a wait that begins this soon after one that found nothing does not spin again */
};

/* This and the next return false if only a signal or the clock woke the thread. */
static bool lead(nf_endpoint *ep, int64_t now, int64_t deadline) {
    bool woken = true;
    bool goes_on = now - ep->idle_until < SAME_WAIT;
    if (leader_spin(ep, now, goes_on ? now : deadline)) {
        ep->idle_until = 0;
    } else {
        if (!goes_on) ep->idle_since = now;
        int64_t time = min(min(SHORTEST_SLEEP + now - ep->idle_since, LONGEST_SLEEP), deadline - monotonic());
        woken = leader_sleep(ep, time, !goes_on && daemon_needs_core(ep));
        now = monotonic();
        ep->idle_until = woken || now >= deadline ? 0 : now;
        spin_learn(&ep->spinner, now - ep->idle_since);
    }
    leader_step_down(ep);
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

void dismiss_leader(nf_endpoint *ep) {
    while (ep->leader) {
        signal_eventfd(ep->leader_doorbell);
        follow(ep, LONGEST_SLEEP);
    }
}

int nf_wait(nf_endpoint *ep, int64_t count, int64_t deadline) {
    struct session *s = enter(ep);
    int found = 0;
    ep->serving = false;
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
    wake_and_forward(ep, false);
    unlock(ep);
    return found;
}
