/* What names stand for: addresses and their lives, and the regions of shared memory. */
#include "state/session.h"

enum { REMEMBERED = 3840 }; /* contacts with no life. The binding lets 256 more come between two calls */

/* An address or a reason, kept once. */
struct text {
    struct keyed hash;
    struct contact *contact;
    size_t length;
    char bytes[];
};

static struct text *intern(struct session *s, const char *bytes, size_t length) {
    uint64_t hash = 0;
    for (size_t i = 0; i < length; i++) hash = hash_mix(hash + (unsigned char)bytes[i]);
    for (struct keyed *item = table_find(&s->texts, (int64_t)hash); item; item = item->next) {
        struct text *text = container_of(item, struct text, hash);
        if (text->length == length && !memcmp(text->bytes, bytes, length)) return text;
    }
    struct text *text = calloc(1, sizeof *text + length + 1);
    if (!text) return NULL;
    memcpy(text->bytes, bytes, text->length = length);
    table_add(&s->texts, &text->hash, (int64_t)hash);
    return text;
}

const char *directory_intern(struct session *s, const char *text, size_t length) {
    struct text *kept = intern(s, text, length);
    return kept ? kept->bytes : "there was no memory to keep the reason";
}

static void set_departed(struct session *s, struct contact *contact, bool departed) {
    s->departed_count += departed - !list_empty(&contact->departed);
    list_remove(&contact->departed);
    if (departed) list_insert(&s->departed, &contact->departed);
}

struct contact *directory_contact(struct session *s, const char *address, size_t length) {
    struct text *text = intern(s, address, length);
    if (text && !text->contact && (text->contact = calloc(1, sizeof *text->contact))) {
        text->contact->public.address = text->bytes;
        list_init(&text->contact->unbound);
        list_init(&text->contact->watchers);
        list_init(&text->contact->discard);
        list_init(&text->contact->departed);
        set_departed(s, text->contact, true);
    }
    return text ? text->contact : NULL;
}

static void ask(struct session *s, struct contact *contact, int64_t patience) {
    s->asking++;
    contact->asked = s->serial;
    struct record bind = {.kind = R_BIND, .flags = contact->public.has_lived ? F_ONCE : 0, .size = patience};
    bind.length = (uint32_t)strlen(contact->public.address);
    outbox_put(s, &bind, contact->public.address);
}

static void answered(struct session *s, struct contact *contact) {
    s->asking -= contact->asked != 0;
    contact->asked = 0;
}

/* Keep a request until its peer has a life. A receive is posted meanwhile, as an earlier life's message may
 * yet be put back. False if it was refused, and is done. */
bool directory_await(struct session *s, nf_request *request) {
    struct contact *contact = peer_of(request);
    if (!contact->asked && s->asking >= MAX_LOOKUPS) {
        request_finish(s, request, NF_LIMIT, "the endpoint waits for 65536 absent names");
        return false;
    }
    int64_t patience = contact->last ? 0 : s->connect_timeout; /* nothing waits for the dead */
    bool matches = NF_RECEIVE <= request->kind && request->kind <= NF_CLAIM;
    request->progress = s->driver->now(s) + patience;
    request_move(s, request, matches ? NF_POSTED : NF_UNBOUND, &contact->unbound);
    if (!contact->asked) ask(s, contact, patience);
    return true;
}

struct life *directory_bind(struct session *s, struct contact *contact, int64_t handle) {
    struct life *life = calloc(1, sizeof *life);
    if (!life) return NULL;
    life->contact = contact;
    list_init(&life->superseded);
    contact->lives++;
    set_departed(s, contact, false);
    life->ask_at = s->direct_after;
    table_add(&s->lives, &life->handle, handle);
    answered(s, contact);
    return contact->life = life;
}

/* Forgetting. */

/* For one that has ended. */
static bool is_idle(const struct life *life) {
    return !life->uses && !life->pair && !life->out && (!life->in || life->in->state == ROUTE_CORRUPT);
}

static void free_life(struct session *s, struct life *life) {
    s->recent = NULL;
    life->contact->lives--;
    list_remove(&life->superseded);
    table_remove(&s->lives, &life->handle);
    free(life->in);
    free(life);
}

/* Looks at the first few, and sends those that are still in use to the back. */
static void free_superseded(struct session *s, int looks) {
    struct link *link = s->superseded.next;
    for (struct link *next; looks-- && link != &s->superseded; link = next) {
        struct life *life = container_of(link, struct life, superseded);
        next = link->next;
        list_remove(link);
        if (is_idle(life))
            free_life(s, life);
        else
            list_insert(&s->superseded, link);
    }
}

/* A contact keeps the latest life that has ended, for its reason, and earlier ones while they are in use. */
void directory_end(struct session *s, struct life *life) {
    struct contact *contact = life->contact;
    if (contact->last) list_insert(&s->superseded, &contact->last->superseded);
    contact->life = NULL;
    contact->last = life;
    set_departed(s, contact, true);
    free_superseded(s, 4);
}

/* The latest discard stays, so that a flush still reports a loss. */
static bool is_forgettable(const struct session *s, const struct contact *contact) {
    if (contact->public.has_lived || contact->asked || contact->posted || !list_empty(&contact->unbound))
        return false;
    if (s->discards.prev == &contact->discard) return false;
    return !contact->last || (contact->lives == 1 && is_idle(contact->last));
}

bool directory_forget(struct session *s, bool (*let_go)(nf_contact *, void *), void *argument) {
    if (s->done) return false;
    struct link *link = s->departed.next;
    for (int64_t excess = s->departed_count - REMEMBERED; excess > 0; excess--) {
        struct contact *contact = container_of(link, struct contact, departed);
        link = link->next;
        if (!is_forgettable(s, contact) || !let_go(&contact->public, argument)) continue;
        struct text *text = container_of(contact->public.address, struct text, bytes);
        if (contact->last) free_life(s, contact->last);
        list_remove(&contact->discard);
        set_departed(s, contact, false);
        free(contact);
        table_remove(&s->texts, &text->hash);
        free(text);
    }
    return true;
}

/* Fail the requests whose time is up, and ask again for the others. */
void directory_absent(struct session *s, struct contact *contact, const char *reason) {
    int64_t now = s->driver->now(s), earliest = NF_NEVER;
    for (struct link *link = contact->unbound.next, *next; link != &contact->unbound; link = next) {
        nf_request *request = container_of(link, nf_request, waiting);
        next = link->next;
        if (request->envelope.order > contact->asked ||
            (!contact->public.has_lived && request->progress > now))
            earliest = min(earliest, request->progress);
        else if (request->kind == NF_WATCH && contact->last)
            request_finish(s, request, NF_OK, NULL);
        else
            request_finish(s, request, NF_LOST, contact->last ? contact->last->ending : reason);
    }
    answered(s, contact);
    if (!list_empty(&contact->unbound)) ask(s, contact, earliest > now ? earliest - now : 0);
}

bool directory_region(struct session *s, int64_t number, void *base, int64_t size) {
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

/* Where the daemon finds a buffer, or -1 if it is private. */
int64_t directory_place(const struct session *s, const void *buffer, int64_t size) {
    for (int i = 0; i < s->region_count; i++) {
        const struct region *region = &s->regions[i];
        if (region->start <= (uintptr_t)buffer && (uintptr_t)buffer + (uintptr_t)size <= region->end)
            return region->number << OFFSET_BITS | (int64_t)((uintptr_t)buffer - region->start);
    }
    return -1;
}

void directory_free(struct session *s) {
    for (struct keyed *item = table_clear(&s->texts), *next; item; item = next) {
        next = item->next;
        free(container_of(item, struct text, hash)->contact);
        free(item);
    }
    for (struct keyed *item = table_clear(&s->lives), *next; item; item = next) {
        next = item->next;
        free(container_of(item, struct life, handle)->in);
        free(container_of(item, struct life, handle)->out);
        pair_free(s, container_of(item, struct life, handle)->pair);
        free(item);
    }
    free(s->regions);
}
