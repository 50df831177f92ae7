/* What both ends of a direct ring do: begin, and ask to be woken. The daemon is their doorbell. */
#include "state/session.h"

#include <sys/mman.h>

void direct_tell(struct session *s, const struct route *route, enum record_kind kind, int flags) {
    outbox_put(s, &(struct record){.kind = kind, .flags = flags, .shared_offset = route->place}, NULL);
}

void direct_watch(struct session *s, struct route *route, bool on) {
    list_remove(&route->watched);
    if (on) list_insert(&s->routes, &route->watched);
    s->dozing = false;
    s->stirred++;
}

/* The secret has a page that no child inherits, since a child's child may get our pid once we are dead. */
static bool make_secret(struct session *s) {
    int64_t *page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return false;
    if (madvise(page, sizeof *page, MADV_DONTFORK)) {
        munmap(page, sizeof *page);
        return false;
    }
    *page = (int64_t)hash_mix(hash_mix((uint64_t)s->driver->now(s)) + (uintptr_t)page) | 1;
    s->secret = page;
    return true;
}

void direct_free(struct session *s) {
    if (s->secret) munmap(s->secret, sizeof *s->secret);
}

/* Take the daemon's CONNECT. False without memory. */
bool direct_connect(struct session *s, struct life *life, const struct record *record) {
    bool writes = record->flags & F_SHARED;
    struct route **end = writes ? &life->out : &life->in;
    if (*end || record->shared_offset % DIRECT_HEADER ||
        record->shared_offset > s->pool_size - DIRECT_HEADER - DIRECT_RING) {
        s->broken = "its daemon named a direct ring that cannot be";
        return true;
    }
    struct route *route = *end = calloc(1, sizeof *route);
    if (!route) return false;
    struct direct_header *header = route->header = (struct direct_header *)(s->pool + record->shared_offset);
    route->ring = (struct ring){&header->words, (char *)header + DIRECT_HEADER, DIRECT_RING, 0, 0};
    bool annexed = record->offset && record->offset <= s->pool_size - DIRECT_ANNEX;
    route->annex = annexed ? s->pool + record->offset : NULL;
    if (!writes) atomic_store(&header->annexed, annexed);
    atomic_store(writes ? &header->offers_again : &header->takes_again, (record->flags & F_AGAIN) != 0);
    route->life = life;
    route->place = record->shared_offset;
    route->word = writes ? &header->answers : &header->words.tail;
    route->state = writes ? ROUTE_PASSED : ROUTE_CURRENT;
    list_init(&route->watched);
    direct_watch(s, route, !writes);
    if (!writes) return true;
    if (s->secret || make_secret(s)) { /* without one, long messages go through the daemon */
        atomic_store(&header->secret, *s->secret);
        atomic_store(&header->address, (intptr_t)s->secret);
        atomic_store(&header->pid, s->pid);
    }
    direct_mark(s, route); /* or a pair with only long messages would never find itself readable */
    return true;
}

/* Ask the other end of every ring for a NUDGE. False if work came first. */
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
