/* Runs a collective's schedule, on whichever thread makes progress. Its sends and receives are ordinary
 * requests, which keep the same order and meet the same failures as any other. When one finishes,
 * request_finish queues it in its run, and not for nf_reap. */
#include "protocol/internal.h"

enum { LARGEST_SPARE = 16 << 20, ALIGNMENT = 64 };

static struct run *new_run(struct session *s, nf_request *request) {
    const struct nf_schedule *schedule = request->schedule;
    int64_t addresses = (int64_t)sizeof(struct run) + schedule->transfers * (int64_t)sizeof(nf_request),
            scratch = addresses + (1 + schedule->buffers) * (int64_t)sizeof(char *),
            size = scratch + ALIGNMENT + schedule->scratch;
    struct run *run = s->spare_run;
    if (run && run->size >= size) {
        size = run->size;
        s->spare_run = NULL;
    } else if (!(run = malloc((size_t)size))) {
        return NULL;
    }
    *run = (struct run){.size = size,
                        .request = request,
                        .schedule = schedule,
                        .buffers = (char **)((char *)run + addresses)};
    list_init(&run->ready);
    run->buffers[0] = (char *)run + scratch + -((uintptr_t)run + (uintptr_t)scratch) % ALIGNMENT;
    for (int64_t i = 0; i < schedule->buffers; i++) run->buffers[1 + i] = ((char **)request->buffer)[i];
    return run;
}

/* The largest allocation is kept for the next run, as faulting in fresh pages costs more than the copies. */
static void end(struct session *s, struct run *run) {
    nf_request *request = run->request;
    request->run = NULL;
    request_finish(s, request, request->status, request->reason);
    list_remove(&run->ready);
    bool keep = run->size <= LARGEST_SPARE && (!s->spare_run || s->spare_run->size < run->size);
    free(keep ? s->spare_run : run);
    if (keep) s->spare_run = run;
}

static char *at(const struct run *run, int64_t location) {
    return run->buffers[location >> NF_OFFSET_BITS] + (location & ((INT64_C(1) << NF_OFFSET_BITS) - 1));
}

/* The first failure is the one reported. The collective ends once its transfers have let go of their
 * buffers. */
static void fail(struct session *s, struct run *run, enum nf_status status, const char *reason) {
    if (run->request->status != NF_OK) return;
    run->request->status = status;
    run->request->reason = reason;
    for (nf_request *transfer = run->transfers; transfer < run->transfers + run->started; transfer++)
        if (transfer->state != NF_DONE) withdraw_request(s, transfer, true);
}

void collective_cancel(struct session *s, nf_request *request) {
    fail(s, request->run, NF_CANCELLED, NULL);
    run_mark_ready(s, request->run);
}

/* Fail the collective if a finished transfer has failed, or had the wrong size. */
static void examine(struct session *s, struct run *run, const nf_request *transfer) {
    nf_request *request = run->request;
    bool whole = transfer->size == transfer->capacity;
    if (request->status != NF_OK || (transfer->status == NF_OK && whole)) return;
    request->envelope.source = transfer->envelope.source;
    request->size = transfer->size;
    request->capacity = transfer->capacity;
    fail(s, run, transfer->status == NF_OK ? NF_TRUNCATED : transfer->status, transfer->reason);
}

static void start_transfer(struct session *s, struct run *run, const struct nf_step *step) {
    const struct entry *envelope = &run->request->envelope;
    struct contact *peer = (struct contact *)step->peer;
    nf_request *transfer = &run->transfers[run->started++];
    bool sends = step->action == NF_DO_SEND;
    char *buffer = at(run, sends ? step->from : step->to);
    int64_t size = step->size;
    /* A collective's send may wait for its receiver. So a payload that does not fit the direct ring is read
     * from our memory, and is not buffered by the daemon. That also keeps a root from running far ahead. */
    bool on_ring = sends && peer->life && direct_ring_can_expose(peer->life->out);
    if (sends && (on_ring ? send_inject_on_ring : send_inject)(s, peer, envelope->context, envelope->tag,
                                                               buffer, size)) {
        transfer->state = NF_DONE;
        return;
    }
    *transfer =
        (nf_request){.kind = sends ? NF_SEND : NF_RECEIVE,
                     .flags = on_ring ? NF_SYNCHRONOUS : 0,
                     .buffer = buffer,
                     .capacity = size,
                     .envelope = {.source = step->peer, .context = envelope->context, .tag = envelope->tag},
                     .run = run};
    run->unfinished++;
    request_enter(s, transfer);
    (sends ? send_start : receive_start)(s, transfer);
}

static void note(char *notice, const struct nf_step *step) {
    memset(notice, 0, (size_t)step->size);
    memcpy(notice, &step->transfer, sizeof step->transfer);
}

static void expect(struct session *s, struct run *run, const struct nf_step *step) {
    int64_t theirs;
    memcpy(&theirs, at(run, step->from), sizeof theirs);
    if (theirs == step->transfer) return;
    run->request->size = theirs;
    run->request->capacity = step->transfer;
    fail(s, run, NF_TRUNCATED, NULL);
}

/* Returns false if the step must wait. */
static bool perform(struct session *s, struct run *run, const struct nf_step *step) {
    switch (step->action) {
    case NF_DO_SEND:
    case NF_DO_RECEIVE: start_transfer(s, run, step); break;
    case NF_DO_COPY: memmove(at(run, step->to), at(run, step->from), (size_t)step->size); break;
    case NF_DO_REDUCE: run->schedule->reduce(at(run, step->from), at(run, step->to), step->size); break;
    case NF_DO_NOTE: note(at(run, step->to), step); break;
    case NF_DO_EXPECT: expect(s, run, step); break;
    case NF_DO_WAIT:
        run->request->envelope.source = step->peer;
        return run->transfers[step->transfer].state == NF_DONE;
    }
    return true;
}

static void advance(struct session *s, struct run *run) {
    const struct nf_schedule *schedule = run->schedule;
    for (;; run->next++) {
        if (s->state != SESSION_OPEN && run->next < schedule->count &&
            schedule->steps[run->next].action <= NF_DO_RECEIVE)
            fail(s, run, s->state == SESSION_FAILED ? NF_FAILED : NF_CANCELLED, s->failure);
        for (const nf_request *transfer; (transfer = run->finished); run->unfinished--) {
            run->finished = transfer->next;
            examine(s, run, transfer);
        }
        if (run->request->status != NF_OK || run->next == schedule->count) break;
        if (!perform(s, run, &schedule->steps[run->next])) break;
    }
    list_remove(&run->ready);
    if (!run->unfinished) end(s, run);
}

void collective_start(struct session *s, nf_request *request) {
    if (!(request->run = new_run(s, request))) {
        request_finish(s, request, NF_NO_MEMORY, NULL);
        return;
    }
    request_move(s, request, NF_ANNOUNCED, NULL);
    advance(s, request->run);
}

void collective_resume(struct session *s) {
    while (!list_empty(&s->ready_runs)) advance(s, container_of(s->ready_runs.next, struct run, ready));
}

const nf_request *collective_transfer(const nf_request *request, int64_t *next) {
    for (const struct run *run = request->run; run && *next < run->started;)
        if (run->transfers[(*next)++].state != NF_DONE) return &run->transfers[*next - 1];
    return NULL;
}
