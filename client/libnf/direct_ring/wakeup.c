/* Which direct rings are polled, and how their ends wake each other: the daemon acts as their doorbell. */
#include "direct_ring/internal.h"

void direct_tell(struct session *s, const struct route *route, enum record_kind kind, int flags) {
    outbox_put(s, &(struct record){.kind = kind, .flags = flags, .shared_offset = route->place}, NULL);
}

void direct_watch(struct session *s, struct route *route, bool on) {
    list_remove(&route->watched);
    if (on) list_insert(&s->routes, &route->watched);
    s->dozing = false;
    s->stirred++;
}

bool direct_doze(struct session *s) {
    bool quiet = true;
    for (struct link *link = s->routes.next; link != &s->routes; link = link->next) {
        struct route *route = container_of(link, struct route, watched);
        struct ring_words *words = &route->header->words;
        /* Pairs with the fence in ring_take_sleeper, or the count in direct_fetch. */
        atomic_store(route == route->life->in ? &words->asleep : &words->wants_room, 1);
        quiet &= atomic_load(route->word) == route->seen;
    }
    return s->dozing = quiet;
}
