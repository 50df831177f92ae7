/* Goes on with the work that was waiting: for room, for budget, for earlier requests, or for a time. */
#include "progress/internal.h"

/* Act on the deadlines that have passed, and set `due` to the next. */
static void review_deadlines(struct session *s) {
    s->due = NF_NEVER;
    receive_finish_held(s);
    const nf_request *delayed = first_waiting(&s->backlog);
    const struct pair *pair = delayed ? delayed->life->pair : NULL;
    if (pair && pair->room_deadline) s->due = min(s->due, pair->room_deadline);
    for (struct link *link = s->watched_rings.next, *next; s->exposed && link != &s->watched_rings;
         link = next) {
        struct direct_ring *direct = container_of(link, struct direct_ring, watched);
        next = link->next;
        if (direct == direct->life->out) direct_ring_take_answers(s, direct);
    }
}

void session_resume(struct session *s) {
    do {
        if (!list_empty(&s->ready_runs)) collective_resume(s);
        if (!list_empty(&s->to_transmit)) pairs_transmit(s);
        if (s->overflow_end || s->unsent || !list_empty(&s->over_budget)) send_resume(s);
        if (!list_empty(&s->held) || s->due != NF_NEVER) review_deadlines(s);
    } while (!list_empty(&s->ready_runs));
    nf_request *request;
    /* A close waits for the receipts too, or the daemon would report their messages as discarded. */
    while ((request = first_waiting(&s->fenced)) && !request->progress && list_empty(&s->owing)) {
        /* Wait for the answer to a cancelled flush, so that a program's retries do not pile up in the
         * daemon. */
        if (request->kind == NF_FLUSH && s->cancelled_flush) break;
        if (request->kind == NF_CLOSE && s->state == SESSION_CLOSING) {
            direct_rings_offer_again(s);
            outbox_put_simple(s, R_CLOSE, NULL, 0, 0);
            s->state = SESSION_CLOSED;
        }
        if (request->kind == NF_FLUSH) pairs_replay(s);
        outbox_put_simple(s, request->kind == NF_FLUSH ? R_FLUSH : R_ECHO, NULL, request_id(s, request), 0);
        request_move(s, request, NF_ANNOUNCED, NULL);
    }
    while (s->pending_count == s->close_count && (request = first_waiting(&s->closes)))
        request_finish(s, request, NF_OK, NULL);
}
