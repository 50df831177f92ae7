/* The reader's end of a direct ring. It checks all that the writer writes, as the daemon checks a client. */
#include "direct_ring/internal.h"

/* Give the ring back to the daemon once its writer is gone and all of its messages have been received. */
static void release_if_done(struct session *s, struct direct_ring *direct) {
    if (direct->state != RING_ORPHANED || direct->count != direct->arrived || direct->open ||
        direct_ring_ready(direct))
        return;
    direct_ring_watch(s, direct, false);
    direct_ring_notify(s, direct, R_GONE, 0);
    /* The slot may be given to another pair now, so it must never be read again. */
    direct->state = RING_CORRUPT;
}

static struct iovec remote(int64_t address, int64_t size) {
    return (struct iovec){(void *)address, (size_t)size}; // NOLINT(performance-no-int-to-ptr)
}

/* Read from the writer's memory. The writer may have died, and another process may have its pid. So the same
 * system call also fetches the writer's secret, and if that is wrong, the bytes that came are wiped.
 * `written` counts the bytes of `to` that have changed. */
static bool read_writer(struct session *s, const struct direct_ring *direct, char *to, int64_t address,
                        int64_t size, int64_t *written) {
    int64_t found = 0;
    struct iovec here[] = {{&found, sizeof found}, {to, (size_t)size}},
                 there[] = {remote(direct->address, sizeof found), remote(address, size)};
    int64_t copied = s->driver->read(direct->pid, here, there) - (int64_t)sizeof found;
    *written = copied > 0 ? copied : 0;
    if (found != direct->secret && to && copied > 0) memset(to, 0, (size_t)copied);
    return found == direct->secret && copied == size;
}

/* At the first MARK, find out whether the system lets us read the writer's memory. */
void direct_ring_take_mark(struct session *s, struct direct_ring *direct, int64_t epoch) {
    if (direct->state != RING_CURRENT) return;
    if (!direct->epoch) {
        direct->pid = atomic_load(&direct->header->pid);
        direct->address = atomic_load(&direct->header->address);
        direct->secret = atomic_load(&direct->header->secret);
        atomic_store(&direct->header->readable, read_writer(s, direct, NULL, 0, 0, &(int64_t){0}));
    }
    direct->epoch = epoch;
    direct->seen = direct->ring.position;
}

/* The writer may use a slot again whose offer it has cancelled, while we still have that message queued. */
static bool is_free(const struct direct_ring *direct, int64_t slot) {
    return slot < DIRECT_OFFERS &&
           (!direct->messages[slot] || direct->messages[slot]->state == MESSAGE_EXPOSED);
}

/* After a corrupt record the ring is never read again, and the daemon evicts the writer. */
const char *direct_ring_peek(struct session *s, struct direct_ring *direct, struct record *record) {
    if (direct->state == RING_CORRUPT) return NULL;
    direct->seen = direct->ring.position;
    if (!ring_ready(&direct->ring)) return NULL;
    const char *payload = ring_peek(&direct->ring, record);
    direct->peeked = payload ? footprint(record) : 0;
    bool annexed = payload && record->kind == R_PART && direct->annex && record->size <= MAX_INLINE &&
                   record->offset <= DIRECT_ANNEX - record->size;
    if (annexed) {
        payload = direct->annex + record->offset;
        record->kind = R_SEND;
        record->length = (uint32_t)record->size;
        record->size = 0;
    }
    bool valid = payload && direct->arrived - direct->count <= DIRECT_WINDOW / MESSAGE_COST &&
                 (record->kind == R_SEND
                      ? annexed || record->length <= DIRECT_EAGER
                      : record->kind == R_OFFER && is_free(direct, record->offset) &&
                            record->size <= DIRECT_LONGEST && record->message < NF_NEVER >> OFFER_BITS);
    if (!valid) {
        direct_ring_watch(s, direct, false);
        direct_ring_notify(s, direct, R_GONE, F_FAILED);
        direct->state = RING_CORRUPT;
        direct->life->corrupt = true;
    }
    direct->seen = valid && record->handle <= direct->epoch ? direct->ring.position : direct->ring.known;
    return valid && record->handle <= direct->epoch ? payload : NULL;
}

void direct_ring_advance(struct session *s, struct direct_ring *direct, const struct record *record) {
    direct_ring_watch(s, direct, true); /* so that the other rings get a turn */
    s->direct_first = false;
    direct->arrived += record->kind == R_SEND;
    direct->seen = direct->ring.position += direct->peeked;
    /* Pairs with the writer's load in ring_has_room. A writer never waits for room here, so it needs no
     * ROOM. */
    atomic_store_explicit(&direct->header->words.head, direct->ring.position, memory_order_release);
}

void direct_ring_receipt(struct session *s, struct direct_ring *direct, int64_t size) {
    if (direct->state == RING_CORRUPT) return;
    store_relaxed(&direct->header->received_bytes, direct->bytes += size);
    store_relaxed(&direct->header->received, ++direct->count);
    if (direct->state == RING_ORPHANED) release_if_done(s, direct);
}

void direct_ring_orphan(struct session *s, struct direct_ring *direct) {
    if (direct->state == RING_CURRENT) direct->state = RING_ORPHANED;
    direct->seen = atomic_load(direct->word);
    direct_ring_watch(s, direct, false);
    release_if_done(s, direct);
}

/* Offers. */

static int64_t offer_word(const struct message *message, int state) {
    return message->number << OFFER_BITS | state;
}

static bool change(const struct message *message, int from, int to) {
    int64_t expected = offer_word(message, from);
    struct direct_ring *direct = message->life->in;
    return direct->state != RING_CORRUPT &&
           atomic_compare_exchange_strong(&direct->header->offers[message->slot], &expected,
                                          offer_word(message, to));
}

void direct_ring_add_offer(struct message *message, const struct record *record) {
    struct direct_ring *direct = message->life->in;
    direct->messages[record->offset] = message;
    direct->open++;
    message->state = MESSAGE_EXPOSED;
    message->slotted = true;
    message->slot = (int)record->offset;
    message->number = record->message;
    message->address = record->shared_offset;
}

struct message *direct_ring_find_offer(const struct direct_ring *direct, int64_t offer) {
    for (int slot = 0; slot < DIRECT_OFFERS; slot++)
        if (direct->messages[slot] && direct->messages[slot]->number == offer) return direct->messages[slot];
    return NULL;
}

void direct_ring_remove_offer(struct message *message) {
    message->slotted = false;
    message->life->in->messages[message->slot] = NULL;
    message->life->in->open--;
}

/* Whether the writer will offer the message again, through the daemon. */
static bool comes_again(const struct message *message) { return change(message, OFFER_AGAIN, OFFER_AGAIN); }

bool direct_ring_offer_stands(const struct message *message, bool take) {
    return change(message, OFFER_OPEN, take ? OFFER_TAKEN : OFFER_OPEN) || comes_again(message);
}

bool direct_ring_fetch(struct session *s, struct message *message, char *to) {
    struct direct_ring *direct = message->life->in;
    struct direct_header *header = direct->header;
    int64_t written = 0;
    bool read = !to || !message->size || comes_again(message) ||
                read_writer(s, direct, to, message->address, message->size, &written);
    if (!read) atomic_store(&header->readable, 0); /* later long messages go through the daemon */
    int failure = atomic_load(&header->offers_again) ? OFFER_AGAIN : OFFER_FAILED;
    read &= change(message, OFFER_TAKEN, read ? OFFER_READ : failure);
    bool again = !read && comes_again(message);
    /* Pairs with direct_rings_arm, which sets the flag and then reads this count. So either the writer sees
     * the answer, or we see that it sleeps. */
    atomic_fetch_add(&header->answers, 1);
    _Atomic int64_t *waits = &header->words.wants_room;
    if (atomic_load(waits) && atomic_exchange(waits, 0)) direct_ring_notify(s, direct, R_NUDGE, 0);
    if (!again) direct_ring_remove_offer(message);
    if (again && !message->data) message->fetched = written;
    message->state = again ? MESSAGE_ANNOUNCED : MESSAGE_WHOLE;
    return read || again;
}
