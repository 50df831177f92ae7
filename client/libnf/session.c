/* Ties the parts together: takes each request, and each of the daemon's records, to its rule. */
#include "session.h"

enum { STEP = 256 << 10, RECORD_COST = 256 }; /* bytes that one step may copy, and what a record counts for */

enum { RINGFUL = 16 }; /* steps that are sure to empty a full ring */

bool session_init(struct session *s, const struct nf_config *config, const struct driver *driver,
                  int64_t pid) {
    struct arena_header *header = config->arena;
    *s = (struct session){.header = header,
                          .arena_size = config->arena_size,
                          .eager_limit = config->eager_limit,
                          .connect_timeout = config->connect_timeout,
                          .driver = driver,
                          .pid = pid,
                          .direct_after = config->direct_after ? config->direct_after
                                          : config->link_after ? config->link_after
                                                               : NF_NEVER,
                          .pool = config->pool,
                          .pool_size = config->pool_size,
                          .due = NF_NEVER,
                          .done_end = &s->done};
    s->submissions = (struct ring){
        .words = &header->submissions, .data = (char *)header + SUBMISSION_RING, .size = RING_SIZE};
    s->inbound = (struct ring){
        .words = &header->completions, .data = (char *)header + COMPLETION_RING, .size = RING_SIZE};
    struct link *lists[] = {&s->pending, &s->gated,       &s->closers,    &s->discards,
                            &s->backlog, &s->over_budget, &s->settling,   &s->held,
                            &s->claimed, &s->routes,      &s->ready_runs, &s->pairs,
                            &s->talking, &s->corked,      &s->heard,      NULL};
    for (struct link **list = lists; *list; list++) list_init(*list);
    sockets_init(&s->sockets, config->link_after ? config->lender : -1);
    queue_init(&s->posted, true);
    queue_init(&s->tentative, true);
    queue_init(&s->unexpected, false);
    return outbox_reserve(s, MAX_INLINE); /* so that a full ring and a full heap are seldom fatal together */
}

void session_free(struct session *s) {
    receive_free(s);
    directory_free(s);
    table_clear(&s->ids);
    free(s->overflow);
    free(s->spare_run);
    free(s->scratch);
}

static void review_deadlines(struct session *s) {
    s->due = NF_NEVER;
    receive_release(s);
    const nf_request *delayed = first_waiting(&s->backlog);
    const struct pair *pair = delayed ? delayed->life->pair : NULL;
    if (pair && pair->patience) s->due = min(s->due, pair->patience);
    for (struct link *link = s->routes.next, *next; s->exposed && link != &s->routes; link = next) {
        struct route *route = container_of(link, struct route, watched);
        next = link->next;
        if (route == route->life->out) direct_answered(s, route);
    }
}

/* Go on with whatever waited for something that the last change may have brought. */
void session_resume(struct session *s) {
    do {
        if (!list_empty(&s->ready_runs)) collective_resume(s);
        if (!list_empty(&s->talking)) pairs_transmit(s);
        if (s->overflow_end || s->unsent || !list_empty(&s->over_budget)) send_resume(s);
        if (!list_empty(&s->held) || s->due != NF_NEVER) review_deadlines(s);
    } while (!list_empty(&s->ready_runs));
    nf_request *request;
    while ((request = first_waiting(&s->gated)) && !request->progress) {
        if (request->kind == NF_FLUSH && s->stray_flush) break; /* retries must not pile up in the daemon */
        if (request->kind == NF_CLOSE && s->state == SESSION_CLOSING) {
            outbox_tell(s, R_CLOSE, NULL, 0, 0);
            s->state = SESSION_CLOSED;
        }
        if (request->kind == NF_FLUSH) pairs_replay(s);
        outbox_tell(s, request->kind == NF_FLUSH ? R_FLUSH : R_ECHO, NULL, request_id(s, request), 0);
        request_move(s, request, NF_ANNOUNCED, NULL);
    }
    while (s->pending_count == s->closer_count && (request = first_waiting(&s->closers)))
        request_finish(s, request, NF_OK, NULL);
}

void session_withdraw(struct session *s, nf_request *request, bool abandon) {
    if (request->kind == NF_FLUSH && request->id.key > s->stray_flush) s->stray_flush = request->id.key;
    if (request->kind == NF_SEND && request->state >= NF_ANNOUNCED)
        send_cancel(s, request, abandon);
    else if (request->kind == NF_COLLECTIVE)
        collective_cancel(s, request);
    else if (!request->message)
        request_finish(s, request, NF_CANCELLED, NULL);
    else if (abandon && request->state != NF_CANCELLING)
        receive_abandon(s, request);
}

void session_cancel(struct session *s, nf_request *request, bool abandon) {
    if (request->state == NF_DONE) return;
    session_withdraw(s, request, abandon);
    session_resume(s);
}

/* From now on no message is put back, so cancelling one request finishes no other. */
static void begin_close(struct session *s, bool abort) {
    if (s->state == SESSION_OPEN) s->state = SESSION_CLOSING;
    pairs_unlink(s);
    for (struct link *link = s->pending.next, *next; link != &s->pending; link = next) {
        nf_request *request = container_of(link, nf_request, pending);
        next = link->next;
        request->flags |= abort ? NF_ABORT : 0;
        bool awaited = request->kind == NF_SEND && !abort && !(request->flags & DETACHED);
        if (request->kind < NF_SYNC && !awaited) session_withdraw(s, request, true);
    }
}

static void route(struct session *s, nf_request *request) {
    struct contact *peer = peer_of(request);
    switch (request->kind) {
    case NF_SEND: send_start(s, request); break;
    case NF_RECEIVE:
    case NF_PROBE:
    case NF_CLAIM: receive_start(s, request); break;
    case NF_REACH:
    case NF_WATCH:
        if (!(request->life = peer->life))
            directory_await(s, request);
        else if (request->kind == NF_REACH)
            request_finish(s, request, NF_OK, NULL);
        else
            request_move(s, request, NF_ANNOUNCED, &peer->watchers);
        break;
    case NF_CLOSE: begin_close(s, request->flags & NF_ABORT); /* fall through */
    case NF_FLUSH:
        request->progress = s->unsent + (request->kind == NF_FLUSH ? s->exposed : 0);
        request_move(s, request, NF_QUEUED, &s->gated);
        break;
    case NF_COLLECTIVE: collective_start(s, request); break;
    case NF_SYNC: outbox_tell(s, R_ECHO, NULL, request_id(s, request), 0); /* fall through */
    case NF_CUSTOM: request_move(s, request, NF_ANNOUNCED, NULL);
    }
}

/* Take what is in the ring now, and no more than a ring's worth of what follows. */
void session_catch_up(struct session *s) {
    if (s->link_count) pairs_listen(s, false);
    for (int step = 0; step < RINGFUL && session_step(s, false) > 0; step++) continue;
}

/* The news of a life's end may lie unread, and a new request must not be bound to that life. A receive is
 * posted before the ring is read all the same, as its message can then be copied straight from there. */
void session_start(struct session *s, nf_request *request) {
    bool internal = request->kind == NF_SYNC || request->kind == NF_CLOSE,
         sends = request->kind == NF_SEND || request->kind == NF_COLLECTIVE,
         receives = request->kind == NF_RECEIVE || request->kind == NF_COLLECTIVE;
    if (sends ? ring_ready(&s->inbound) || s->wants_acks : !receives) session_catch_up(s);
    bool refused = s->state == SESSION_FAILED || (s->state != SESSION_OPEN && !internal);
    if (refused || (s->pending_count >= MAX_REQUESTS && !internal)) {
        request->state = NF_DONE;
        request->status = refused ? NF_FAILED : NF_LIMIT;
        request->reason =
            refused ? s->failure : "the endpoint has 1048576 pending requests; wait for some of them first";
        return;
    }
    s->starting = request;
    request_enter(s, request);
    route(s, request);
    for (int step = 0; step < RINGFUL && receives && request->state != NF_DONE; step++)
        if (session_step(s, true) <= 0) break;
    session_resume(s);
    s->starting = NULL;
}

static bool bound(struct session *s, const struct record *record, const char *address) {
    struct contact *contact = directory_contact(s, address, record->length);
    if (!contact || !directory_bind(s, contact, record->handle)) return false;
    for (nf_request *request; (request = first_waiting(&contact->unbound));)
        if (request->state == NF_POSTED)
            request_move(s, request, NF_POSTED, NULL);
        else
            route(s, request);
    return true;
}

/* The payload is an address, a space, and why it has no life. */
static bool absent(struct session *s, const char *text, size_t size) {
    const char *space = memchr(text, ' ', size);
    size_t length = space ? (size_t)(space - text) : size, skip = length + (space != NULL);
    struct contact *contact = directory_contact(s, text, length);
    if (contact) directory_absent(s, contact, directory_intern(s, text + skip, size - skip));
    return contact;
}

static void ended(struct session *s, struct life *life, const struct record *record, const char *reason) {
    struct contact *contact = life->contact;
    life->ending = directory_intern(s, reason, record->length);
    contact->life = NULL;
    contact->last = life;
    if (life->out) direct_disconnect(s, life, NF_LOST, life->ending);
    if (life->pair) pair_end(s, life->pair);
    if ((record->flags & F_FAILED || life->discarded || life->handed > record->size) &&
        list_empty(&contact->discard))
        list_insert(&s->discards, &contact->discard);
    nf_request *fresh = NULL, *request;
    for (struct link *link = s->posted.entries.next, *next; contact->posted; link = next) {
        next = link->next;
        request = container_of(entry_of(link), nf_request, envelope);
        if (peer_of(request) != contact) continue;
        if (request == s->starting)
            request_move(s, fresh = request, NF_NEW, NULL);
        else
            request_finish(s, request, NF_LOST, life->ending);
    }
    if (fresh) route(s, fresh);
    while ((request = first_waiting(&contact->watchers))) request_finish(s, request, NF_OK, NULL);
}

static void echoed(struct session *s, nf_request *request) {
    if (request->kind == NF_RECEIVE)
        receive_abandon(s, request);
    else if (request->kind == NF_SEND) /* its SENT would have come first, had it been taken back */
        request_move(s, request, NF_MOVING, NULL);
    else if (request->kind == NF_CLOSE)
        request_move(s, request, NF_SETTLING, &s->closers);
    else if (request->kind == NF_FLUSH && !list_empty(&s->discards))
        report_discard(s, request, container_of(s->discards.next, struct contact, discard));
    else
        request_finish(s, request, NF_OK, NULL);
}

static void take_for_pair(struct session *s, const struct record *record, const char *payload,
                          struct pair *pair) {
    switch (record->kind) {
    case R_MARK: pair_marked(s, pair, record->message); break;
    case R_RETRACT: pair_retracted(s, pair, record->message); break;
    case R_UNLINK: pair_unlink(s, pair); break;
    case R_REPLAYED: pair_returned(s, pair, record, payload); break;
    default: break;
    }
}

/* Any record but a message. False without memory, and then nothing has changed. */
static bool take(struct session *s, const struct record *record, const char *payload, struct life *life) {
    nf_request *request = record->kind == R_ECHO ? request_find(s, record->message) : NULL;
    if ((record->kind == R_FILL || record->kind == R_DRAIN) && record->place > s->arena_size - record->size) {
        s->broken = "its daemon named a place outside the shared memory";
        return true;
    }
    struct message *message =
        record->kind == R_RECEIVED || record->kind == R_WITHDRAW ? receive_find(s, record->message) : NULL;
    if (message && record->kind == R_WITHDRAW) receive_withdraw(s, message, record->flags);
    switch (record->kind) {
    case R_DRAIN: return receive_fetch(s, record, (char *)s->header + record->place);
    case R_PART: return receive_fetch(s, record, payload);
    case R_RECEIVED: return !message || receive_complete(s, message);
    case R_BOUND: return bound(s, record, payload);
    case R_ABSENT: return absent(s, payload, record->length);
    case R_FILL: send_fill(s, record); break;
    case R_SENT: send_sent(s, record); break;
    default: break;
    }
    if (life && record->kind == R_CONNECT) return direct_connect(s, life, record);
    if (life && record->kind == R_LINKS) return pair_connect(s, life, record);
    if (life && record->kind == R_OFFER) pair_offered_again(s, life, record);
    if (life && life->pair) take_for_pair(s, record, payload, life->pair);
    if (life && record->kind == R_ENDED) ended(s, life, record, payload);
    if (life && record->kind == R_MARK && life->in) direct_marked(s, life->in, record->message);
    if (life && record->kind == R_GONE && !(record->flags & F_SHARED) && life->in)
        direct_orphaned(s, life->in);
    if (life && record->kind == R_GONE && record->flags & F_SHARED && life->out)
        direct_disconnect(s, life, NF_LOST, "it was closed, or its process ended");
    if (record->kind == R_ECHO && record->message == s->stray_flush) s->stray_flush = 0;
    if (request) echoed(s, request);
    return true;
}

static inline void release(struct session *s) {
    s->direct_first = true;
    if (!ring_release(&s->inbound)) return;
    s->behind = true;
    outbox_tell(s, R_ROOM, NULL, 0, 0);
}

static struct route *ready_route(struct session *s) {
    for (struct link *link = s->routes.next; link != &s->routes; link = link->next)
        if (route_ready(container_of(link, struct route, watched)))
            return container_of(link, struct route, watched);
    return NULL;
}

bool session_ready(struct session *s) { return ready_route(s) || pairs_ready(s) || ring_ready(&s->inbound); }

/* Whether the queue has an entry that matches. `tag` is -1 for any. */
static __attribute__((noinline)) bool holds(struct queue *queue, nf_contact *source, int64_t context,
                                            int64_t tag) {
    struct entry entry; /* a search reads only these */
    entry.source = source;
    entry.context = context;
    entry.tag = tag;
    entry.ignore = tag < 0 ? -1 : 0;
    entry.context_ignore = 0;
    return queue_match(queue, &entry);
}

/* Copy the record's message out, if it is the one that is wanted and no posted receive's. */
ALWAYS_INLINE bool take_message(struct session *s, struct nf_envelope *wanted, struct nf_room *room,
                                const struct record *record, const char *payload, struct life *life) {
    nf_contact *source = &life->contact->public;
    if (record->context != wanted->context || (wanted->tag >= 0 && record->tag != wanted->tag)) return false;
    /* A sender that the caller has never named takes memory to name, and then it would be too late to fail.
     */
    if (wanted->source ? wanted->source != source : !source->user) return false;
    if (s->posted.count && holds(&s->posted, source, record->context, record->tag)) return false;
    if (record->length > room->capacity) {
        char *larger = room->flags & NF_ALLOCATE ? malloc(record->length) : NULL;
        if (!larger) return false;
        room->buffer = larger;
    }
    *wanted = (struct nf_envelope){source, record->context, record->tag, record->length};
    memcpy(room->buffer, payload, record->length);
    s->latest_taker = ++s->serial;
    return true;
}

static __attribute__((noinline)) bool take_direct(struct session *s, struct nf_envelope *wanted,
                                                  struct nf_room *room, struct route *route) {
    struct record record;
    const char *payload = route == route->life->in ? direct_peek(s, route, &record) : NULL;
    if (!payload || record.kind != R_SEND || !take_message(s, wanted, room, &record, payload, route->life))
        return false;
    direct_advance(s, route, &record);
    direct_receipt(s, route, record.length);
    return true;
}

static struct direct_link *first_heard(struct session *s) {
    return list_empty(&s->heard) ? NULL : container_of(s->heard.next, struct direct_link, heard);
}

static void pass_record(struct session *s, struct direct_link *link, const struct record *record) {
    link_advance(s, link, record);
    pair_arrived(s, link->pair, record);
    s->direct_first = false;
    list_remove(&link->heard);
    if (link->at != link->packet_end || link->start != link->end || !link->drained)
        link_hear(s, link); /* at the back of the line */
}

static __attribute__((noinline)) bool take_linked(struct session *s, struct nf_envelope *wanted,
                                                  struct nf_room *room, struct direct_link *link) {
    if (link->pair->landing) return false; /* a chunk could change the queues that the caller has searched */
    struct record record;
    int64_t work = 0, pending = s->pending_count;
    const char *payload = link_peek(s, link, &record, &work, 2 * (int64_t)STEP);
    bool taken =
        payload && record.kind == R_SEND && take_message(s, wanted, room, &record, payload, link->pair->life);
    if (taken) {
        pass_record(s, link, &record);
        pair_receipt(s, link->pair, record.length);
    }
    if (s->pending_count != pending || s->unsent || !list_empty(&s->talking)) session_resume(s);
    return taken;
}

ALWAYS_INLINE bool take_relayed(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    struct record record;
    const char *payload = ring_peek(&s->inbound, &record);
    struct life *life = payload && record.kind == R_SEND ? directory_life(s, record.handle) : NULL;
    if (!life || life->in /* which may hold earlier ones */) return false;
    if (!take_message(s, wanted, room, &record, payload, life)) return false;
    s->inbound.position += footprint(&record);
    release(s);
    outbox_receipt(s, life, record.length);
    return true;
}

/* The common case of a blocking receive. See nf_take. */
int session_take(struct session *s, struct nf_envelope *wanted, struct nf_room *room) {
    if (s->state != SESSION_OPEN || s->tentative.count) return -1;
    if (s->unexpected.count && holds(&s->unexpected, wanted->source, wanted->context, wanted->tag)) return -1;
    if (s->link_count) pairs_uncork(s);
    struct route *via = ready_route(s);
    struct direct_link *link = first_heard(s);
    if (!((via || link) && s->direct_first) && ring_ready(&s->inbound))
        return take_relayed(s, wanted, room) ? 1 : -1;
    if (link) return take_linked(s, wanted, room, link) ? 1 : -1;
    if (via) return take_direct(s, wanted, room, via) ? 1 : -1;
    if (s->link_count && (!list_empty(&s->talking) || room->flags & NF_IMMEDIATE)) return -1;
    return wanted->source && !((struct contact *)wanted->source)->life ? -1 : 0;
}

/* One step. If it is `lazy`, it leaves a message that no receive waits for in its ring, once there is
 * something to show: the caller's next receive may save it a copy. */
struct step {
    bool lazy, starved;
    int64_t pending, work;
};

/* These two return false if the step must end. */
static bool arrive(struct session *s, struct step *step, const struct record *record, const char *payload,
                   struct life *life, enum way way) {
    struct entry envelope; /* a search reads only these */
    envelope.source = &life->contact->public;
    envelope.context = record->context;
    envelope.tag = record->tag;
    struct entry *first = queue_match(&s->posted, &envelope);
    if (!first && step->lazy && s->pending_count < step->pending) return false;
    step->starved = !receive_arrive(s, record, payload, life, way,
                                    first ? container_of(first, nf_request, envelope) : NULL);
    if (!step->starved)
        step->work += RECORD_COST + record->length + (way == BY_RING && first ? record->size : 0);
    return !step->starved;
}

static bool read_direct(struct session *s, struct step *step, struct route *route) {
    struct record record;
    for (const char *payload; (payload = direct_peek(s, route, &record));) {
        if (step->work >= STEP || !arrive(s, step, &record, payload, route->life, BY_RING)) return false;
        direct_advance(s, route, &record);
    }
    return true;
}

static bool read_replayed(struct session *s, struct step *step, struct record record, const char *payload,
                          struct life *life) {
    if (!pair_replayed(life->pair, &record)) {
        step->work += RECORD_COST;
        return true;
    }
    if (!arrive(s, step, &record, payload, life, BY_LINK)) return false;
    pair_arrived(s, life->pair, &record);
    return true;
}

static void read_daemon(struct session *s, struct step *step) {
    int64_t start = s->inbound.position;
    while (step->work < STEP && !s->broken && s->inbound.position != s->inbound.known) {
        struct record record;
        const char *payload = ring_peek(&s->inbound, &record);
        bool arrival =
            payload && (record.kind == R_SEND || (record.kind == R_OFFER && !(record.flags & F_AGAIN)));
        struct life *life = payload && record.handle ? directory_life(s, record.handle) : NULL;
        if (!payload || (arrival && !life) || (record.kind == R_OFFER && !record.message)) {
            s->broken = "its daemon wrote a corrupt record";
            break;
        }
        if (record.kind == R_WITHDRAW) /* a run of these is dealt with at once */
            life = NULL;
        else if (s->orphan)
            receive_match_again(s);
        /* What a life has in its direct ring, it wrote before this. */
        if (life && life->in && !read_direct(s, step, life->in)) break;
        if (life && record.kind == R_REPLAY) {
            if (!read_replayed(s, step, record, payload, life)) break;
        } else if (!arrival) {
            if ((step->starved = !take(s, &record, payload, life))) break;
            bool copies = (record.kind == R_FILL || record.kind == R_DRAIN) && !s->broken;
            step->work += RECORD_COST + record.length + (copies ? record.size : 0);
        } else if (life->garbled) {
            step->work += RECORD_COST;
        } else if (!arrive(s, step, &record, payload, life, BY_DAEMON)) {
            break;
        }
        s->inbound.position += footprint(&record);
    }
    if (s->orphan) receive_match_again(s);
    if (s->inbound.position != start) release(s);
}

static void read_routes(struct session *s, struct step *step) {
    for (struct route *route; step->work < STEP && (route = ready_route(s));) {
        if (route == route->life->out) {
            direct_answered(s, route);
            step->work += RECORD_COST;
        } else if (!read_direct(s, step, route)) {
            break;
        }
    }
}

static void read_links(struct session *s, struct step *step) {
    struct record record;
    for (struct direct_link *link; step->work < STEP && (link = first_heard(s));) {
        const char *payload = link_peek(s, link, &record, &step->work, STEP);
        if (payload && !arrive(s, step, &record, payload, link->pair->life, BY_LINK)) break;
        if (payload) {
            pass_record(s, link, &record);
        } else if (!list_empty(&link->heard)) { /* it has had its turn */
            list_remove(&link->heard);
            link_hear(s, link);
        }
        step->work++;
    }
}

/* Take records until about a piece has been copied. Returns 1 if there were any, or -1 if the next one needs
 * memory that is not to be had. */
int session_step(struct session *s, bool lazy) {
    if (s->state == SESSION_FAILED) return 0;
    struct step step = {.lazy = lazy, .pending = s->pending_count};
    bool direct_first = s->direct_first;
    if (direct_first) read_routes(s, &step);
    if (direct_first) read_links(s, &step);
    if (ring_ready(&s->inbound)) read_daemon(s, &step);
    if (!direct_first) read_routes(s, &step);
    if (!direct_first) read_links(s, &step);
    step.work += !list_empty(&s->talking);
    if (step.work) s->dozing = false;
    if (step.work || s->due != NF_NEVER) session_resume(s);
    return step.work ? 1 : -step.starved;
}

void session_fail(struct session *s, const char *reason) {
    if (s->state == SESSION_FAILED) return;
    s->state = SESSION_FAILED;
    s->failure = reason;
    s->due = NF_NEVER;
    pairs_unlink(s);
    while (!list_empty(&s->pending)) {
        nf_request *request = container_of(s->pending.next, nf_request, pending);
        if (request->state == NF_EXPOSED) {
            direct_disconnect(s, request->life, NF_FAILED, reason);
            continue;
        }
        if (request->kind == NF_COLLECTIVE) { /* it ends after its transfers */
            list_remove(&request->pending);
            continue;
        }
        if (request->message) list_insert(&s->claimed, &request->message->claimed); /* to be freed with us */
        request->message = NULL;
        request_finish(s, request, NF_FAILED, reason);
    }
    collective_resume(s);
}
