/* The progress layer: reads the three routes, and hands each record and each request to the protocol.
 *
 * After any of these calls, the caller signals the daemon's doorbell if `s->doorbell_due` is set, and calls
 * session_fail if `s->broken` is. */
#pragma once

#include "direct_link/direct_link.h"

/* lifecycle.c */
bool session_init(struct session *s, const struct nf_config *config, const struct driver *driver,
                  int64_t pid);
/* Finish every request with NF_FAILED, and refuse new ones. */
void session_fail(struct session *s, const char *reason);
void session_free(struct session *s);

/* requests.c */
void session_start(struct session *s, nf_request *request);
void session_cancel(struct session *s, nf_request *request, bool abandon);

/* take.c: the fast path of a blocking receive. See nf_take. */
int session_take(struct session *s, struct nf_envelope *wanted, struct nf_room *room);

/* reading.c */
/* Whether any ring has a record, or any link had work at the last session_poll. */
bool session_ready(struct session *s);
/* Take records until about one bounce buffer's worth has been copied. Returns 1 if there were any, 0 if not,
 * and -1 if the next one needs memory that cannot be had. A `lazy` step that has finished a request stops at
 * an unexpected message, because the caller's next receive may copy that straight from the ring. */
int session_step(struct session *s, bool lazy);
/* Take one record from a direct ring, unless the daemon has records too. Returns whether it has. For a single
 * answer this is quicker than session_step, which looks for more. The session must have no direct links. */
bool session_short_step(struct session *s);
/* Take all that has arrived, but at most a ring's worth. */
void session_catch_up(struct session *s);

/* resume.c: go on with all work that the lower layers have queued, or that waited for room or for a time. */
void session_resume(struct session *s);

/* link_packets.c: find the readable links. A thread that is about to sleep must use up epoll's `events`. */
void links_poll(struct session *s, bool events);

/* While one link keeps us busy, the others are polled once in this many times. */
enum { FLOOD_POLLS = 8 };

/* Whether the links have work for session_step. */
static inline bool pairs_ready(const struct session *s) {
    return !list_empty(&s->readable) || !list_empty(&s->to_transmit);
}

/* Each poll or wait of the program begins with this. Starting a request does not, to save the system
 * calls. */
static inline void session_poll(struct session *s) {
    if (!s->link_count) return;
    pairs_uncork(s);
    if (list_empty(&s->readable) || s->polls % FLOOD_POLLS == 0) links_poll(s, false);
}
