/* The protocol layer: eager and rendezvous sends, matching, cancelling and collectives, on all three routes.
 *
 * A sender may take a message back after a receive has matched it. The receive must then get what it would
 * have got otherwise. So it stays *tentative* until the message can no longer be taken back, and later
 * receives are *held* if their messages fit it too. If a held receive cannot wait, the tentative one
 * *commits*: from then on it fails if it loses its message. */
#pragma once

#include "state/state.h"

/* send.c */
/* Send at once, with no request; or return false. send_inject_on_ring tries only the direct ring, which must
 * exist. */
bool send_inject(struct session *s, struct contact *to, int64_t context, int64_t tag, const void *data,
                 int64_t size);
bool send_inject_on_ring(struct session *s, struct contact *to, int64_t context, int64_t tag,
                         const void *data, int64_t size);
void send_start(struct session *s, nf_request *send);
/* Go on with the sends that waited for room in a ring, or for budget. */
void send_resume(struct session *s);
/* Sends to the contact that had returned were lost. Finish a send or a flush with that report. */
void report_discard(struct session *s, nf_request *request, struct contact *contact);

/* send_transfer.c: these take the daemon's FILL and SENT. */
void send_fill(struct session *s, const struct record *record);
void send_sent(struct session *s, const struct record *record);

/* From here on, a function that returns false lacks memory, and has changed nothing. */

/* receive.c */
void receive_start(struct session *s, nf_request *receive);
/* Take a SEND or an OFFER. `first` is the earliest posted receive that it fits, or NULL. */
bool receive_arrive(struct session *s, const struct record *record, const char *payload, struct life *life,
                    enum route route, nf_request *first);

/* receive_transfer.c */
/* These take the daemon's DRAIN or PART, its PUSH, and its OFFER with F_AGAIN. */
bool receive_fetch(struct session *s, const struct record *record, const char *payload);
bool receive_pushed(struct session *s, struct life *life, const struct record *record, const char *payload);
void receive_offered_again(struct session *s, struct life *life, const struct record *record);
/* The buffer for the payload, whose bytes below `end` count as written from now on. NULL without memory. */
char *receive_destination(struct session *s, struct message *message, int64_t end);
bool receive_complete(struct session *s, struct message *message);
void receive_await_arrival(struct session *s, nf_request *request);

/* withdraw.c */
/* The sender has taken a message back, or died. `flags` are those of a WITHDRAW. If that sets
 * `s->first_unmatched`, call receive_match_again before taking any other kind of record. */
void receive_withdraw(struct session *s, struct message *message, unsigned flags);
void receive_match_again(struct session *s);
/* Cancel any request but a collective. nf_cancel explains `abandon`. */
void withdraw_request(struct session *s, nf_request *request, bool abandon);
void receive_abandon(struct session *s, nf_request *receive);
bool receive_put_back(struct session *s, nf_request *receive);

/* delivery.c: finish the held receives that need wait no longer. */
void receive_finish_held(struct session *s);

/* retire.c */
void receive_retire(struct session *s, nf_request *request);
void retired_free(struct session *s);

/* message.c */
struct message *message_find(struct session *s, int64_t daemon_id);
void messages_free(struct session *s);

/* collective.c */
void collective_start(struct session *s, nf_request *request);
void collective_resume(struct session *s);
void collective_cancel(struct session *s, nf_request *request);
/* Iterates over the transfers that have not finished. `*next` starts at 0. */
const nf_request *collective_transfer(const nf_request *request, int64_t *next);
