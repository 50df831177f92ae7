/* Direct links: an endpoint talks to a peer on another node through sockets that their daemons have lent, one
 * on each rail. docs/internals/direct-links.md has the details.
 *
 * Envelopes are records, numbered from 1. Each stays in a log, which the daemon can read, until the peer
 * acknowledges it. When anything goes wrong, or a message must go through the daemon, the daemon replays the
 * log on the trunk, and the reader drops the numbers that it has. So this layer never retransmits.
 *
 * A large payload follows in chunks once its offer is accepted, and is not logged. Its send returns when
 * every chunk is acknowledged. If the links go first, the daemon is offered the rest.
 *
 * Chunks are read straight into the buffers of matched receives, so the code that reads a link lies above the
 * protocol, in progress/. */
#pragma once

#include "state/state.h"

/* loan.c: getting links, and giving them back. */

/* Take the daemon's LINKS. Returns false without memory. */
bool pair_connect(struct session *s, struct life *life, const struct record *record);
/* Give the links back. The daemon replays the log, and carries the rest of each large send. */
void pair_unlink(struct session *s, struct pair *pair);
void pairs_unlink(struct session *s);
/* Take a REPLAYED: the peer has given its links back, and all that they failed to carry has come. */
void pair_take_replayed(struct session *s, struct pair *pair, const struct record *record,
                        const char *payload);
/* When the peer's life is over: close the links, withdraw the peer's open offers, and then call pair_end. */
void pair_close_links(struct session *s, struct pair *pair);
void pair_end(struct session *s, struct pair *pair);
void pair_free(struct session *s, struct pair *pair);

/* sending.c. A send that is DELAYED may try again after an ack. One that is REFUSED goes through the
 * daemon. */

enum admission { REFUSED, DELAYED, ADMITTED };
enum admission pair_send(struct session *s, struct pair *pair, int64_t context, int64_t tag, const void *data,
                         int64_t size);
enum admission pair_offer(struct session *s, struct pair *pair, nf_request *send);
/* Cancel an offered send that the peer has not accepted. */
void pair_retract(struct session *s, nf_request *send);
/* These take the peer's ACCEPT or DECLINE, and the acks at the head of each packet. */
void pair_take_answer(struct session *s, struct pair *pair, const struct record *answer);
void pair_take_acks(struct session *s, struct direct_link *link, const struct acks *acks);
/* Call this before sending the peer a record through the daemon, so that it overtakes none in the log. */
void pair_bypass(struct session *s, struct pair *pair);

/* receiving.c: what the peer is told about its messages. */

/* An eager message has been received, which frees its share of the peer's window. */
void pair_receipt(struct session *s, struct pair *pair, int64_t size);
/* Give a new message the slot that its OFFER names. pair_remove_offer empties the slot again. */
void pair_add_offer(struct message *message, const struct record *record);
void pair_remove_offer(struct session *s, struct message *message);
struct message *pair_find_offer(const struct pair *pair, int64_t offer);
void pair_answer(struct session *s, struct message *message, bool accepts);

/* pairs.c: work on all pairs at once. */

/* Give one turn to each pair that is queued to transmit. There must be at least one. */
void pairs_transmit(struct session *s);
/* Send the short messages that were waiting to share a packet. */
void pairs_uncork(struct session *s);
/* Send the acks that no outgoing packet has carried. */
void pairs_acknowledge(struct session *s);
void pairs_replay(struct session *s);

/* events.c: which sockets are ready. */

void links_take_events(struct session *s);
/* Take the link that was read last out of the epoll set. No thread may be asleep on that set. */
void links_start_busy_polling(struct session *s);
void links_end_streak(struct session *s);

/* Queue a link to be read. */
static inline void link_queue_read(struct session *s, struct direct_link *link) {
    if (list_empty(&link->readable)) list_insert(&s->readable, &link->readable);
}

/* Queue a pair for pairs_transmit. */
static inline void pair_queue_transmit(struct session *s, struct pair *pair) {
    if (list_empty(&pair->to_transmit)) list_insert(&s->to_transmit, &pair->to_transmit);
}

/* Have the link send an ack now, even if it has nothing else to send. */
static inline void link_acknowledge(struct session *s, struct direct_link *link) {
    link->ack_due = true;
    pair_queue_transmit(s, link->pair);
}

/* Have pairs_transmit give the links back. The caller may still be using them, so they stay open until
 * then. */
static inline void pair_break(struct session *s, struct pair *pair) {
    pair->state = PAIR_BROKEN;
    pair_queue_transmit(s, pair);
}
