/* What the files of this layer share. */
#pragma once

#include "direct_link/direct_link.h"

/* link.c */
/* The link takes the socket over, even if this fails. */
bool link_open(struct session *s, struct direct_link *link, int socket, const struct terms *terms);
void link_close(struct session *s, struct direct_link *link);
/* Write one packet and its chunk to a link that is free. What the socket does not take is copied, and
 * link_flush writes it later. */
void link_write(struct session *s, struct direct_link *link, struct iovec records, struct iovec chunk);
void link_flush(struct session *s, struct direct_link *link);

/* transmit.c */
void transmit_log(struct session *s, struct pair *pair);
void pair_transmit(struct session *s, struct pair *pair);

/* sending.c */
/* Have the daemon send what the peer may lack of the log, ahead of our next record to the peer. */
void pair_replay(struct session *s, struct pair *pair);
void pair_restart(struct pair *pair);
void pair_offer_again(struct session *s, struct pair *pair);
void pair_take_receipts(struct session *s, struct pair *pair, const char *words);

/* loan.c */
void pair_free_if_done(struct session *s, struct pair *pair);

static inline bool link_is_free(const struct direct_link *link) {
    return !link->unsent && link->pair->state != PAIR_BROKEN;
}

/* The daemon stops watching idle links for stalls, so it must be told when they carry traffic again. */
static inline void pair_note_traffic(struct session *s, struct pair *pair) {
    s->direct_activity++;
    if (ring_claim_wakeup(&pair->log)) outbox_put_simple(s, R_STIR, pair->life, 0, 0);
}
