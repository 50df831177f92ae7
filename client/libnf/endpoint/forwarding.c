/* Lets a daemon that shares our core forward an answer before the program goes on.
 *
 * The doorbell is not enough for that. A daemon that has just woken us is runnable already, and it runs again
 * only when we block or use up our time slice. If the program now computes, its peer waits for the answer
 * meanwhile, and the two end up computing in turn. */
#include "endpoint/internal.h"

/* A yield reaches a daemon of our own session. */
void nf_yield_to_daemon(nf_endpoint *ep) {
    if (!atomic_load_explicit(&ep->answering, memory_order_relaxed)) return;
    atomic_store_explicit(&ep->answering, false, memory_order_relaxed);
    sched_yield();
}

/* Any other daemon gets the core only if we sleep. An ECHO makes it wake us once it has written its links. */
void await_forwarding(nf_endpoint *ep, struct chance *last) {
    struct session *s = &ep->session;
    if (ep->leader || ep->listening || ep->testing || s->state != SESSION_OPEN) return;
    if (ring_was_read(&s->submissions, ep->submitted) || ring_ready(&s->inbound)) return;
    /* A program that works through a backlog has more answers to come, which can share a packet. */
    bool has_backlog = s->unexpected.count && s->dequeued != last->dequeued;
    *last = (struct chance){s->latest_matched, s->dequeued};
    if (has_backlog || !daemon_needs_core(ep) || !outbox_try(s, &(struct record){.kind = R_ECHO}, NULL))
        return;
    store_relaxed(&s->header->attending, 1);
    leader_sleep(ep, HANDOVER, true);
    leader_step_down(ep);
    wake_concerned(ep);
    ep->submitted = 0; /* a daemon that is stopped is not waited for again */
}
