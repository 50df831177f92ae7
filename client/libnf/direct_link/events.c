/* The epoll set of the links. */
#include "direct_link/internal.h"

void links_take_events(struct session *s) {
    struct socket_event events[MAX_EVENTS];
    for (int count = MAX_EVENTS; count == MAX_EVENTS;) {
        count = sockets_poll(&s->sockets, events);
        for (int i = 0; i < count; i++) {
            struct direct_link *link = events[i].owner;
            if (events[i].writable && link->unsent) pair_queue_transmit(s, link->pair);
            if (!events[i].readable) continue;
            link->drained = false;
            link_queue_read(s, link);
        }
    }
}

/* The kernel notifies an epoll set of every packet, which costs the sender as much as a system call. So a
 * link that brings many packets in a row leaves the set, and is read at every poll instead. It returns when
 * another link brings a packet, or when a thread is about to sleep. */
void links_start_busy_polling(struct session *s) {
    socket_unwatch(&s->sockets, s->last_read->socket);
    s->busy_polling = true;
}

void links_end_streak(struct session *s) {
    if (s->busy_polling && !socket_watch(&s->sockets, s->last_read->socket, s->last_read))
        pair_break(s, s->last_read->pair);
    s->busy_polling = false;
    s->streak = 0;
}
