/* The background thread, which makes progress while the program computes. */
#include "base/time_slice.h"
#include "endpoint/internal.h"

enum { LOOK = 10000 }; /* microseconds between the thread's looks at direct rings and links that are in use */

/* Send what is corked, and poll the links unless the program does. Returns whether the program does. */
static bool tend_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!s->link_count) return false;
    bool used = s->listens != ep->listens;
    pairs_uncork(s);
    if (!used) pairs_listen(s, true);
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
    ep->listens = s->listens;
    ep->on_call = true;
    leave(ep);
    ep->serve(ep->owner);
    enter(ep);
    if (s->link_count) pairs_uncork(s);
}

/* More requests are likely to follow the one that was served, and the daemon would wake this thread for each
 * only after a millisecond. So the thread listens to the program's doorbell. Returns false if a record came.
 */
static bool stand_by(struct session *s) { return ring_doze(&s->inbound) && direct_doze(s); }

/* The daemon wakes this thread when the program has left records unread. */
void *attend(void *endpoint) {
    nf_endpoint *ep = endpoint;
    (void)use_short_slices(true); /* if that is refused, this thread only waits longer for the core */
    struct session *s = enter(ep);
    bool called = true; /* by the daemon or by a link, or the last step left work */
    for (int64_t stirred = -1, acked_at = 0; ep->running;) {
        bool used = tend_links(ep);
        /* A message that no request waits for is better left where the program's next receive will find it.
         */
        bool wanted = called || s->pending_count || s->link_count || s->due != NF_NEVER;
        int found = wanted && !used ? session_step(s, false) : 0;
        if (s->done && ep->serve) call_owner(ep);
        int64_t now = monotonic();
        if (s->owes_acks && (!used || now - acked_at >= LOOK)) {
            pairs_acknowledge(s);
            session_resume(s);
            acked_at = now;
        }
        ep->deserted = !used;
        ep->listens = s->listens;
        /* Rings that are in use are left alone, since each wake-up that we ask for costs the daemon one. */
        if (!found && s->stirred == stirred && needs_a_look(s)) direct_doze(s);
        /* It stays on the watch while they are, or each of the program's receives would wake it anew. */
        bool watching = used || needs_a_look(s) || (s->stirred != stirred && !list_empty(&s->routes));
        stirred = s->stirred;
        ep->alarm = watching ? min(s->due, now + LOOK) : s->due;
        int64_t time = !used && !found && pairs_ready(s) ? 0 : ep->alarm - now;
        bool stands_by = ep->on_call && !ep->leader && !ep->listening && s->state != SESSION_FAILED;
        if (stands_by && !found && !stand_by(s)) time = 0;
        int bells[] = {ep->config.thread, s->sockets.timer, stands_by ? ep->config.own : -1};
        int links = used ? -1 : s->sockets.poller;
        announce(ep);
        bool news = s->done && !ep->serve;
        leave(ep);
        if (news) ring_eventfd(ep->config.notify);
        called = found > 0 || time <= 0 || sleep_on(bells, links, time);
        enter(ep);
        if (stands_by && has_sleeper(ep)) wake_program(ep); /* we may have taken its ring */
    }
    leave(ep);
    return NULL;
}
