/* The reader's end of a direct ring. It checks all that the writer writes, as the daemon checks a client. */
#include "direct_ring/internal.h"

/* Give the ring back to the daemon once its writer is gone and all of its messages have been received. */
static void release_if_done(struct session *s, struct route *route) {
    if (route->state != ROUTE_ORPHANED || route->count != route->arrived || route->open || route_ready(route))
        return;
    direct_watch(s, route, false);
    direct_tell(s, route, R_GONE, 0);
    route->state = ROUTE_CORRUPT; /* the slot may be another pair's by now, and is never looked at again */
}

static struct iovec remote(int64_t address, int64_t size) {
    return (struct iovec){(void *)address, (size_t)size}; // NOLINT(performance-no-int-to-ptr)
}

/* Read from the writer's memory. The writer may have died, and another process may have its pid. So the same
 * system call also fetches the writer's secret, and if that is wrong, the bytes that came are wiped.
 * `written` counts the bytes of `to` that have changed. */
static bool read_writer(struct session *s, const struct route *route, char *to, int64_t address, int64_t size,
                        int64_t *written) {
    int64_t found = 0;
    struct iovec here[] = {{&found, sizeof found}, {to, (size_t)size}},
                 there[] = {remote(route->address, sizeof found), remote(address, size)};
    int64_t copied = s->driver->read(route->pid, here, there) - (int64_t)sizeof found;
    *written = copied > 0 ? copied : 0;
    if (found != route->secret && to && copied > 0) memset(to, 0, (size_t)copied);
    return found == route->secret && copied == size;
}

/* At the first MARK, find out whether the system lets us read the writer's memory. */
void direct_marked(struct session *s, struct route *route, int64_t epoch) {
    if (route->state != ROUTE_CURRENT) return;
    if (!route->epoch) {
        route->pid = atomic_load(&route->header->pid);
        route->address = atomic_load(&route->header->address);
        route->secret = atomic_load(&route->header->secret);
        atomic_store(&route->header->readable, read_writer(s, route, NULL, 0, 0, &(int64_t){0}));
    }
    route->epoch = epoch;
    route->seen = route->ring.position;
}

/* The writer may use a slot again whose offer it has cancelled, while we still have that message queued. */
static bool is_free(const struct route *route, int64_t slot) {
    return slot < DIRECT_OFFERS &&
           (!route->messages[slot] || route->messages[slot]->state == MESSAGE_EXPOSED);
}

/* After a corrupt record the ring is never read again, and the daemon evicts the writer. */
const char *direct_peek(struct session *s, struct route *route, struct record *record) {
    if (route->state == ROUTE_CORRUPT) return NULL;
    route->seen = route->ring.position;
    if (!ring_ready(&route->ring)) return NULL;
    const char *payload = ring_peek(&route->ring, record);
    route->peeked = payload ? footprint(record) : 0;
    bool annexed = payload && record->kind == R_PART && route->annex && record->size <= MAX_INLINE &&
                   record->offset <= DIRECT_ANNEX - record->size;
    if (annexed) {
        payload = route->annex + record->offset;
        record->kind = R_SEND;
        record->length = (uint32_t)record->size;
        record->size = 0;
    }
    bool sound = payload && route->arrived - route->count <= DIRECT_WINDOW / MESSAGE_COST &&
                 (record->kind == R_SEND
                      ? annexed || record->length <= DIRECT_EAGER
                      : record->kind == R_OFFER && is_free(route, record->offset) &&
                            record->size <= DIRECT_LONGEST && record->message < NF_NEVER >> OFFER_BITS);
    if (!sound) {
        direct_watch(s, route, false);
        direct_tell(s, route, R_GONE, F_FAILED);
        route->state = ROUTE_CORRUPT;
        route->life->garbled = true;
    }
    route->seen = sound && record->handle <= route->epoch ? route->ring.position : route->ring.known;
    return sound && record->handle <= route->epoch ? payload : NULL;
}

void direct_advance(struct session *s, struct route *route, const struct record *record) {
    direct_watch(s, route, true); /* to the back of the line */
    s->direct_first = false;
    route->arrived += record->kind == R_SEND;
    route->seen = route->ring.position += route->peeked;
    /* Pairs with the writer's load in ring_has_room. It never waits for room, so needs no answer. */
    atomic_store_explicit(&route->header->words.head, route->ring.position, memory_order_release);
}

void direct_receipt(struct session *s, struct route *route, int64_t size) {
    if (route->state == ROUTE_CORRUPT) return;
    hint(&route->header->received_bytes, route->bytes += size);
    hint(&route->header->received, ++route->count);
    if (route->state == ROUTE_ORPHANED) release_if_done(s, route);
}

void direct_orphaned(struct session *s, struct route *route) {
    if (route->state == ROUTE_CURRENT) route->state = ROUTE_ORPHANED;
    route->seen = atomic_load(route->word);
    direct_watch(s, route, false);
    release_if_done(s, route);
}

/* Offers. */

static int64_t offer_word(const struct message *message, int state) {
    return message->number << OFFER_BITS | state;
}

static bool change(const struct message *message, int from, int to) {
    int64_t expected = offer_word(message, from);
    struct route *route = message->life->in;
    return route->state != ROUTE_CORRUPT &&
           atomic_compare_exchange_strong(&route->header->offers[message->slot], &expected,
                                          offer_word(message, to));
}

void direct_offered(struct message *message, const struct record *record) {
    struct route *route = message->life->in;
    route->messages[record->offset] = message;
    route->open++;
    message->state = MESSAGE_EXPOSED;
    message->slotted = true;
    message->slot = (int)record->offset;
    message->number = record->message;
    message->address = record->shared_offset;
}

struct message *direct_find(const struct route *route, int64_t offer) {
    for (int slot = 0; slot < DIRECT_OFFERS; slot++)
        if (route->messages[slot] && route->messages[slot]->number == offer) return route->messages[slot];
    return NULL;
}

void direct_forget(struct message *message) {
    message->slotted = false;
    message->life->in->messages[message->slot] = NULL;
    message->life->in->open--;
}

/* Whether the writer will offer the message again, through the daemon. */
static bool comes_again(const struct message *message) { return change(message, OFFER_AGAIN, OFFER_AGAIN); }

bool direct_stands(const struct message *message, bool take) {
    return change(message, OFFER_OPEN, take ? OFFER_TAKEN : OFFER_OPEN) || comes_again(message);
}

bool direct_fetch(struct session *s, struct message *message, char *to) {
    struct route *route = message->life->in;
    struct direct_header *header = route->header;
    int64_t written = 0;
    bool read = !to || !message->size || comes_again(message) ||
                read_writer(s, route, to, message->address, message->size, &written);
    if (!read) atomic_store(&header->readable, 0); /* the next ones go through the daemon */
    int failure = atomic_load(&header->offers_again) ? OFFER_AGAIN : OFFER_FAILED;
    read &= change(message, OFFER_TAKEN, read ? OFFER_READ : failure);
    bool again = !read && comes_again(message);
    /* Ordered before the look at the flag, as direct_doze sets that before it looks at the count. */
    atomic_fetch_add(&header->answers, 1);
    _Atomic int64_t *waits = &header->words.wants_room;
    if (atomic_load(waits) && atomic_exchange(waits, 0)) direct_tell(s, route, R_NUDGE, 0);
    if (!again) direct_forget(message);
    if (again && !message->data) message->fetched = written;
    message->state = again ? MESSAGE_ANNOUNCED : MESSAGE_WHOLE;
    return read || again;
}
