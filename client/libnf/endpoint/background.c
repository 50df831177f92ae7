/* The background thread, which makes progress while the program computes. */
#include "base/time_slice.h"
#include "endpoint/internal.h"

/* Microseconds between the thread's polls of direct rings and links that are in use. */
enum { POLL_PERIOD = 10000 };

/* Send what is corked, and poll the links unless the program does. Returns whether the program does. */
static bool service_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!s->link_count) return false;
    bool program_polls = s->socket_polls != ep->socket_polls;
    pairs_uncork(s);
    if (!program_polls) links_poll(s, true);
    return program_polls;
}

void nf_serve_with(nf_endpoint *ep, void (*serve)(void *), void *owner) {
    enter(ep);
    ep->serve = serve;
    ep->owner = owner;
    unlock(ep);
}

/* No poll follows the replies that `serve` sends, so they are uncorked here. */
static void call_owner(nf_endpoint *ep) {
    struct session *s = &ep->session;
    ep->socket_polls = s->socket_polls;
    ep->serving = true;
    leave(ep);
    ep->serve(ep->owner);
    enter(ep);
    if (s->link_count) pairs_uncork(s);
}

/* More requests are likely to follow the one that was served, and the daemon would wake this thread for each
 * only after a millisecond. So the thread listens to the program's doorbell. Returns false if a record
 * came. */
static bool arm_for_serving(struct session *s) { return ring_arm(&s->inbound) && direct_rings_arm(s); }

/* The daemon wakes this thread when the program has left records unread. */
void *background_main(void *endpoint) {
    nf_endpoint *ep = endpoint;
    (void)use_short_slices(true); /* if that is refused, this thread only waits longer for the core */
    struct session *s = enter(ep);
    bool called = true; /* the thread was woken for work, or its last step left some */
    for (int64_t last_activity = -1, acked_at = 0; ep->running;) {
        bool program_polls = service_links(ep);
        /* With no request pending, a message is better left in its ring, where the next receive saves a
         * copy. */
        bool wanted = called || s->pending_count || s->link_count || s->due != NF_NEVER;
        int found = wanted && !program_polls ? session_step(s, false) : 0;
        if (s->done && ep->serve) call_owner(ep);
        int64_t now = monotonic();
        if (s->owes_acks && (!program_polls || now - acked_at >= POLL_PERIOD)) {
            pairs_acknowledge(s);
            session_resume(s);
            acked_at = now;
        }
        ep->background_has_links = !program_polls;
        ep->socket_polls = s->socket_polls;
        /* Only idle rings are armed, since each wake-up that we ask for also wakes the daemon. */
        if (!found && s->direct_activity == last_activity && rings_need_polling(s)) direct_rings_arm(s);
        /* Keep polling while the rings are in use, or each of the program's receives would have to wake this
         * thread again. */
        bool watching = program_polls || rings_need_polling(s) ||
                        (s->direct_activity != last_activity && !list_empty(&s->watched_rings));
        last_activity = s->direct_activity;
        ep->alarm = watching ? min(s->due, now + POLL_PERIOD) : s->due;
        int64_t time = !program_polls && !found && pairs_ready(s) ? 0 : ep->alarm - now;
        bool keeps_serving = ep->serving && !ep->leader && !ep->listening && s->state != SESSION_FAILED;
        if (keeps_serving && !found && !arm_for_serving(s)) time = 0;
        int doorbells[] = {ep->config.thread, s->sockets.timer, keeps_serving ? ep->config.own : -1};
        int links = program_polls ? -1 : s->sockets.poller;
        wake_concerned(ep);
        bool has_completions = s->done && !ep->serve;
        leave(ep);
        if (has_completions) signal_eventfd(ep->config.notify);
        called = found > 0 || time <= 0 || sleep_on(doorbells, links, time);
        enter(ep);
        /* This thread may have drained a signal that was meant for the program. */
        if (keeps_serving && has_sleeper(ep)) wake_program(ep);
    }
    leave(ep);
    return NULL;
}
