/* Starts or cancels a request of the program's, with the progress that must come before and after. */
#include "progress/internal.h"

/* An unread record may say that the peer's life has ended, and a new request must not be bound to that life.
 * So the ring is read first. A receive is the exception: it is posted first, so that its message can be
 * copied straight from the ring. */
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
    session_dispatch(s, request);
    for (int step = 0; step < RINGFUL && receives && request->state != NF_DONE; step++)
        if (session_step(s, true) <= 0) break;
    session_resume(s);
    s->starting = NULL;
}

void session_cancel(struct session *s, nf_request *request, bool abandon) {
    if (request->state == NF_DONE) return;
    session_withdraw(s, request, abandon);
    session_resume(s);
}
