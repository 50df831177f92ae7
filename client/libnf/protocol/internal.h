/* What the files of this layer share. */
#pragma once

#include "direct_link/direct_link.h"
#include "direct_ring/direct_ring.h"
#include "protocol/protocol.h"

/* send_transfer.c */
void send_hand_over(struct session *s, nf_request *send);
void send_cancel(struct session *s, nf_request *send, bool abandon);

/* message.c */
char *allocate_payload(int64_t size);
/* No more of the payload will come, so remove the message from the tables in which its route finds it. */
void message_unregister(struct session *s, struct message *message);
/* Free a message that is in no queue, and send the receipt that is owed for it. */
void message_release(struct session *s, struct message *message);
/* The same for a message in the unexpected queue. */
void message_drop(struct session *s, struct message *queued);
/* Let the message's send succeed without transferring the payload. */
void message_decline(struct session *s, struct message *message);

/* delivery.c */
/* Finish the receive of a message that is whole, or too large for it. The second holds it if need be. */
void message_deliver(struct session *s, struct message *message);
void message_deliver_in_order(struct session *s, struct message *message);
/* Commit every tentative or held receive that is earlier than `later`. */
void receive_commit_before(struct session *s, const nf_request *later);

/* retire.c */
bool message_is_retired(struct session *s, const struct message *message);

/* receive.c: give a message to the earliest posted receive that it fits, or add it to the unexpected
 * queue. */
void match_or_queue(struct session *s, struct message *message);

static inline nf_request *request_of(struct entry *entry) {
    return entry ? container_of(entry, nf_request, envelope) : NULL;
}
static inline struct message *message_of(struct entry *entry) {
    return container_of(entry, struct message, envelope);
}
static inline bool allocates(const nf_request *receive) { return receive->flags & NF_ALLOCATE; }
static inline void copy_bytes(char *to, const char *from, int64_t size) {
    if (size) memcpy(to, from, (size_t)size);
}

/* Whether an earlier, tentative receive would get this message if its own were taken back. */
static inline bool overtakes(struct session *s, const nf_request *receive, const struct entry *envelope) {
    struct entry *earlier = s->tentative.count ? queue_match(&s->tentative, envelope) : NULL;
    return earlier && earlier->order < receive->envelope.order;
}

static inline struct message *message_new(struct session *s, struct life *life, int64_t context, int64_t tag,
                                          int64_t size) {
    struct message *message = s->spare ? s->spare : malloc(sizeof *message);
    if (!message) return NULL;
    s->spare = NULL;
    *message =
        (struct message){.envelope = {.source = &life->contact->public, .context = context, .tag = tag},
                         .life = life,
                         .size = size};
    list_init(&message->claimed);
    life->uses++;
    return message;
}

static inline void send_receipt(struct session *s, struct life *life, enum route route, int64_t size) {
    if (route == BY_DAEMON)
        outbox_receipt(s, life, size);
    else if (route == BY_RING)
        direct_ring_receipt(s, life->in, size);
    else
        pair_receipt(s, life->pair, size);
}

static inline void note_matched(struct session *s, const nf_request *receive) {
    if (receive->envelope.order > s->latest_matched) s->latest_matched = receive->envelope.order;
}

/* Finish a receive or a probe, and tell it which message it has matched. */
static inline void receive_finish(struct session *s, nf_request *receive, const struct entry *envelope,
                                  struct life *life, int64_t size, enum nf_status status,
                                  const char *reason) {
    request_finish(s, receive, status, reason);
    note_matched(s, receive);
    if (status == NF_OK && receive->kind == NF_RECEIVE) count_received(s, size);
    receive->envelope.source = envelope->source;
    receive->envelope.context = envelope->context;
    receive->envelope.tag = envelope->tag;
    receive->progress = envelope->order;
    receive->handle = life->handle.key;
    receive->size = size;
}

/* Finish the message's receive, and free the message. */
static inline void message_finish(struct session *s, struct message *message, enum nf_status status,
                                  const char *reason) {
    receive_finish(s, message->receive, &message->envelope, message->life, message->size, status, reason);
    message_release(s, message);
}
