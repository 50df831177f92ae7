/* Which direct rings are polled, and how their ends wake each other: the daemon acts as their doorbell. */
#include "direct_ring/internal.h"

void direct_ring_notify(struct session *s, const struct direct_ring *direct, enum record_kind kind,
                        int flags) {
    outbox_put(s, &(struct record){.kind = kind, .flags = flags, .shared_offset = direct->offset}, NULL);
}

void direct_ring_watch(struct session *s, struct direct_ring *direct, bool on) {
    list_remove(&direct->watched);
    if (on) list_insert(&s->watched_rings, &direct->watched);
    s->rings_armed = false;
    s->direct_activity++;
}

bool direct_rings_arm(struct session *s) {
    bool quiet = true;
    for (struct link *link = s->watched_rings.next; link != &s->watched_rings; link = link->next) {
        struct direct_ring *direct = container_of(link, struct direct_ring, watched);
        struct ring_words *words = &direct->header->words;
        /* Pairs with the fence in ring_claim_wakeup, or the count in direct_ring_fetch. */
        atomic_store(direct == direct->life->in ? &words->asleep : &words->wants_room, 1);
        quiet &= atomic_load(direct->word) == direct->seen;
    }
    return s->rings_armed = quiet;
}
