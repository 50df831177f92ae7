/* The calls of nf.h that send, receive, cancel and reap. None of them waits for a peer. */
#include "endpoint/internal.h"

/* This clock is up to a tick behind, but is cheaper to read. */
static int64_t roughly_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int nf_inject(nf_endpoint *ep, nf_contact *to, int64_t context, int64_t tag, const void *data, int64_t size) {
    struct session *s = enter(ep);
    if (ring_ready(&s->inbound)) session_catch_up(s); /* the peer's life may have ended */
    if (s->wants_acks) session_catch_up(s);
    int sent = send_inject(s, (struct contact *)to, context, tag, data, size);
    if (!list_empty(&s->to_transmit)) session_resume(s); /* the send may have found a link broken */
    wake_and_forward(ep, true);
    sent += sent && s->done;
    unlock(ep);
    return sent;
}

int nf_take(nf_endpoint *ep, struct nf_envelope *envelope, struct nf_room *room) {
    int taken = session_take(enter(ep), envelope, room);
    if (!taken && !(room->flags & NF_IMMEDIATE) && spin_on_rings(ep))
        taken = session_take(&ep->session, envelope, room);
    wake_and_forward(ep, false);
    unlock(ep);
    return taken;
}

bool nf_start(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    session_start(s, request);
    bool over = request->state == NF_DONE;
    if (!over) request->since = roughly_now();
    for (int round = 0; round < LONGEST_WORK && request->kind == NF_COLLECTIVE && request->state != NF_DONE;
         round++) {
        wake_concerned(ep);
        if (!spin_on_rings(ep) || session_step(s, true) <= 0) break;
    }
    wake_and_forward(ep, request->kind == NF_SEND);
    unlock(ep);
    return over;
}

void nf_cancel(nf_endpoint *ep, nf_request *request, bool abandon) {
    struct session *s = enter(ep);
    if (!abandon) session_catch_up(s); /* the record that matches it may be unread */
    session_cancel(s, request, abandon);
    leave(ep);
}

bool nf_put_back(nf_endpoint *ep, nf_request *request) {
    struct session *s = enter(ep);
    bool kept = true;
    if (request->kind == NF_RECEIVE || request->kind == NF_CLAIM)
        kept = s->state != SESSION_OPEN || receive_put_back(s, request);
    else if (list_empty(&peer_of(request)->discard))
        list_insert(&s->discards, &peer_of(request)->discard);
    if (s->state != SESSION_FAILED) session_resume(s);
    leave(ep);
    return kept;
}

nf_request *nf_reap(nf_endpoint *ep, int64_t *count) {
    *count = atomic_load_explicit(&ep->reaped, memory_order_relaxed);
    if (*count == atomic_load_explicit(&ep->completions, memory_order_relaxed)) return NULL;
    enter(ep);
    nf_request *batch = reap(ep, count);
    unlock(ep);
    return batch;
}
