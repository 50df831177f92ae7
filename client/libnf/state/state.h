/* The state layer: the structures that all higher layers share, and the operations that keep them
 * consistent. */
#pragma once

#include "state/contact.h"
#include "state/direct_ring.h"
#include "state/message.h"
#include "state/pair.h"
#include "state/run.h"
#include "state/session.h"

/* The longest that a request waits for a third process, which may be stopped. In microseconds. */
enum { LONGEST_HOLD = 100000 };

/* outbox.c: records for the daemon. */

/* Write a record to the ring. Returns false if it has no room, or if earlier records wait for room. */
ALWAYS_INLINE bool outbox_try(struct session *s, const struct record *record, const void *payload) {
    if (s->overflow_end || !ring_write(&s->submissions, record, payload)) return false;
    return s->doorbell_due = true;
}
/* These keep a record that finds no room, and outbox_retry writes it later. */
void outbox_put(struct session *s, const struct record *record, const void *payload);
void outbox_put_simple(struct session *s, enum record_kind kind, const struct life *life, int64_t message,
                       int flags);
void outbox_receipt(struct session *s, struct life *life, int64_t size);
void outbox_retry(struct session *s);
/* Make sure that putting `size` bytes of records will need no memory. */
bool outbox_reserve(struct session *s, int64_t size);

/* request.c: the states of a request. */

/* The library's own flags, beside enum nf_flags. */
enum {
    DETACHED = 1 << 16, /* the library made the request, and frees it */
    CLAIMED = 1 << 17,  /* a receive for a claimed message, which can match no other */
    IN_PLACE = 1 << 18, /* a send whose buffer the daemon reads */
    LINKED = 1 << 19,   /* a send whose payload goes by direct links */
};

void request_enter(struct session *s, nf_request *request);
/* Change the state. With a `list`, the request waits there from now on, just before that link. */
void request_move(struct session *s, nf_request *request, enum nf_state state, struct link *list);
void request_link(struct session *s, nf_request *send, bool linked);
void request_finish(struct session *s, nf_request *request, enum nf_status status, const char *reason);
/* The number by which the daemon knows the request. The first call assigns it. */
int64_t request_id(struct session *s, nf_request *request);
nf_request *request_find(struct session *s, int64_t id);

/* Returns false if `life` is NULL. */
static inline bool request_bind(nf_request *request, struct life *life) {
    if (life) life->uses++;
    request->life = life;
    return life;
}

static inline nf_request *first_waiting(struct link *list) {
    return list_empty(list) ? NULL : container_of(list->next, nf_request, waiting);
}

/* Queue a collective for collective_resume. */
static inline void run_mark_ready(struct session *s, struct run *run) {
    if (list_empty(&run->ready)) list_insert(&s->ready_runs, &run->ready);
}

/* offer.c: what every route needs for a rendezvous send. */

/* The payload from `offset`: `size` bytes, or fewer where a part of an NF_GATHER send ends. */
struct iovec offer_span(const nf_request *send, int64_t offset, int64_t size);
/* Have the daemon carry the rest of a send that had the id `offer` on a direct ring or link. */
void offer_again_by_daemon(struct session *s, nf_request *send, int64_t offer);
/* Take an offer back from the daemon, and finish its send as cancelled. */
void offer_withdraw(struct session *s, nf_request *send);

/* directory.c: addresses and their lives. */

struct contact *directory_contact(struct session *s, const char *address, size_t length);
/* A copy of the text that lasts as long as the session. */
const char *directory_intern(struct session *s, const char *text, size_t length);
/* Ask the daemon for the request's peer, and keep the request until the answer comes. */
void directory_await(struct session *s, nf_request *request);
/* These take the daemon's BOUND, ABSENT and ENDED. */
struct life *directory_bind(struct session *s, struct contact *contact, int64_t handle);
void directory_absent(struct session *s, struct contact *contact, const char *reason);
void directory_end(struct session *s, struct life *life);
bool directory_forget(struct session *s, bool (*let_go)(nf_contact *, void *), void *argument);
void directory_free_contacts(struct session *s);

static inline struct life *directory_life(struct session *s, int64_t handle) {
    if (s->recent && s->recent->handle.key == handle) return s->recent;
    struct keyed *found = table_find(&s->lives, handle);
    return s->recent = found ? container_of(found, struct life, handle) : NULL;
}

/* A life that has been forgotten has ended, so the contact's latest ended life stands in for it. */
static inline struct life *directory_life_of(struct session *s, struct contact *contact, int64_t handle) {
    struct life *life = directory_life(s, handle);
    return life ? life : contact->last;
}

/* regions.c: memory that is shared with the daemon. */

bool region_set(struct session *s, int64_t number, void *base, int64_t size);
/* The `shared_offset` at which the daemon finds a buffer, or -1 if the buffer is private. */
int64_t region_offset(const struct session *s, const void *buffer, int64_t size);
