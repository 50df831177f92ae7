/* Direct rings: one endpoint writes to another on its node, with no daemon on the path.
 *
 * The daemon lends each ring a slot in a pool of memory that one user's endpoints share. A short message is
 * copied through the ring, or through its annex. For a long message only the envelope is, and the reader
 * fetches the payload from the writer's own memory. docs/internals/direct-rings.md has the details.
 *
 * A message that does not suit the ring goes through the daemon, and later records must not overtake it. So
 * each record carries an epoch. After such a message the writer raises the epoch, and sends a MARK through
 * the daemon. The reader takes no record of an epoch before it has that epoch's MARK. */
#pragma once

#include "state/state.h"

/* Take the daemon's CONNECT. Returns false without memory. */
bool direct_ring_connect(struct session *s, struct life *life, const struct record *record);
void direct_rings_free(struct session *s);
/* Ask the other end of every ring to wake us. Returns false if work came first. */
bool direct_rings_arm(struct session *s);

/* The writer's end. */

/* These two return false if the message must go through the daemon. */
bool direct_ring_send(struct session *s, struct direct_ring *direct, int64_t context, int64_t tag,
                      const void *data, int64_t size);
bool direct_ring_offer(struct session *s, struct direct_ring *direct, nf_request *send);
/* Finish the offered sends that the reader has answered. */
void direct_ring_take_answers(struct session *s, struct direct_ring *direct);
void direct_ring_cancel(struct session *s, nf_request *send, bool abandon);
/* Before a close: hand every open offer over to the daemon. */
void direct_rings_offer_again(struct session *s);
/* The reader's life is over, or our session is. Unanswered offers finish with `status`. */
void direct_ring_disconnect(struct session *s, struct life *life, enum nf_status status, const char *reason);

/* The reader's end. */

/* Take a MARK: the writer has begun an epoch. */
void direct_ring_take_mark(struct session *s, struct direct_ring *direct, int64_t epoch);
/* Decode the next record and return its payload, or NULL if none is due. direct_ring_advance consumes it. */
const char *direct_ring_peek(struct session *s, struct direct_ring *direct, struct record *record);
void direct_ring_advance(struct session *s, struct direct_ring *direct, const struct record *record);
/* An eager message has been received, which frees its share of the writer's window. */
void direct_ring_receipt(struct session *s, struct direct_ring *direct, int64_t size);
/* The writer's process is gone. The caller has emptied the ring, and withdrawn its open offers. */
void direct_ring_orphan(struct session *s, struct direct_ring *direct);
/* Give a new message the slot that its OFFER names, which must be empty. direct_ring_remove_offer empties it
 * again. */
void direct_ring_add_offer(struct message *message, const struct record *record);
void direct_ring_remove_offer(struct message *message);
struct message *direct_ring_find_offer(const struct direct_ring *direct, int64_t offer);
/* Whether the sender has not cancelled the offer. With `take`, it no longer can. */
bool direct_ring_offer_stands(const struct message *message, bool take);
/* Copy the payload of an offer that we have taken, unless `to` is NULL, and let its send return. If the read
 * fails, the message becomes ANNOUNCED and waits to be offered again. Returns false if the message is
 * lost. */
bool direct_ring_fetch(struct session *s, struct message *message, char *to);
