/* Chooses what a pair writes next, and to which of its links. */
#include "direct_link/internal.h"

#include <math.h>

enum {
    PLAIN_CHUNK = 1 << 20, /* the largest chunk on a link that is not encrypted */
    TURN = 1 << 20,        /* bytes of chunks that a pair may write before the links are read again */
};

static const struct iovec NOTHING;

/* Of the links with room, the one that would deliver the next `size` bytes first. Returns NULL if none has
 * room, or if waiting is better: a link without room would deliver all `left` bytes sooner still. */
static struct direct_link *choose(struct session *s, struct pair *pair, int64_t size, int64_t left) {
    if (pair->count == 1) return link_is_free(pair->links) ? pair->links : NULL;
    struct direct_link *best = NULL;
    int64_t now = s->driver->now(s);
    double earliest = INFINITY, whole = INFINITY;
    for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++) {
        const struct gauge *gauge = &link->gauge;
        double all = gauge_arrival(gauge, left), next = gauge_arrival(gauge, size);
        bool has_room = link_is_free(link) && link->chunks_sent - link->chunks_acked < MAX_FLIGHTS &&
                        gauge_in_flight(gauge) < gauge_window(gauge);
        if (left > LEAST_WINDOW && gauge_is_stale(gauge, now)) next = 0;
        if (all < whole) whole = all;
        if (has_room && next < earliest) {
            earliest = next;
            best = link;
        }
    }
    if (!best || earliest > whole) return NULL;
    gauge_load(&best->gauge, now);
    return best;
}

/* The next records of the log, as many as are contiguous and fit one packet. */
static struct iovec next_records(struct pair *pair) {
    struct ring rest = {.data = pair->log.data, .size = LOG_SIZE, pair->transmitted, pair->log.position};
    int64_t most = pair->count > 1 ? 2 * LOADED : MAX_PACKET;
    struct iovec span = {0};
    struct record record;
    for (int64_t start = 0; rest.position < rest.known && ring_peek(&rest, &record);) {
        if (!span.iov_len) start = rest.position;
        int64_t size = (rest.position += footprint(&record)) - start;
        bool wraps = start / LOG_SIZE != (rest.position - 1) / LOG_SIZE;
        if (span.iov_len && (size > most || wraps)) break;
        span = (struct iovec){rest.data + start % LOG_SIZE, (size_t)size};
    }
    return span;
}

/* Short packets keep to the first link, which has the shortest round trip. */
void transmit_log(struct session *s, struct pair *pair) {
    list_remove(&pair->corked);
    while (pair->transmitted < pair->log.position) {
        struct iovec records = next_records(pair);
        int64_t size = (int64_t)records.iov_len;
        struct direct_link *link = size < LOADED ? pair->links : choose(s, pair, size, size);
        if (!size) pair_break(s, pair); /* something has overwritten the log */
        if (!link || !link_is_free(link)) return;
        link_write(s, link, records, NOTHING);
        int64_t at = (char *)records.iov_base - pair->log.data;
        pair->transmitted += (at - pair->transmitted % LOG_SIZE + LOG_SIZE) % LOG_SIZE + size;
    }
}

static void transmit_answers(struct session *s, struct pair *pair) {
    struct record records[PAIR_OFFERS];
    for (int i = 0; i < pair->answer_count; i++)
        records[i] = (struct record){.kind = pair->answers[i] < 0 ? R_DECLINE : R_ACCEPT,
                                     .message = llabs(pair->answers[i])};
    link_write(s, pair->links, (struct iovec){records, (size_t)pair->answer_count * sizeof *records},
               NOTHING);
    pair->answer_count = 0;
}

/* On several links, a chunk is the link's share of what is left, so that all of them finish together. */
static int64_t chunk_size(const struct pair *pair, const struct direct_link *link, int64_t left) {
    int64_t size = min(left, link->sealer ? MAX_PACKET : PLAIN_CHUNK);
    if (pair->count == 1) return size;
    int64_t share =
        min((int64_t)((double)left * link->gauge.rate / pair_rate(pair)), gauge_window(&link->gauge) / 3);
    return min(size, share > LOADED ? share : LOADED);
}

/* Returns the work done, in bytes, or 0 if no link has room. */
static int64_t transmit_chunk(struct session *s, struct pair *pair, nf_request *send) {
    int64_t left = send->size - send->progress;
    struct direct_link *link =
        choose(s, pair, min(left, LOADED), send->waiting.next == &pair->accepted ? left : NF_NEVER);
    if (!link || link->chunks_sent - link->chunks_acked == MAX_FLIGHTS) return 0;
    struct iovec chunk = offer_span(send, send->progress, chunk_size(pair, link, left));
    struct record part = {
        .kind = R_PART, .message = send->offer, .size = (int64_t)chunk.iov_len, .offset = send->progress};
    link_write(s, link, (struct iovec){&part, sizeof part}, chunk);
    link->flights[link->chunks_sent++ % MAX_FLIGHTS] =
        (struct flight){link->gauge.written, send->offer, part.offset};
    send->flights++;
    if ((send->progress += part.size) == send->size) request_move(s, send, NF_MOVING, NULL);
    return part.size + MESSAGE_COST;
}

/* What is left over goes when a socket has room again, when an ack comes, or at the pair's next turn. */
void pair_transmit(struct session *s, struct pair *pair) {
    for (int i = 0; i < pair->count; i++) link_flush(s, &pair->links[i]);
    if (pair->answer_count && link_is_free(pair->links)) transmit_answers(s, pair);
    transmit_log(s, pair);
    int64_t total = 0, size = 1;
    for (nf_request *send; size && total < TURN && (send = first_waiting(&pair->accepted)); total += size)
        size = transmit_chunk(s, pair, send);
    for (struct direct_link *link = pair->links; link < pair->links + pair->count; link++)
        if (link->ack_due && link_is_free(link)) link_write(s, link, NOTHING, NOTHING);
    if (size && !list_empty(&pair->accepted)) pair_queue_transmit(s, pair);
}
