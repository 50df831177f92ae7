/* The calls of nf.h about contacts, their lives, and regions of shared memory. */
#include "endpoint/internal.h"

nf_contact *nf_contact_at(nf_endpoint *ep, const char *address) {
    struct contact *contact = directory_contact(enter(ep), address, strlen(address));
    leave(ep);
    return (nf_contact *)contact;
}

bool nf_forget(nf_endpoint *ep, bool (*let_go)(nf_contact *, void *), void *argument) {
    bool done = directory_forget(enter(ep), let_go, argument);
    leave(ep);
    return done;
}

const char *nf_ending(nf_endpoint *ep, nf_contact *contact, int64_t handle) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)contact;
    struct life *life = handle ? directory_life_of(s, known, handle) : known->life ? NULL : known->last;
    const char *end_reason = life ? life->end_reason : NULL;
    leave(ep);
    return end_reason;
}

const char *nf_take_discard(nf_endpoint *ep, nf_contact **contact) {
    struct session *s = enter(ep);
    struct contact *known = (struct contact *)*contact;
    if (!known && !list_empty(&s->discards)) known = container_of(s->discards.next, struct contact, discard);
    const char *reason = known && !list_empty(&known->discard) ? known->last->end_reason : NULL;
    if (reason) list_remove(&known->discard);
    *contact = (nf_contact *)known;
    leave(ep);
    return reason;
}

bool nf_region(nf_endpoint *ep, int64_t number, void *base, int64_t size) {
    bool kept = region_set(enter(ep), number, base, size);
    leave(ep);
    return kept;
}
