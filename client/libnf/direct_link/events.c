/* The epoll set of the links. */
#include "direct_link/internal.h"

void links_take_events(struct session *s) {
    struct socket_event events[MAX_EVENTS];
    for (int count = MAX_EVENTS; count == MAX_EVENTS;) {
        count = sockets_poll(&s->sockets, events);
        for (int i = 0; i < count; i++) {
            struct direct_link *link = events[i].owner;
            if (events[i].writable && link->unsent) pair_talk(s, link->pair);
            if (!events[i].readable) continue;
            link->drained = false;
            link_hear(s, link);
        }
    }
}

/* The kernel notifies an epoll set of every packet, which costs the sender as much as a system call. So a
 * link that brings many packets in a row leaves the set, and is read at every poll instead. It returns when
 * another link brings a packet, or when a thread is about to sleep. */
void pairs_favour(struct session *s) {
    socket_unwatch(&s->sockets, s->speaker->socket);
    s->favoured = true;
}

void pairs_end_streak(struct session *s) {
    if (s->favoured && !socket_watch(&s->sockets, s->speaker->socket, s->speaker))
        pair_break(s, s->speaker->pair);
    s->favoured = false;
    s->streak = 0;
}
