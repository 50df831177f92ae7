/* Receives and probes: matching them, and fetching the payloads that wait at their senders.
 *
 * A sender may take a message back after it is matched here. Its receive must then get what it would have
 * got, so it is tentative until that can no longer happen, and later receives whose messages it fits are
 * kept from finishing. If one of those cannot wait, the tentative receive commits, and fails instead. */
#include "base/headroom.h"
#include "state/session.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

static nf_request *request_of(struct entry *entry) {
    return entry ? container_of(entry, nf_request, envelope) : NULL;
}
static struct message *message_of(struct entry *entry) {
    return container_of(entry, struct message, envelope);
}
static bool allocates(const nf_request *receive) { return receive->flags & NF_ALLOCATE; }
static char *allocate(int64_t size) {
    char *data = malloc(size ? (size_t)size : 1);
    if (data && size / HUGE_PAGE >= 2) { /* small pages cost more to fault in than to fill */
        size_t before = -(uintptr_t)data % HUGE_PAGE;
        madvise(data + before, ((size_t)size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
    return data;
}
static void copy(char *to, const char *from, int64_t size) {
    if (size) memcpy(to, from, (size_t)size);
}

struct message *receive_find(struct session *s, int64_t ticket) {
    struct keyed *found = table_find(&s->tickets, ticket);
    return found ? container_of(found, struct message, ticket) : NULL;
}

static struct message *new_message(struct session *s, struct life *life, int64_t context, int64_t tag,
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

/* No more of it will come. */
static void forget_ticket(struct session *s, struct message *message) {
    if (message->ticket.key) {
        table_remove(&s->tickets, &message->ticket);
        nf_request *arrival = message->arrival ? request_find(s, message->arrival) : NULL;
        if (arrival) request_finish(s, arrival, NF_OK, NULL);
    }
    if (message->linked) pair_forget(s, message);
    if (message->slotted) direct_forget(message);
}

/* It is in no queue, and we have finished with it. */
static void consume(struct session *s, struct message *message) {
    if (message->receipt) receipt(s, message->life, message->receipt, message->size);
    forget_ticket(s, message);
    if (message->receive) message->receive->message = NULL;
    list_remove(&message->claimed);
    message->life->uses--;
    free(message->data);
    free(s->spare);
    s->spare = message;
}

void receive_drop(struct session *s, struct message *queued) {
    queue_remove(&s->unexpected, &queued->envelope);
    consume(s, queued);
}

static void note_taker(struct session *s, const nf_request *receive) {
    if (receive->envelope.order > s->latest_taker) s->latest_taker = receive->envelope.order;
}

static void report(struct session *s, nf_request *receive, const struct entry *envelope, struct life *life,
                   int64_t size, enum nf_status status, const char *reason) {
    request_finish(s, receive, status, reason);
    note_taker(s, receive);
    if (status == NF_OK && receive->kind == NF_RECEIVE) count_received(s, size);
    receive->envelope.source = envelope->source;
    receive->envelope.context = envelope->context;
    receive->envelope.tag = envelope->tag;
    receive->progress = envelope->order;
    receive->handle = life->handle.key;
    receive->size = size;
}

static void conclude(struct session *s, struct message *message, enum nf_status status, const char *reason) {
    report(s, message->receive, &message->envelope, message->life, message->size, status, reason);
    consume(s, message);
}

/* Order. */

static bool overtakes(struct session *s, const nf_request *receive, const struct entry *envelope) {
    struct entry *earlier = s->tentative.count ? queue_match(&s->tentative, envelope) : NULL;
    return earlier && earlier->order < receive->envelope.order;
}

/* Let its send succeed without the payload. */
static void decline(struct session *s, struct message *message) {
    if (message->state != MESSAGE_ANNOUNCED || message->slotted) return;
    if (message->linked)
        pair_answer(s, message, false);
    else
        outbox_tell(s, R_DECLINE, message->life, message->ticket.key, 0);
}

/* For a message that is whole, or too large. */
static void deliver(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    if (allocates(receive)) {
        receive->buffer = message->data;
        message->data = NULL;
    } else if (message->size > receive->capacity && receive->flags & NF_KEEP) {
        message->receive = NULL;
        list_insert(&s->claimed, &message->claimed);
        report(s, receive, &message->envelope, message->life, message->size, NF_TRUNCATED, NULL);
        return;
    } else if (message->size > receive->capacity) {
        decline(s, message);
        conclude(s, message, NF_TRUNCATED, NULL);
        return;
    } else if (message->data) {
        copy(receive->buffer, message->data, message->size);
    }
    conclude(s, message, NF_OK, NULL);
}

static void deliver_in_order(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    if (receive->state == NF_MOVING || receive->state == NF_CANCELLING ||
        !overtakes(s, receive, &message->envelope)) {
        deliver(s, message);
        return;
    }
    struct link *next = &s->held;
    while (next->prev != &s->held &&
           container_of(next->prev, nf_request, waiting)->envelope.order > receive->envelope.order)
        next = next->prev;
    if (!message->held_until) message->held_until = s->driver->now(s) + LONGEST_HOLD;
    request_move(s, receive, NF_HELD, next);
}

static void commit_before(struct session *s, const nf_request *later) {
    while (s->tentative.count) {
        nf_request *receive = request_of(entry_of(s->tentative.entries.next));
        if (receive->envelope.order >= later->envelope.order) break;
        if (receive->state == NF_HELD)
            deliver(s, receive->message);
        else
            request_move(s, receive, NF_MOVING, NULL);
    }
}

/* Finish the held receives that need wait no longer. */
void receive_release(struct session *s) {
    for (nf_request *receive; (receive = first_waiting(&s->held));) {
        if (overtakes(s, receive, &receive->message->envelope)) {
            if (s->driver->now(s) < receive->message->held_until) {
                s->due = min(s->due, receive->message->held_until);
                return;
            }
            commit_before(s, receive);
        }
        deliver(s, receive->message);
    }
}

/* Matching. */

static void accept(struct session *s, nf_request *receive, struct message *message) {
    if (message->linked || message->slotted) {
        message->state = MESSAGE_MOVING;
        if (message->linked) pair_answer(s, message, true);
        return;
    }
    bool direct = !allocates(receive) && !(message->flags & F_TIMED);
    int64_t place = direct ? directory_place(s, receive->buffer, receive->capacity) : -1;
    if (place >= 0 && overtakes(s, receive, &message->envelope)) commit_before(s, receive);
    message->state = place < 0 ? MESSAGE_MOVING : MESSAGE_IN_PLACE;
    outbox_put(s,
               &(struct record){.kind = R_ACCEPT,
                                .flags = place < 0 ? 0 : F_SHARED,
                                .handle = message->life->handle.key,
                                .message = message->ticket.key,
                                .shared_offset = place < 0 ? 0 : place},
               NULL);
}

/* The message is in no queue. False if it is still to be had: the receive was a probe, or has no memory. */
static bool give(struct session *s, nf_request *receive, struct message *message) {
    bool ready = message->state == MESSAGE_WHOLE || message->state == MESSAGE_WITHDRAWN;
    bool starved =
        allocates(receive) && !ready && !message->data && !(message->data = allocate(message->size));
    if (receive->kind != NF_RECEIVE || starved) {
        bool claims = receive->kind == NF_CLAIM;
        if (claims && overtakes(s, receive, &message->envelope)) commit_before(s, receive);
        if (claims) list_insert(&s->claimed, &message->claimed);
        receive->message = claims ? message : NULL;
        report(s, receive, &message->envelope, message->life, message->size, starved ? NF_NO_MEMORY : NF_OK,
               NULL);
        return claims;
    }
    receive->message = message;
    message->receive = receive;
    note_taker(s, receive);
    if (receive->flags & CLAIMED) request_move(s, receive, NF_MOVING, NULL);
    if (message->state == MESSAGE_WITHDRAWN) {
        conclude(s, message, NF_LOST, "it took the message back, or died");
    } else if (ready || (!allocates(receive) && message->size > receive->capacity)) {
        deliver_in_order(s, message);
    } else {
        if (message->state == MESSAGE_ANNOUNCED) accept(s, receive, message);
        bool touched = message->fetched && !message->data; /* by a read that failed half way */
        if (!(receive->flags & CLAIMED)) request_move(s, receive, touched ? NF_MOVING : NF_TENTATIVE, NULL);
    }
    return true;
}

/* What became of a message that was matched. If it is GONE, its receive is as it was. */
enum pairing { TAKEN, LEFT, GONE };

/* Read an exposed message at once: into the buffer of its receive, or aside if that must yet wait. */
static enum pairing pair_exposed(struct session *s, nf_request *receive, struct message *message) {
    bool claims = receive->kind == NF_CLAIM,
         fits = claims || allocates(receive) || message->size <= receive->capacity;
    bool aside = claims || allocates(receive) || (!fits && receive->flags & NF_KEEP) ||
                 overtakes(s, receive, &message->envelope);
    char *data = aside ? allocate(message->size) : NULL;
    if (aside && !data) {
        report(s, receive, &message->envelope, message->life, message->size, NF_NO_MEMORY, NULL);
        return LEFT;
    }
    if (!direct_stands(message, true)) { /* it was taken back a moment ago */
        free(data);
        consume(s, message);
        return GONE;
    }
    message->data = data;
    if (direct_fetch(s, message, aside ? data : fits ? receive->buffer : NULL))
        return give(s, receive, message) ? TAKEN : LEFT;
    message->receive = receive;
    conclude(s, message, NF_LOST,
             "it died, took its message back in mid-transfer, or has it in memory that cannot be read");
    return TAKEN;
}

static enum pairing pair(struct session *s, nf_request *receive, struct message *message) {
    if (message->state == MESSAGE_EXPOSED && receive->kind != NF_PROBE)
        return pair_exposed(s, receive, message);
    return give(s, receive, message) ? TAKEN : LEFT;
}

static bool is_stale(const struct message *message) {
    return message->state == MESSAGE_EXPOSED && !direct_stands(message, false);
}

/* The tags of a context for which no receive will come. */
struct retired {
    struct keyed context;
    int64_t below;
};

static struct retired *retired_in(struct session *s, int64_t context) {
    struct keyed *found = table_find(&s->retired, context);
    return found ? container_of(found, struct retired, context) : NULL;
}

/* A send that cannot have returned is left for its sender to take back, so that it does not seem to succeed.
 */
static bool is_unwanted(struct session *s, const struct message *message) {
    const struct retired *retired = retired_in(s, message->envelope.context);
    if (!retired || message->envelope.tag >= retired->below) return false;
    return message->state == MESSAGE_WHOLE || message->state == MESSAGE_MOVING ||
           message->flags & F_BUFFERABLE;
}

/* Without memory it does nothing, and the next one makes up for that. */
void receive_retire(struct session *s, nf_request *request) {
    struct retired *retired = retired_in(s, request->envelope.context);
    if (!retired && (retired = calloc(1, sizeof *retired)))
        table_add(&s->retired, &retired->context, request->envelope.context);
    struct entry pattern = {.context = request->envelope.context};
    while (retired && retired->below < request->envelope.tag) {
        pattern.tag = retired->below++;
        struct entry *first = queue_match(&s->unexpected, &pattern);
        struct link *link = first ? first->links : &s->unexpected.entries;
        for (struct link *next; link != &s->unexpected.entries; link = next) {
            struct message *message = message_of(entry_of(link));
            next = link->next;
            if (!is_unwanted(s, message)) continue;
            decline(s, message);
            receive_drop(s, message);
        }
    }
    request_finish(s, request, NF_OK, NULL);
}

static void place(struct session *s, struct message *message) {
    if (is_stale(message)) {
        consume(s, message);
        return;
    }
    for (nf_request *receive; (receive = request_of(queue_match(&s->posted, &message->envelope)));)
        if (pair(s, receive, message) != LEFT) return;
    if (s->retired.count && is_unwanted(s, message)) {
        decline(s, message);
        consume(s, message);
    } else {
        queue_add(&s->unexpected, &message->envelope);
    }
}

/* False if no unexpected message matches. */
static bool pair_unexpected(struct session *s, nf_request *receive) {
    for (struct entry *found; (found = queue_match(&s->unexpected, &receive->envelope));) {
        if (is_stale(message_of(found))) {
            receive_drop(s, message_of(found));
            continue;
        }
        if (receive->kind != NF_PROBE) queue_remove(&s->unexpected, found);
        enum pairing result = pair(s, receive, message_of(found));
        if (result == LEFT && receive->kind != NF_PROBE) queue_add(&s->unexpected, found);
        if (result != GONE) return true;
    }
    return false;
}

void receive_start(struct session *s, nf_request *receive) {
    struct message *claimed = receive->message;
    if (!claimed && pair_unexpected(s, receive)) return;
    if (claimed) {
        receive->flags |= CLAIMED;
        list_remove(&claimed->claimed);
        if (!give(s, receive, claimed)) place(s, claimed);
    } else if (receive->flags & NF_IMMEDIATE) {
        request_finish(s, receive, NF_CANCELLED, NULL);
    } else if (peer_of(receive) && !peer_of(receive)->life) {
        directory_await(s, receive);
    } else {
        request_move(s, receive, NF_POSTED, NULL);
    }
}

static struct entry *find_claimed(struct session *s, const struct entry *wanted) {
    for (struct link *link = s->claimed.next; link != &s->claimed; link = link->next) {
        struct entry *found = &container_of(link, struct message, claimed)->envelope;
        if (found->source == wanted->source && found->context == wanted->context && found->tag == wanted->tag)
            return found;
    }
    return NULL;
}

void receive_await_arrival(struct session *s, nf_request *request) {
    struct entry *claimed = find_claimed(s, &request->envelope);
    struct entry *found = claimed ? claimed : queue_match(&s->unexpected, &request->envelope);
    struct message *message = found ? message_of(found) : NULL;
    /* A payload that waits on a direct ring or link comes only for a receive. */
    if (!message || (message->state != MESSAGE_WHOLE && !message->ticket.key)) {
        request_finish(s, request, NF_CANCELLED, NULL);
        return;
    }
    int64_t context = found->context & ~request->capacity;
    if (claimed)
        found->context = context;
    else
        queue_change_context(&s->unexpected, found, context);
    if (message->state == MESSAGE_WHOLE) {
        request_finish(s, request, NF_OK, NULL);
    } else {
        message->arrival = request_id(s, request);
        request_move(s, request, NF_ANNOUNCED, NULL);
    }
}

/* Whether an unexpected message may be queued. The headroom is checked each time that a quarter of it could
 * have been used up. */
static bool may_queue(struct session *s, int64_t length) {
    s->queued_unchecked += (int64_t)sizeof(struct message) + length;
    if (s->queued_unchecked < HEADROOM / 4) return true;
    if (!has_headroom()) return false;
    s->queued_unchecked = 0;
    return true;
}

/* Take a SEND or an OFFER. `first` is the earliest posted receive that it fits. */
bool receive_arrive(struct session *s, const struct record *record, const char *payload, struct life *life,
                    enum way way, nf_request *first) {
    bool eager = record->kind == R_SEND;
    if (eager && first && first->kind == NF_RECEIVE &&
        (allocates(first) || record->length <= first->capacity)) {
        struct entry envelope; /* its links are not read, and are too many to clear for each message */
        envelope.source = &life->contact->public;
        envelope.context = record->context;
        envelope.tag = record->tag;
        envelope.order = ++s->arrivals;
        if (!overtakes(s, first, &envelope)) { /* straight from the ring */
            if (allocates(first) && !(first->buffer = allocate(record->length))) return false;
            copy(first->buffer, payload, record->length);
            receipt(s, life, way, record->length);
            report(s, first, &envelope, life, record->length, NF_OK, NULL);
            return true;
        }
    }
    if (!first && !may_queue(s, record->length)) return false;
    struct message *message =
        new_message(s, life, record->context, record->tag, eager ? record->length : record->size);
    if (!message) return false;
    if (eager && !(message->data = allocate(message->size))) {
        consume(s, message);
        return false;
    }
    if (eager) {
        copy(message->data, payload, message->size);
        message->state = MESSAGE_WHOLE;
        message->receipt = way;
    } else if (way == BY_RING) {
        direct_offered(s, message, record);
    } else if (way == BY_LINK) {
        pair_offered(message, record);
    } else {
        table_add(&s->tickets, &message->ticket, record->message);
        message->flags = record->flags;
    }
    message->envelope.order = ++s->arrivals;
    place(s, message);
    return true;
}

/* The daemon offers the rest of a message that was offered on a direct ring or link. If that offer is no
 * longer open, the message has been received or declined, and only our answer was lost. */
void receive_offered_again(struct session *s, struct life *life, const struct record *record) {
    struct message *message =
        life->in ? direct_find(life->in, record->tag) : pair_find(life->pair, record->tag);
    if (!message || record->size != message->size - record->context || record->context > message->fetched) {
        if (s->state == SESSION_OPEN) outbox_tell(s, R_DECLINE, life, record->message, 0);
        return;
    }
    forget_ticket(s, message);
    table_add(&s->tickets, &message->ticket, record->message);
    message->base = record->context;
    message->flags = record->flags & F_TIMED;
    if (message->state == MESSAGE_EXPOSED) message->state = MESSAGE_ANNOUNCED;
    if (message->state == MESSAGE_MOVING) outbox_tell(s, R_ACCEPT, life, record->message, 0);
}

/* Transfers. */

/* Where a message's bytes go now. The caller's buffer is written only once the match is sure to stand. */
static char *destination(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    bool revocable = message->flags & F_TIMED;
    if (receive && receive->state == NF_TENTATIVE && !revocable && !overtakes(s, receive, &message->envelope))
        request_move(s, receive, NF_MOVING, NULL);
    bool committed = receive && (receive->state == NF_MOVING || receive->state == NF_CANCELLING);
    if (!committed || allocates(receive) || revocable) {
        if (!message->data && !message->fetched) message->data = allocate(message->size);
        if (message->data || !receive || receive->state == NF_HELD) return message->data;
        commit_before(s, receive); /* without memory for a copy, it must do without one */
        request_move(s, receive, receive->state == NF_TENTATIVE ? NF_MOVING : receive->state, NULL);
    } else if (message->data) {
        copy(receive->buffer, message->data, message->fetched);
        free(message->data);
        message->data = NULL;
    }
    return receive->buffer;
}

/* Its buffer, in which the bytes below `end` count as written from now on; or NULL without memory. */
char *receive_destination(struct session *s, struct message *message, int64_t end) {
    /* After a REDIRECT, and before its echo, the rest goes to the buffer that has the start. */
    char *to = message->state == MESSAGE_IN_PLACE ? message->receive->buffer : destination(s, message);
    if (to && end > message->fetched) message->fetched = end;
    return to;
}

/* Take a DRAIN or a PART: `size` bytes of a message, from `offset`. */
bool receive_fetch(struct session *s, const struct record *record, const char *payload) {
    struct message *message = receive_find(s, record->message);
    int64_t size = record->kind == R_PART ? record->length : record->size;
    if (message &&
        (message->state == MESSAGE_ANNOUNCED || record->offset > message->size - message->base - size)) {
        s->broken = "its daemon delivered bytes that were not asked for";
    } else if (message && size) {
        int64_t offset = message->base + record->offset;
        char *to = receive_destination(s, message, offset + size);
        if (!to) return false;
        copy(to + offset, payload, size);
    }
    if (record->kind == R_DRAIN) outbox_tell(s, R_DRAINED, NULL, 0, 0);
    return true;
}

bool receive_complete(struct session *s, struct message *message) {
    nf_request *receive = message->receive;
    bool in_buffer = message->state == MESSAGE_IN_PLACE || (message->fetched && !message->data);
    if (!in_buffer && !message->data && !(message->data = allocate(message->size))) return false;
    forget_ticket(s, message);
    message->state = MESSAGE_WHOLE;
    if (in_buffer)
        deliver(s, message);
    else if (receive && receive->state != NF_HELD)
        deliver_in_order(s, message);
    return true;
}

/* Take the payload of an offer, which has come unasked. From now on the message is like an eager one. */
bool receive_pushed(struct session *s, struct life *life, const struct record *record, const char *payload) {
    struct message *message = receive_find(s, record->message);
    if (!message) { /* we have declined it */
        outbox_receipt(s, life, record->length);
        return true;
    }
    if (message->size != record->length) {
        s->broken = "its daemon delivered a payload that differs in size from its message";
        return true;
    }
    if (message->size) {
        char *to = receive_destination(s, message, message->size);
        if (!to) return false;
        copy(to, payload, message->size);
    }
    message->receipt = BY_DAEMON;
    if (receive_complete(s, message)) return true;
    message->receipt = NO_WAY;
    return false;
}

/* Taking back. */

static struct message *unpair(nf_request *receive) {
    struct message *message = receive->message;
    receive->message = NULL;
    message->receive = NULL;
    return message;
}

/* Tentative receives have lost their messages. Match them, and those after them, as if these had never come.
 */
void receive_match_again(struct session *s) {
    nf_request *first = s->orphan;
    s->orphan = NULL;
    struct link again;
    list_init(&again);
    int64_t latest = 0;
    for (struct link *link = first->envelope.links, *next; link != &s->tentative.entries; link = next) {
        nf_request *receive = request_of(entry_of(link));
        next = link->next;
        if (receive->message && receive->message->state == MESSAGE_IN_PLACE) continue;
        if (receive->message) {
            if (receive->message->envelope.order > latest) latest = receive->message->envelope.order;
            queue_add(&s->unexpected, &unpair(receive)->envelope);
        }
        request_move(s, receive, NF_NEW, &again);
    }
    for (nf_request *receive; (receive = first_waiting(&again));) receive_start(s, receive);
    for (struct link *link = s->unexpected.entries.next, *next; link != &s->unexpected.entries; link = next) {
        next = link->next;
        if (entry_of(link)->order > latest) break;
        if (!queue_match(&s->posted, entry_of(link))) continue;
        queue_remove(&s->unexpected, entry_of(link));
        place(s, message_of(entry_of(link)));
    }
}

/* A send that may have returned is lost with its node. What came after it would hide the gap. */
static void drop_after(struct session *s, struct message *lost) {
    for (struct link *link = lost->envelope.links->next, *next; link != &s->unexpected.entries; link = next) {
        next = link->next;
        if (message_of(entry_of(link))->life == lost->life) receive_drop(s, message_of(entry_of(link)));
    }
}

/* Whether its receive's buffer is untouched, and no later receive has a message that it cannot give up. */
static bool can_match_again(const struct session *s, const struct message *message, bool touched_in_place) {
    const nf_request *receive = message->receive;
    if (touched_in_place || (message->fetched && !message->data) || receive->flags & CLAIMED) return false;
    return receive->state != NF_MOVING || receive->envelope.order == s->latest_taker;
}

/* `flags` are those of a WITHDRAW. */
void receive_withdraw(struct session *s, struct message *message, unsigned flags) {
    nf_request *receive = message->receive;
    if (!list_empty(&message->claimed)) {
        forget_ticket(s, message);
        message->state = MESSAGE_WITHDRAWN;
    } else if (!receive) {
        bool may_have_returned = message->flags & F_BUFFERABLE || message->state != MESSAGE_ANNOUNCED;
        if (may_have_returned && !(flags & F_REFUSED)) drop_after(s, message);
        receive_drop(s, message);
    } else if (flags & F_FAILED) {
        conclude(s, message, NF_LOST,
                 message->life->ending ? message->life->ending : "it died in mid-message");
    } else if (receive->state == NF_CANCELLING) {
        conclude(s, message, NF_CANCELLED, NULL);
    } else if (can_match_again(s, message, flags & F_TOUCHED)) {
        request_move(s, receive, NF_TENTATIVE, NULL);
        consume(s, message);
        if (!s->orphan || receive->envelope.order < s->orphan->envelope.order) s->orphan = receive;
    } else {
        conclude(s, message, NF_LOST, "it took the message back in mid-transfer");
    }
}

/* Give up a matched receive, whose message goes back to its old place. If the daemon writes to the buffer,
 * this is called again on its echo. Without memory for what has come so far, the receive goes on. */
void receive_abandon(struct session *s, nf_request *receive) {
    struct message *message = receive->message;
    if (message->state == MESSAGE_IN_PLACE && receive->state != NF_CANCELLING) {
        outbox_tell(s, R_REDIRECT, message->life, message->ticket.key, 0);
        outbox_tell(s, R_ECHO, NULL, request_id(s, receive), 0);
        request_move(s, receive, NF_CANCELLING, NULL);
        return;
    }
    if (s->state != SESSION_OPEN) {
        conclude(s, message, NF_CANCELLED, NULL);
        return;
    }
    if (message->state == MESSAGE_IN_PLACE) {
        message->state = MESSAGE_MOVING;
        message->fetched = message->size;
    }
    if (message->fetched && !message->data) {
        if (!(message->data = allocate(message->size))) return;
        copy(message->data, receive->buffer, message->fetched);
    }
    request_finish(s, receive, NF_CANCELLED, NULL);
    place(s, unpair(receive));
}

bool receive_put_back(struct session *s, nf_request *receive) {
    struct message *kept = receive->message;
    if (kept) {
        receive->message = NULL;
        list_remove(&kept->claimed);
        (kept->state == MESSAGE_WITHDRAWN ? consume : place)(s, kept);
        return true;
    }
    struct life *life = directory_life_of(s, peer_of(receive), receive->handle);
    struct message *message =
        new_message(s, life, receive->envelope.context, receive->envelope.tag, receive->size);
    if (!message) return false;
    if (allocates(receive)) {
        message->data = receive->buffer;
        receive->buffer = NULL;
    } else if ((message->data = allocate(message->size))) {
        copy(message->data, receive->buffer, message->size);
    } else {
        consume(s, message);
        return false;
    }
    message->state = MESSAGE_WHOLE;
    message->envelope.order = receive->progress;
    count_received(s, -message->size); /* the next receive counts it again */
    place(s, message);
    return true;
}

/* Once no request is pending. */
void receive_free(struct session *s) {
    while (s->unexpected.count) {
        struct message *message = message_of(entry_of(s->unexpected.entries.next));
        queue_remove(&s->unexpected, &message->envelope);
        list_insert(&s->claimed, &message->claimed);
    }
    for (struct link *link = s->claimed.next, *next; link != &s->claimed; link = next) {
        next = link->next;
        free(container_of(link, struct message, claimed)->data);
        free(container_of(link, struct message, claimed));
    }
    for (struct keyed *item = table_clear(&s->retired), *next; item; item = next) {
        next = item->next;
        free(container_of(item, struct retired, context));
    }
    free((void *)s->tickets.buckets);
    free(s->spare);
}
