/* Ties the parts together: begins and ends the session, and takes each request to its rule. */
#include "state/session.h"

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
    struct link *lists[] = {&s->pending,     &s->gated,      &s->closers, &s->discards, &s->backlog,
                            &s->over_budget, &s->settling,   &s->held,    &s->claimed,  &s->routes,
                            &s->ready_runs,  &s->pairs,      &s->talking, &s->corked,   &s->heard,
                            &s->departed,    &s->superseded, NULL};
    for (struct link **list = lists; *list; list++) list_init(*list);
    hint(&header->takes_pushes, 1);
    sockets_init(&s->sockets, config->link_after ? config->lender : -1);
    queue_init(&s->posted, true);
    queue_init(&s->tentative, true);
    queue_init(&s->unexpected, false);
    return outbox_reserve(s, MAX_INLINE); /* so that a full ring and a full heap are seldom fatal together */
}

void session_free(struct session *s) {
    receive_free(s);
    directory_free(s);
    direct_free(s);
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
            direct_offer_all_again(s);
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
        bool ends = request->kind < NF_SYNC || request->kind == NF_ARRIVAL;
        if (ends && !awaited) session_withdraw(s, request, true);
    }
}

void session_route(struct session *s, nf_request *request) {
    struct contact *peer = peer_of(request);
    switch (request->kind) {
    case NF_SEND: send_start(s, request); break;
    case NF_RECEIVE:
    case NF_PROBE:
    case NF_CLAIM: receive_start(s, request); break;
    case NF_REACH:
    case NF_WATCH:
        if (!request_bind(request, peer->life))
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
    case NF_RETIRE: receive_retire(s, request); break;
    case NF_ARRIVAL: receive_await_arrival(s, request); break;
    case NF_SYNC: outbox_tell(s, R_ECHO, NULL, request_id(s, request), 0); /* fall through */
    case NF_CUSTOM: request_move(s, request, NF_ANNOUNCED, NULL);
    }
}

/* The news of a life's end may lie unread, and a new request must not be bound to that life. A receive is
 * posted before the ring is read all the same, as its message can then be copied straight from there. */
void session_start(struct session *s, nf_request *request) {
    bool internal = request->kind == NF_SYNC || request->kind == NF_CLOSE,
         sends = request->kind == NF_SEND || request->kind == NF_COLLECTIVE,
         receives = request->kind == NF_RECEIVE || request->kind == NF_COLLECTIVE;
    if (sends ? ring_ready(&s->inbound) || s->wants_acks : !receives && request->kind != NF_RETIRE)
        session_catch_up(s);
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
    session_route(s, request);
    for (int step = 0; step < RINGFUL && receives && request->state != NF_DONE; step++)
        if (session_step(s, true) <= 0) break;
    session_resume(s);
    s->starting = NULL;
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
