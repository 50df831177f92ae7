/* The calls of nf.h that make progress without waiting for a peer. */
#include "endpoint/internal.h"

enum {
    LINK_POLL_GAP = 8, /* microseconds between polls of the direct links, while the program tests amid work */
    SPINS_SKIPPED = 32, /* calls of nf_progress that skip the brief spin, after one that found nothing */
};

/* A program that tests amid its work would otherwise spend most of its time in system calls. */
static void poll_links_if_due(nf_endpoint *ep) {
    int64_t now = monotonic();
    pairs_uncork(&ep->session);
    if (now - ep->links_polled_at < LINK_POLL_GAP) return;
    ep->links_polled_at = now;
    links_poll(&ep->session, false);
}

/* A peer on this node often answers in less time than the caller would take to release its locks and take
 * them again. So this spin keeps the lock. */
bool spin_on_rings(nf_endpoint *ep) {
    if (!ep->alone || ep->leader || list_empty(&ep->session.watched_rings)) return false;
    for (int spins = EAGER_SPINS; spins; spins--) {
        if (session_ready(&ep->session)) return true;
        spin_relax();
    }
    return false;
}

ALWAYS_INLINE int poll_once(nf_endpoint *ep) {
    struct session *s = &ep->session;
    ep->serving = false;
    if (s->link_count && ep->testing)
        poll_links_if_due(ep);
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
    bool taken = false;
    if (patient && !list_empty(&s->watched_rings) && !s->link_count && !s->done && --ep->spins_to_skip < 0) {
        ep->spins_to_skip = spin_on_rings(ep) ? 0 : SPINS_SKIPPED;
        ep->serving = false;
        taken = session_short_step(s);
    }
    int found = taken && s->done ? 1 : poll_once(ep) | taken;
    wake_and_forward(ep, false);
    if (s->done) *batch = reap(ep, count);
    unlock(ep);
    return found;
}

int64_t nf_due(nf_endpoint *ep) {
    const struct session *s = &ep->session;
    return s->owes_acks || !list_empty(&s->corked) || pairs_ready(s) ? 0 : s->due;
}
