/* Sleeps on doorbells, and wakes each thread that a change in the session concerns. */
#include "endpoint/internal.h"

#include <poll.h>

enum {
    CORK_TIME = 120, /* microseconds until the background thread is woken for a corked send */
    STREAK = 16,     /* reads of one link in a row, after which it leaves the epoll set */
};

bool sleep_on(const int doorbells[3], int links, int64_t time) {
    struct pollfd all[] = {
        {doorbells[0], POLLIN, 0}, {doorbells[1], POLLIN, 0}, {doorbells[2], POLLIN, 0}, {links, POLLIN, 0}};
    struct timespec span = {time / 1000000, time % 1000000 * 1000};
    char drained[512];
    bool signalled = false;
    ppoll(all, 4, &span, NULL);
    for (int i = 0; i < 3; i++)
        signalled |= all[i].revents & POLLIN && read(doorbells[i], drained, sizeof drained) > 0;
    return signalled || all[3].revents;
}

void wake_followers(nf_endpoint *ep) {
    if (!ep->followers) return;
    ep->turn++;
    syscall(SYS_futex, &ep->turn, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

void wake_threads(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (s->broken) session_fail(s, s->broken);
    /* A thread that sleeps must be woken by every direct ring, also by one that was added since. */
    if (has_sleeper(ep) && rings_need_polling(s) && !direct_rings_arm(s)) wake_program(ep);
    if (s->completions != atomic_load_explicit(&ep->completions, memory_order_relaxed)) {
        /* Relaxed, since a reader takes the lock before it looks at the requests. */
        atomic_store_explicit(&ep->completions, s->completions, memory_order_relaxed);
        if (ep->leader == SLEEPING) signal_eventfd(ep->leader_doorbell);
        wake_followers(ep);
    }
    if (s->due < ep->alarm || (ep->alarm == NF_NEVER && rings_need_polling(s))) {
        ep->alarm = min(s->due, NF_NEVER - 1);
        wake_background(ep);
    }
}

void wake_for_links(nf_endpoint *ep) {
    struct session *s = &ep->session;
    if (!list_empty(&s->corked) && !ep->corked) {
        int64_t now = container_of(s->corked.next, struct pair, corked)->last_send;
        if (ep->uncork_at < now + CORK_TIME / 2) {
            ep->uncork_at = now + CORK_TIME;
            sockets_set_timer(&s->sockets, CORK_TIME);
        }
    }
    ep->corked = !list_empty(&s->corked);
    if (ep->background_has_links && s->socket_polls != ep->socket_polls) {
        ep->background_has_links = false;
        wake_background(ep);
    }
    bool sleeper = has_sleeper(ep);
    if (!sleeper && !ep->background_has_links && s->streak >= STREAK && !s->busy_polling)
        links_start_busy_polling(s);
    /* epoll will not report bytes that we have already read from a socket, or work that is queued to be
     * written. */
    if (sleeper && pairs_ready(s)) wake_program(ep);
}
