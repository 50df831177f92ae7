/* Starts a send on the best route: eager while the budget lasts, and otherwise by rendezvous. */
#include "protocol/internal.h"

enum {
    BYTES_LIKE_A_SEND = 64 << 10, /* so many bytes count as one more send towards asking for a direct route */
    LONGEST_ASK_GAP = 1024,       /* the most sends between two such requests, which the daemon may refuse */
};

/* The budget always allows PROMISED_BYTES. Beyond that it allows an eighth of the arena, where each message
 * costs MESSAGE_COST more than its payload. Messages of up to `tiny` bytes may charge that cost to the whole
 * arena instead.
 *
 * The daemon keeps the same count, and evicts a client that exceeds its budget. The refunds only rise, so a
 * stale value errs on the safe side. */
static inline bool has_budget(const struct session *s, int64_t size) {
    uint64_t count = (uint64_t)s->buffered_count - (uint64_t)atomic_load(&s->header->refunded_count);
    uint64_t bytes = (uint64_t)s->buffered_bytes - (uint64_t)atomic_load(&s->header->refunded_bytes);
    uint64_t arena = (uint64_t)s->arena_size;
    if (count >= MAX_BUFFERED) return false;
    if (bytes < PROMISED_BYTES || bytes + count * MESSAGE_COST < arena / 8) return true;
    int64_t tiny = atomic_load(&s->header->tiny);
    return tiny && size <= tiny && bytes < arena / 8 && count * MESSAGE_COST < arena;
}

static void charge(struct session *s, int64_t size) {
    s->buffered_count++;
    s->buffered_bytes += size;
}

static bool fits_a_record(const struct session *s, int64_t size) {
    return size <= s->eager_limit && size <= MAX_INLINE;
}

/* An envelope has gone through the daemon. The next record in a direct ring to that peer could overtake it,
 * so the ring needs a new epoch (see "Order" in docs/internals/direct-rings.md). If there is no direct route,
 * add `sends` to the count after which we ask for one. */
static inline void count_daemon_send(struct session *s, struct life *life, int64_t sends) {
    if (life->out) life->out->state = RING_BYPASSED;
    if ((life->sends += sends) < life->ask_at) return;
    life->ask_at = life->sends + min(life->sends, LONGEST_ASK_GAP);
    if (!life->out && !(life->pair && life->pair->count)) outbox_put_simple(s, R_CONNECT, life, 0, 0);
}

/* Returns false if the daemon's ring is full. */
ALWAYS_INLINE bool write_eager(struct session *s, struct life *life, int64_t context, int64_t tag,
                               const void *data, int64_t size) {
    struct record record = {
        .kind = R_SEND, .length = (uint32_t)size, .handle = life->handle.key, .context = context, .tag = tag};
    if (life->pair) pair_bypass(s, life->pair);
    if (!outbox_try(s, &record, data)) return false;
    charge(s, size);
    life->buffered_sends++;
    count_daemon_send(s, life, 1);
    return true;
}

static inline bool needs_no_request(const struct session *s, const struct contact *to, int64_t size) {
    return s->state == SESSION_OPEN && to->life && list_empty(&to->discard) && list_empty(&s->backlog) &&
           fits_a_record(s, size);
}

bool send_inject_on_ring(struct session *s, struct contact *to, int64_t context, int64_t tag,
                         const void *data, int64_t size) {
    bool sent = needs_no_request(s, to, size) && direct_ring_send(s, to->life->out, context, tag, data, size);
    if (sent) count_sent(s, size);
    return sent;
}

ALWAYS_INLINE bool inject(struct session *s, struct contact *to, int64_t context, int64_t tag,
                          const void *data, int64_t size) {
    struct life *life = to->life;
    if (!needs_no_request(s, to, size)) return false;
    if (life->out && direct_ring_send(s, life->out, context, tag, data, size)) return true;
    enum admission admission = life->pair ? pair_send(s, life->pair, context, tag, data, size) : REFUSED;
    if (admission != REFUSED) return admission == ADMITTED;
    return has_budget(s, size) && write_eager(s, life, context, tag, data, size);
}

bool send_inject(struct session *s, struct contact *to, int64_t context, int64_t tag, const void *data,
                 int64_t size) {
    bool sent = inject(s, to, context, tag, data, size);
    if (sent) count_sent(s, size);
    return sent;
}

/* Copy to the daemon the sends that are within `eager_limit`, and were offered only because they exceeded the
 * budget or one record. They then return without waiting for a match. */
static void buffer_late(struct session *s) {
    for (nf_request *send; !s->overflow_end && (send = first_waiting(&s->over_budget));) {
        if (send->life->end_reason) { /* the daemon's SENT is on its way */
            request_move(s, send, NF_ANNOUNCED, NULL);
            continue;
        }
        if (!has_budget(s, send->size)) {
            /* Set the flag, and then look again: the daemon refunds before it reads the flag. */
            atomic_store(&s->header->wants_refund, 1);
            if (!has_budget(s, send->size)) return;
        }
        int64_t records = send->size / MAX_INLINE + 1;
        if (!outbox_reserve(s, send->size + records * (LONG_HEADER + 8 /* padding */))) return;
        struct record part = {
            .kind = R_PART, .handle = send->life->handle.key, .message = send->id.key, .size = send->size};
        do {
            part.length =
                (uint32_t)(send->size - part.offset < MAX_INLINE ? send->size - part.offset : MAX_INLINE);
            outbox_put(s, &part, part.length ? send->buffer + part.offset : NULL);
        } while ((part.offset += part.length) < send->size);
        charge(s, send->size);
        send_hand_over(s, send);
    }
}

/* A rendezvous send on a link returns when the peer acknowledges it, and until then nobody knows whether it
 * has arrived. So a send that must be able to time out without a trace is left to the daemon. */
static enum admission submit_to_pair(struct session *s, struct pair *pair, nf_request *send) {
    const struct entry *envelope = &send->envelope;
    if (send->flags & NF_SYNCHRONOUS || send->size > s->eager_limit)
        return send->flags & NF_TIMED ? REFUSED : pair_offer(s, pair, send);
    if (send->size > MAX_INLINE) return REFUSED;
    enum admission admission = pair_send(s, pair, envelope->context, envelope->tag, send->buffer, send->size);
    if (admission == ADMITTED) request_finish(s, send, NF_OK, NULL);
    return admission;
}

/* Returns false if the send must wait for room, in the daemon's ring or in its pair's log. */
static bool submit(struct session *s, nf_request *send) {
    struct life *life = send->life;
    const struct entry *envelope = &send->envelope;
    if (life->end_reason) {
        request_finish(s, send, NF_LOST, life->end_reason);
        return true;
    }
    send->progress = 0;
    if (life->pair) {
        enum admission admission = submit_to_pair(s, life->pair, send);
        if (admission != REFUSED) return admission == ADMITTED;
        pair_bypass(s, life->pair);
    }
    bool standard = !(send->flags & NF_SYNCHRONOUS), small = standard && fits_a_record(s, send->size);
    if (small && life->out &&
        direct_ring_send(s, life->out, envelope->context, envelope->tag, send->buffer, send->size)) {
        request_finish(s, send, NF_OK, NULL);
        return true;
    }
    if (small && has_budget(s, send->size)) {
        if (!write_eager(s, life, envelope->context, envelope->tag, send->buffer, send->size)) return false;
        request_finish(s, send, NF_OK, NULL);
        return true;
    }
    /* For a small message, a copy costs less than the round trips of sending in place. */
    bool gathered = send->flags & NF_GATHER;
    int64_t offset = small || gathered ? -1 : region_offset(s, send->buffer, send->size);
    bool bufferable = standard && send->size <= s->eager_limit && offset < 0;
    if (life->out && !bufferable && !gathered && offset < 0 && direct_ring_offer(s, life->out, send))
        return true;
    struct record offer = {.kind = R_OFFER,
                           .flags = (bufferable ? F_BUFFERABLE : 0) | (offset >= 0 ? F_SHARED : 0) |
                                    (send->flags & NF_TIMED ? F_TIMED : 0),
                           .handle = life->handle.key,
                           .context = envelope->context,
                           .tag = envelope->tag,
                           .message = s->last_id + 2,
                           .size = send->size,
                           .shared_offset = offset < 0 ? 0 : offset};
    if (!outbox_try(s, &offer, NULL)) return false;
    request_id(s, send);
    count_daemon_send(s, life, offset < 0 ? 1 + send->size / BYTES_LIKE_A_SEND : 1);
    send->flags |= offset >= 0 ? IN_PLACE : 0;
    request_move(s, send, NF_ANNOUNCED, bufferable ? &s->over_budget : NULL);
    buffer_late(s);
    return true;
}

void report_discard(struct session *s, nf_request *request, struct contact *contact) {
    list_remove(&contact->discard);
    request_finish(s, request, NF_DISCARDED, contact->last->end_reason);
    request->envelope.source = &contact->public;
}

void send_start(struct session *s, nf_request *send) {
    struct contact *to = peer_of(send);
    send->size = send->capacity;
    if (!list_empty(&to->discard)) {
        report_discard(s, send, to);
    } else if (!request_bind(send, to->life)) {
        directory_await(s, send);
    } else if (!list_empty(&s->backlog) || !submit(s, send)) {
        request_move(s, send, NF_QUEUED, &s->backlog);
    }
}

void send_resume(struct session *s) {
    nf_request *send;
    if (s->overflow_end) outbox_retry(s);
    while (!s->overflow_end && (send = first_waiting(&s->settling))) request_finish(s, send, NF_OK, NULL);
    while ((send = first_waiting(&s->backlog)) && submit(s, send)) continue;
    if (!list_empty(&s->over_budget)) buffer_late(s);
}
