/* The background thread, which makes progress while the program computes. */
#include "base/time_slice.h"
#include "endpoint/internal.h"

enum {
    POLL_PERIOD = 10000
}; /* microseconds between the thread's looks at direct rings and links that are in use */

/* Send what is corked, and poll the links unless the program does. Returns whether the program does. */
static bool service_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!s->link_count) return false;
    bool used = s->socket_polls != ep->socket_polls;
    pairs_uncork(s);
    if (!used) links_poll(s, true);
    return used;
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
 * only after a millisecond. So the thread listens to the program's doorbell. Returns false if a record came.
 */
static bool arm_for_serving(struct session *s) { return ring_arm(&s->inbound) && direct_rings_arm(s); }

/* The daemon wakes this thread when the program has left records unread. */
void *background_main(void *endpoint) {
    nf_endpoint *ep = endpoint;
    (void)use_short_slices(true); /* if that is refused, this thread only waits longer for the core */
    struct session *s = enter(ep);
    bool called = true; /* by the daemon or by a link, or the last step left work */
    for (int64_t direct_activity = -1, acked_at = 0; ep->running;) {
        bool used = service_links(ep);
        /* A message that no request waits for is better left where the program's next receive will find it.
         */
        bool wanted = called || s->pending_count || s->link_count || s->due != NF_NEVER;
        int found = wanted && !used ? session_step(s, false) : 0;
        if (s->done && ep->serve) call_owner(ep);
        int64_t now = monotonic();
        if (s->owes_acks && (!used || now - acked_at >= POLL_PERIOD)) {
            pairs_acknowledge(s);
            session_resume(s);
            acked_at = now;
        }
        ep->background_has_links = !used;
        ep->socket_polls = s->socket_polls;
        /* Rings that are in use are left alone, since each wake-up that we ask for costs the daemon one. */
        if (!found && s->direct_activity == direct_activity && rings_need_polling(s)) direct_rings_arm(s);
        /* It stays on the watch while they are, or each of the program's receives would wake it anew. */
        bool watching = used || rings_need_polling(s) ||
                        (s->direct_activity != direct_activity && !list_empty(&s->watched_rings));
        direct_activity = s->direct_activity;
        ep->alarm = watching ? min(s->due, now + POLL_PERIOD) : s->due;
        int64_t time = !used && !found && pairs_ready(s) ? 0 : ep->alarm - now;
        bool keeps_serving = ep->serving && !ep->leader && !ep->listening && s->state != SESSION_FAILED;
        if (keeps_serving && !found && !arm_for_serving(s)) time = 0;
        int doorbells[] = {ep->config.thread, s->sockets.timer, keeps_serving ? ep->config.own : -1};
        int links = used ? -1 : s->sockets.poller;
        wake_concerned(ep);
        bool has_completions = s->done && !ep->serve;
        leave(ep);
        if (has_completions) signal_eventfd(ep->config.notify);
        called = found > 0 || time <= 0 || sleep_on(doorbells, links, time);
        enter(ep);
        if (keeps_serving && has_sleeper(ep)) wake_program(ep); /* we may have taken its ring */
    }
    leave(ep);
    return NULL;
}
