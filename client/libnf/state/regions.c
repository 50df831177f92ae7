/* The regions of `alloc()` memory, in which the daemon reads and writes buffers without a bounce buffer. */
#include "state/state.h"

/* A size of 0 removes the region. Returns false without memory. */
bool region_set(struct session *s, int64_t number, void *base, int64_t size) {
    if (size) {
        struct region *more = realloc(s->regions, (size_t)(s->region_count + 1) * sizeof *more);
        if (!more) return false;
        s->regions = more;
        more[s->region_count++] = (struct region){number, (uintptr_t)base, (uintptr_t)base + (uintptr_t)size};
        return true;
    }
    for (int i = 0; i < s->region_count; i++)
        if (s->regions[i].number == number) s->regions[i] = s->regions[--s->region_count];
    outbox_put(s, &(struct record){.kind = R_FREE, .shared_offset = number << OFFSET_BITS}, NULL);
    return true;
}

int64_t region_offset(const struct session *s, const void *buffer, int64_t size) {
    for (int i = 0; i < s->region_count; i++) {
        const struct region *region = &s->regions[i];
        if (region->start <= (uintptr_t)buffer && (uintptr_t)buffer + (uintptr_t)size <= region->end)
            return region->number << OFFSET_BITS | (int64_t)((uintptr_t)buffer - region->start);
    }
    return -1;
}
