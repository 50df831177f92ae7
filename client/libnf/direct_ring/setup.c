/* Sets up either end of a direct ring. */
#include "direct_ring/internal.h"

#include <sys/mman.h>

/* No child inherits the secret's page, since a descendant may get our pid once we are dead. */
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

void direct_rings_free(struct session *s) {
    if (s->secret) munmap(s->secret, sizeof *s->secret);
}

bool direct_ring_connect(struct session *s, struct life *life, const struct record *record) {
    bool writes = record->flags & F_SHARED;
    struct direct_ring **end = writes ? &life->out : &life->in;
    if (*end || record->shared_offset % DIRECT_HEADER ||
        record->shared_offset > s->pool_size - DIRECT_HEADER - DIRECT_RING) {
        s->broken = "its daemon named a direct ring that cannot be";
        return true;
    }
    struct direct_ring *direct = *end = calloc(1, sizeof *direct);
    if (!direct) return false;
    struct direct_header *header = direct->header = (struct direct_header *)(s->pool + record->shared_offset);
    direct->ring = (struct ring){&header->words, (char *)header + DIRECT_HEADER, DIRECT_RING, 0, 0};
    bool annexed = record->offset && record->offset <= s->pool_size - DIRECT_ANNEX;
    direct->annex = annexed ? s->pool + record->offset : NULL;
    if (!writes) atomic_store(&header->annexed, annexed);
    atomic_store(writes ? &header->offers_again : &header->takes_again, (record->flags & F_AGAIN) != 0);
    direct->life = life;
    direct->offset = record->shared_offset;
    direct->word = writes ? &header->answers : &header->words.tail;
    direct->state = writes ? RING_BYPASSED : RING_CURRENT;
    list_init(&direct->watched);
    direct_ring_watch(s, direct, !writes);
    if (!writes) return true;
    /* Without a secret, long messages go through the daemon. */
    if (s->secret || make_secret(s)) {
        atomic_store(&header->secret, *s->secret);
        atomic_store(&header->address, (intptr_t)s->secret);
        atomic_store(&header->pid, s->pid);
    }
    /* The reader tests its access to our memory at the first MARK, and no offer is made before that test. */
    direct_ring_start_epoch(s, direct);
    return true;
}
