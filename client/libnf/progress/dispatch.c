/* Hands each kind of request to the function that starts it, or cancels it. */
#include "progress/internal.h"

void session_withdraw(struct session *s, nf_request *request, bool abandon) {
    if (request->kind == NF_FLUSH && request->id.key > s->cancelled_flush)
        s->cancelled_flush = request->id.key;
    if (request->kind == NF_COLLECTIVE)
        collective_cancel(s, request);
    else
        withdraw_request(s, request, abandon);
}

/* A closing session puts no message back, so cancelling one request finishes no other, and `next` stays
 * valid. */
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

void session_dispatch(struct session *s, nf_request *request) {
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
        request_move(s, request, NF_QUEUED, &s->fenced);
        break;
    case NF_COLLECTIVE: collective_start(s, request); break;
    case NF_RETIRE: receive_retire(s, request); break;
    case NF_ARRIVAL: receive_await_arrival(s, request); break;
    case NF_SYNC: outbox_put_simple(s, R_ECHO, NULL, request_id(s, request), 0); /* fall through */
    case NF_CUSTOM: request_move(s, request, NF_ANNOUNCED, NULL);
    }
}
