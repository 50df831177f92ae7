/* A daemon that writes records which are nearly right, to a program that does anything, with little memory.
 * The sanitizers judge; and every request must come back, once. Arguments: the first seed, and how many. */
#include "program.h"
#include "state/state.h"

#include <unistd.h>

enum { SLOT = DIRECT_HEADER + DIRECT_RING, ARENA = 1 << 20, REGION = 1 << 17, SLOTS = 24 };

static const char *const ADDRESSES[] = {"a/x", "b/y", "b/z"};
static const int64_t SIZES[] = {0, 1, 8, 300, 5000, MAX_INLINE, 100000};
static char region[REGION], noise[MAX_INLINE];
static _Alignas(64) char pool[2 * SLOT];
static nf_request *slots[SLOTS];
static int64_t clock_now, reached[NF_DONE + 1];

static int64_t size(void) { return SIZES[below(7)]; }
static int64_t wild(int64_t usual) {
    return below(400) ? usual : (int64_t)(hash_mix(chance_state) >> below(64));
}

static void dispose(nf_endpoint *ep, nf_request *request) {
    CHECK(nf_inspect(ep, request).state == NF_DONE && slots[(intptr_t)request->user] == request);
    bool has_message = request->kind == NF_RECEIVE || request->kind == NF_CLAIM;
    if (has_message && request->status == NF_OK && !below(4)) nf_put_back(ep, request);
    if (request->buffer != region && request->kind != NF_COLLECTIVE) free(request->buffer);
    slots[(intptr_t)request->user] = NULL;
    if (request->kind == NF_CLAIM && request->message && below(4)) {
        *request = (nf_request){
            .kind = NF_RECEIVE, .flags = NF_ALLOCATE, .message = request->message, .user = request->user};
        slots[(intptr_t)request->user] = request;
        if (nf_start(ep, request)) dispose(ep, request);
    } else {
        free(request);
    }
}

/* An allreduce with a peer on direct rings and one without. Its buffer is `region`. */
static void make_collective(nf_endpoint *ep, nf_request *request) {
    enum { SIZE = 5000, STEPS = 9 };
    static char *buffers[] = {region};
    static struct nf_step steps[STEPS];
    static struct nf_schedule schedule = {steps, STEPS, .transfers = 3, .buffers = 1, .scratch = SIZE};
    nf_contact *near = nf_contact_at(ep, ADDRESSES[1]), *far = nf_contact_at(ep, ADDRESSES[2]);
    if (!near || !far) return;
    int64_t own = INT64_C(1) << NF_OFFSET_BITS;
    const struct nf_step written[STEPS] = {{NF_DO_RECEIVE, far, 0, SIZE, 0, 0},
                                           {NF_DO_SEND, near, 1, SIZE, own, 0},
                                           {NF_DO_WAIT, near, 1, 0, 0, 0},
                                           {NF_DO_WAIT, far, 0, SIZE, 0, 0},
                                           {NF_DO_REDUCE, NULL, 0, SIZE, 0, own},
                                           {NF_DO_SEND, far, 2, SIZE, own, 0},
                                           {NF_DO_WAIT, far, 2, 0, 0, 0},
                                           {NF_DO_NOTE, NULL, 1, SIZE, 0, 0},
                                           {NF_DO_EXPECT, NULL, below(2), SIZE, 0, 0}};
    memcpy(steps, written, sizeof steps);
    schedule.reduce = nf_reducer_for("sum", "i4");
    if (request->buffer != region) free(request->buffer);
    *request = (nf_request){
        .kind = NF_COLLECTIVE, .buffer = (char *)buffers, .schedule = &schedule, .user = request->user};
}

static int64_t capacity(bool matches __attribute__((unused))) { return size(); }

static void start(nf_endpoint *ep, intptr_t slot) {
    nf_contact *peer = nf_contact_at(ep, ADDRESSES[below(3)]);
    nf_request *request = peer ? calloc(1, sizeof *request) : NULL;
    if (!request) return;
    request->kind = below(4) ? below(3) > 0 : below(30) ? below(NF_CLOSE) : NF_CLOSE + below(2);
    request->user = (void *)slot;
    request->flags = (unsigned)below(32) & (NF_SYNCHRONOUS | NF_TIMED | NF_ABORT);
    fill_in(request, peer, capacity, region);
    if (!below(10)) make_collective(ep, request);
    slots[slot] = request;
    if (nf_start(ep, request)) dispose(ep, request);
}

static void write_record(struct ring *ring, int64_t *tickets) {
    static const uint8_t KINDS[] = {R_SEND,  R_SEND, R_OFFER,    R_OFFER,  R_OFFER, R_WITHDRAW,
                                    R_PART,  R_ROOM, R_BOUND,    R_ABSENT, R_ENDED, R_FILL,
                                    R_DRAIN, R_SENT, R_RECEIVED, R_MARK,   R_GONE,  R_ECHO};
    struct record record = {.kind = (uint8_t)wild(KINDS[below(18)]),
                            .flags = below(2) ? 0 : (uint8_t)below(256),
                            .handle = wild(1 + below(3)),
                            .tag = wild(below(2)),
                            .size = wild(size()),
                            .offset = wild(0),
                            .shared_offset = wild(ARENA - REGION)};
    bool of_request = record.kind == R_FILL || record.kind == R_SENT || record.kind == R_ECHO;
    *tickets += record.kind == R_OFFER;
    record.message = wild(of_request                               ? 2 * below(20)
                          : record.kind == R_OFFER || *tickets < 4 ? *tickets
                                                                   : *tickets - below(4));
    if (record.kind == R_FILL || record.kind == R_DRAIN) record.size = wild(below(20) ? below(2) : size());
    const char *payload =
        record.kind == R_BOUND || record.kind == R_ABSENT ? ADDRESSES[(uint64_t)record.handle % 3] : noise;
    record.length = payload != noise        ? 3
                    : record.kind == R_SEND ? (uint32_t)SIZES[below(6)]
                                            : (uint32_t)below(2);
    ring_write(ring, &record, payload);
    if (!below(1000)) ring->data[(ring->position - 1 - below(64)) & (RING_SIZE - 1)] = (char)below(256);
    if (!below(2000)) ring->words->tail = wild(ring->position + below(100) - 50);
}

/* As the other end of a direct ring in each direction. Its offers name bytes of this process. */
static void write_direct(struct ring *ring, struct direct_header *out) {
    struct direct_header *in = (struct direct_header *)ring->words;
    struct record record = {.kind = (uint8_t)wild(1 + below(2)),
                            .handle = wild(below(2)),
                            .tag = below(2),
                            .message = wild(1 + below(50)),
                            .size = wild(SIZES[below(6)]),
                            .offset = wild(below(4)),
                            .shared_offset = wild((intptr_t)noise)};
    record.length = record.kind == R_SEND ? (uint32_t)SIZES[below(200) ? below(5) : 5] / 4 : 0;
    in->offers[record.offset & 3] =
        (int64_t)((uint64_t)record.message << OFFER_BITS) | (below(5) ? OFFER_OPEN : below(8));
    in->pid = getpid();
    ring_write(ring, &record, noise);
    if (!below(300)) ring->data[(ring->position - 1 - below(64)) & (DIRECT_RING - 1)] = (char)below(256);
    if (!below(300)) ring->words->tail = wild(ring->position + below(100) - 50);
    if (!below(100)) ring->words->tail = ring->words->head;
    out->readable = 1;
    out->offers[below(4)] ^= below(8);
    out->answers++;
    out->words.head = wild(out->words.tail);
    out->received = wild(out->sent);
}

static void attempt(char *arena, int percent) {
    struct arena_header *header = memset(arena, 0, sizeof *header);
    header->magic = ARENA_MAGIC;
    struct nf_config config = {arena,      ARENA, SIZES[below(7)], 1000, 0,  -1, -1, -1, -1,
                               &clock_now, pool,  sizeof pool,     1,    -1, 0};
    nf_endpoint *ep = nf_open(&config);
    CHECK(ep && nf_region(ep, 1, region, REGION));
    struct ring ring = {.words = &header->completions, .data = arena + COMPLETION_RING, .size = RING_SIZE};
    for (int64_t handle = 1; handle <= 3; handle++)
        ring_write(&ring, &(struct record){.kind = R_BOUND, .length = 3, .handle = handle},
                   ADDRESSES[handle % 3]);
    struct ring direct = {
        .words = memset(pool, 0, DIRECT_HEADER), .data = pool + DIRECT_HEADER, .size = DIRECT_RING};
    struct direct_header *out = memset(pool + SLOT, 0, DIRECT_HEADER);
    ring_write(&ring, &(struct record){.kind = R_CONNECT, .handle = 1}, NULL);
    ring_write(&ring,
               &(struct record){.kind = R_CONNECT, .flags = F_SHARED, .handle = 1, .shared_offset = SLOT},
               NULL);
    ring_write(&ring, &(struct record){.kind = R_MARK, .handle = 1, .message = 1}, NULL);
    failing_percent = percent;
    bool reads = below(2);
    for (int64_t step = 0, tickets = 0; step < 300; step++) {
        intptr_t slot = below(SLOTS);
        clock_now += below(20000);
        if (below(2))
            write_record(&ring, &tickets);
        else if (!slots[slot])
            start(ep, slot);
        else if (!below(4))
            nf_cancel(ep, slots[slot], below(2));
        else
            reached[nf_inspect(ep, slots[slot]).state]++;
        if (!below(4)) write_direct(&direct, out);
        if (reads) header->submissions.head = wild(header->submissions.tail);
        if (!below(20)) header->refunded_bytes = wild(header->refunded_bytes);
        if (below(2)) nf_poll(ep);
        reap(ep);
    }
    finish(ep, slots, SLOTS);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    char *arena = aligned_alloc(4096, ARENA);
    for (int64_t first = atoll(arguments[1]), seed = first; seed < first + atoll(arguments[2]); seed++) {
        chance_state = (uint64_t)seed << 32;
        attempt(arena, seed % 2 ? 0 : 15);
    }
    free(arena);
    for (int state = NF_UNBOUND; state < NF_DONE; state++)
        CHECK(reached[state]); /* or it stays too shallow */
}
