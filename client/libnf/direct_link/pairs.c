/* Work that progress does on all pairs at once. */
#include "direct_link/internal.h"

void pairs_transmit(struct session *s) {
    const struct link *last = s->to_transmit.prev;
    for (bool more = true; more;) {
        struct pair *pair = container_of(s->to_transmit.next, struct pair, to_transmit);
        more = &pair->to_transmit != last;
        list_remove(&pair->to_transmit);
        if (pair->state != PAIR_BROKEN) pair_transmit(s, pair);
        if (pair->state == PAIR_BROKEN) pair_unlink(s, pair);
    }
}

/* The program has turned from sending to waiting, which also ends each pair's burst. */
void pairs_uncork(struct session *s) {
    s->polls++;
    while (!list_empty(&s->corked)) transmit_log(s, container_of(s->corked.next, struct pair, corked));
}

void pairs_acknowledge(struct session *s) {
    s->owes_acks = false;
    for (struct link *each = s->pairs.next; each != &s->pairs; each = each->next) {
        struct pair *pair = container_of(each, struct pair, linked);
        for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++)
            if (link->taken != link->taken_acked ||
                (link == pair->links && pair->refunded != pair->refunded_acked))
                link_acknowledge(s, link);
    }
}

/* A flush waits only for what the daemon sends, so the daemon must send every unacknowledged record. */
void pairs_replay(struct session *s) {
    for (struct link *each = s->pairs.next; each != &s->pairs; each = each->next)
        pair_replay(s, container_of(each, struct pair, linked));
}
