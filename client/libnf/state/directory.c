/* Looks addresses up, keeps their lives, and forgets those that nothing needs any more. */
#include "state/state.h"

/* How many contacts without a life are kept. The binding calls nf_forget before 256 more have come. */
enum { REMEMBERED = 3840 };

/* An interned string: an address, or the reason for a failure. */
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

static void ask(struct session *s, struct contact *contact, int64_t timeout) {
    s->asking++;
    contact->asked = s->serial;
    struct record bind = {.kind = R_BIND, .flags = contact->public.has_lived ? F_ONCE : 0, .size = timeout};
    bind.length = (uint32_t)strlen(contact->public.address);
    outbox_put(s, &bind, contact->public.address);
}

static void answered(struct session *s, struct contact *contact) {
    s->asking -= contact->asked != 0;
    contact->asked = 0;
}

/* A receive is posted while it waits, because a message from an earlier life may yet be put back. */
void directory_await(struct session *s, nf_request *request) {
    struct contact *contact = peer_of(request);
    if (!contact->asked && s->asking >= MAX_LOOKUPS) {
        request_finish(s, request, NF_LIMIT, "the endpoint waits for 65536 absent names");
        return;
    }
    /* Only a name that has never had a life is waited for. */
    int64_t timeout = contact->last ? 0 : s->connect_timeout;
    bool matches = NF_RECEIVE <= request->kind && request->kind <= NF_CLAIM;
    request->progress = s->driver->now(s) + timeout;
    request_move(s, request, matches ? NF_POSTED : NF_UNBOUND, &contact->unbound);
    if (!contact->asked) ask(s, contact, timeout);
}

struct life *directory_bind(struct session *s, struct contact *contact, int64_t handle) {
    struct life *life = calloc(1, sizeof *life);
    if (!life) return NULL;
    life->contact = contact;
    list_init(&life->superseded);
    list_init(&life->owing);
    contact->lives++;
    set_departed(s, contact, false);
    life->ask_at = s->direct_after;
    table_add(&s->lives, &life->handle, handle);
    answered(s, contact);
    return contact->life = life;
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
            request_finish(s, request, NF_LOST, contact->last ? contact->last->end_reason : reason);
    }
    answered(s, contact);
    if (!list_empty(&contact->unbound)) ask(s, contact, earliest > now ? earliest - now : 0);
}

/* Forgetting. */

/* Whether a life that has ended can be freed. */
static bool is_idle(const struct life *life) {
    return !life->uses && list_empty(&life->owing) && !life->pair && !life->out &&
           (!life->in || life->in->state == RING_CORRUPT);
}

static void free_life(struct session *s, struct life *life) {
    s->recent = NULL;
    life->contact->lives--;
    list_remove(&life->superseded);
    table_remove(&s->lives, &life->handle);
    free(life->in);
    free(life);
}

/* Free the idle lives among the first `looks`, and move the others to the back of the list. */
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

/* A contact keeps its latest ended life, which says why it ended, and earlier ones while they are in use. */
void directory_end(struct session *s, struct life *life) {
    struct contact *contact = life->contact;
    if (contact->last) list_insert(&s->superseded, &contact->last->superseded);
    contact->life = NULL;
    contact->last = life;
    set_departed(s, contact, true);
    free_superseded(s, 4);
}

/* The contact with the latest discard is kept, so that a flush still reports a loss. */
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

void directory_free_contacts(struct session *s) {
    for (struct keyed *item = table_clear(&s->texts), *next; item; item = next) {
        next = item->next;
        free(container_of(item, struct text, hash)->contact);
        free(item);
    }
}
