/* The calls of nf.h for a program that sleeps in its own event loop. */
#include "endpoint/internal.h"

int nf_doorbell(nf_endpoint *ep) {
    int doorbell = sockets_doorbell(&enter(ep)->sockets, ep->config.own);
    unlock(ep);
    return doorbell;
}

bool nf_spin(nf_endpoint *ep, int64_t deadline) {
    bool came = false;
    enter(ep);
    if (!ep->leader) {
        ep->idle_since = monotonic();
        came = leader_spin(ep, ep->idle_since, deadline);
        ep->idle_until = came ? 0 : monotonic();
        leader_step_down(ep);
    }
    leave(ep);
    return came;
}

bool nf_listen(nf_endpoint *ep, bool on) {
    struct session *s = enter(ep);
    /* The result tells the loop of any work, so its doorbell need not be signalled during this call. */
    ep->listening = false;
    /* Use up epoll's events, or the descriptor of nf_doorbell would stay readable. */
    if (s->link_count && !on) links_poll(s, true);
    bool quiet = !(on || ep->leader) || s->state == SESSION_FAILED || arm_all_routes(s);
    wake_concerned(ep);
    ep->listening = on;
    unlock(ep);
    return quiet;
}

void nf_slept(nf_endpoint *ep, int64_t time) {
    enter(ep);
    if (!ep->leader) spin_learn(&ep->spinner, time + ep->spinner.limit);
    leave(ep);
}
