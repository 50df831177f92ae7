/* Writes records to the daemon. Records that find the ring full wait, in order, in private memory. */
#include "state/state.h"

/* In bytes of budget that receipts give back. */
enum {
    RECEIPT_BATCH = 32 << 10,    /* the most in one run */
    MOST_UNSIGNALLED = 64 << 10, /* with less, the receipts wait for a doorbell that is signalled anyway */
};

bool outbox_reserve(struct session *s, int64_t size) {
    if (s->overflow_end + size <= s->overflow_size) return true;
    int64_t used = s->overflow_end - s->overflow_start;
    char *more = malloc((size_t)(2 * used + size));
    if (!more) return false;
    if (used) memcpy(more, s->overflow + s->overflow_start, (size_t)used);
    free(s->overflow);
    s->overflow = more;
    s->overflow_start = 0;
    s->overflow_end = used;
    s->overflow_size = 2 * used + size;
    return true;
}

void outbox_put(struct session *s, const struct record *record, const void *payload) {
    if (s->broken || outbox_try(s, record, payload)) return;
    if (outbox_reserve(s, footprint(record))) {
        record_encode(s->overflow + s->overflow_end, record, payload);
        s->overflow_end += footprint(record);
        publish_pending(s);
    } else {
        s->broken = "the process ran out of memory while its daemon was not reading";
    }
}

void outbox_put_simple(struct session *s, enum record_kind kind, const struct life *life, int64_t message,
                       int flags) {
    int64_t handle = life ? life->handle.key : 0;
    outbox_put(s, &(struct record){.kind = kind, .flags = flags, .handle = handle, .message = message}, NULL);
}

/* The budget that a run of receipts gives back. A run is one word that stands for several received messages
 * with the same sender and size. From the high bits down, it holds the handle, the size and the count. */
static int64_t weight(int64_t run) {
    return (run & RUN_COUNT_MASK) * ((run >> RUN_SIZE_SHIFT & RUN_SIZE_MASK) + MESSAGE_COST);
}

static void post_run(struct session *s, int64_t run) {
    bool doorbell_due = s->doorbell_due;
    outbox_put_simple(s, R_TAKEN, NULL, run, 0);
    s->unsignalled += weight(run);
    s->doorbell_due = doorbell_due || s->unsignalled >= MOST_UNSIGNALLED;
}

static int64_t empty_run(const struct life *life, int64_t size) {
    return (int64_t)((uint64_t)life->handle.key << RUN_HANDLE_SHIFT) | size << RUN_SIZE_SHIFT;
}

/* While the ring is full, receipts only add up in their lives, so receiving needs no memory. */
static __attribute__((noinline)) void owe(struct session *s, struct life *life, int64_t size) {
    struct receipts *owed = &life->owed[size > FREE_PAYLOAD];
    owed->count++;
    owed->bytes += size;
    if (list_empty(&life->owing)) list_insert(&s->owing, &life->owing);
}

/* The runs give the average size, first rounded down and then up. Of messages that all take credit, or that
 * are all free, the daemon needs only the sum. Returns false if the ring is full again. */
static bool post_owed(struct session *s, const struct life *life, struct receipts *owed) {
    while (owed->count && !s->overflow_end) {
        int64_t size = owed->bytes / owed->count;
        int64_t count = min(owed->count - owed->bytes % owed->count, RUN_COUNT_MASK);
        owed->bytes -= count * size;
        owed->count -= count;
        post_run(s, empty_run(life, size) + count);
    }
    return !owed->count;
}

/* The newest run stays in the arena's header, where the daemon collects it on a timer. So most receipts cost
 * neither a record nor a doorbell. */
void outbox_receipt(struct session *s, struct life *life, int64_t size) {
    if (s->overflow_end) {
        owe(s, life, size);
        return;
    }
    int64_t alike = empty_run(life, size);
    /* Pairs with the daemon's exchange, so that exactly one side takes each run. */
    int64_t run = atomic_exchange(&s->header->receipts, 0);
    if ((run & ~RUN_COUNT_MASK) != alike) {
        if (run) post_run(s, run);
        run = alike;
    }
    if (weight(run + 1) < RECEIPT_BATCH)
        atomic_store_explicit(&s->header->receipts, run + 1, memory_order_release);
    else
        post_run(s, run + 1);
}

void outbox_retry(struct session *s) {
    while (s->overflow_start < s->overflow_end) {
        const struct record *record = (const struct record *)(s->overflow + s->overflow_start);
        if (!ring_write(&s->submissions, record, (const char *)record + header_size(record->kind))) return;
        s->overflow_start += footprint(record);
        s->doorbell_due = true;
    }
    s->overflow_start = s->overflow_end = 0;
    while (!list_empty(&s->owing)) {
        struct life *life = container_of(s->owing.next, struct life, owing);
        if (!post_owed(s, life, &life->owed[0]) || !post_owed(s, life, &life->owed[1])) break;
        list_remove(&life->owing);
    }
    publish_pending(s);
}
