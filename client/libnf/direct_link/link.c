/* One direct link: opening it, closing it, and writing packets to it, plain or encrypted. */
#include "direct_link/internal.h"

enum { COPY_LIMIT = 2 << 10 }; /* copying a packet this short together is faster than a vectored write */

bool link_open(struct session *s, struct direct_link *link, int socket, const struct terms *terms) {
    link->socket = socket;
    link->gauge = (struct gauge){.round_trip = terms->round_trip, .rate = FIRST_RATE};
    list_init(&link->readable);
    if (!s->scratch) s->scratch = malloc(LINK_BUFFER);
    if (terms->encrypted && !((link->sealer = cipher_new(terms->sending, CIPHER_LIFETIME)) &&
                              (link->opener = cipher_new(terms->receiving, CIPHER_LIFETIME))))
        return false;
    /* On AMD Zen, a copy is several times slower if its target lies a few bytes further into a page than its
     * source. The kernel's buffers mostly start at a page, and malloc's large blocks 16 bytes later, so this
     * one is aligned. */
    return s->scratch && (link->in = aligned_alloc(LINK_ALIGNMENT, LINK_BUFFER)) &&
           socket_watch(&s->sockets, socket, link);
}

void link_close(struct session *s, struct direct_link *link) {
    if (s->last_read == link) {
        s->last_read = NULL;
        s->busy_polling = false;
        s->streak = 0;
    }
    socket_close(&s->sockets, link->socket);
    list_remove(&link->readable);
    cipher_free(link->sealer);
    cipher_free(link->opener);
    free(link->in);
    free(link->unsent);
}

static void keep_unsent(struct session *s, struct direct_link *link, const struct iovec *parts, int count,
                        int64_t written, int64_t size) {
    if (written < 0 || !(link->unsent = malloc((size_t)(size - written)))) {
        pair_break(s, link->pair);
        return;
    }
    link->unsent_start = link->unsent_end = 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        int64_t skip = min(written, (int64_t)part->iov_len), rest = (int64_t)part->iov_len - skip;
        if (rest) memcpy(link->unsent + link->unsent_end, (char *)part->iov_base + skip, (size_t)rest);
        link->unsent_end += rest;
        written -= skip;
    }
}

void link_flush(struct session *s, struct direct_link *link) {
    if (link->unsent && link->pair->state != PAIR_BROKEN) {
        struct iovec rest = {link->unsent + link->unsent_start,
                             (size_t)(link->unsent_end - link->unsent_start)};
        int64_t written = socket_write(&s->sockets, link->socket, &rest, 1);
        if (written < 0) pair_break(s, link->pair);
        if (written > 0 && (link->unsent_start += written) == link->unsent_end) {
            free(link->unsent);
            link->unsent = NULL;
        }
    }
}

/* Returns the bytes that it has put in `out`, or -1. A short packet is sealed in one call to the cipher. */
static int64_t seal_packet(struct direct_link *link, char *out, struct acks *acks, struct iovec records,
                           struct iovec chunk) {
    struct iovec parts[] = {{acks, sizeof *acks}, records};
    if (records.iov_len && records.iov_len <= COPY_LIMIT) {
        parts[0] = (struct iovec){out + RECORD_PREFIX, sizeof *acks + records.iov_len};
        memcpy(mempcpy(parts[0].iov_base, acks, sizeof *acks), records.iov_base, records.iov_len);
        parts[1].iov_len = 0;
    }
    int64_t size = record_seal(link->sealer, out, parts, 2);
    int64_t more = size > 0 && chunk.iov_len ? record_seal(link->sealer, out + size, &chunk, 1) : 0;
    return more < 0 ? -1 : size + more;
}

void link_write(struct session *s, struct direct_link *link, struct iovec records, struct iovec chunk) {
    struct pair *pair = link->pair;
    struct {
        int64_t length;
        struct acks acks;
    } head = {(int64_t)(sizeof head.acks + records.iov_len), {link->taken, pair->arrived, pair->refunded}};
    struct iovec parts[] = {{&head, sizeof head}, records, chunk};
    int64_t size = (int64_t)(sizeof head + records.iov_len + chunk.iov_len);
    int count = 3;
    if (link->sealer) {
        size = seal_packet(link, s->scratch, &head.acks, records, chunk);
    } else if (size <= COPY_LIMIT) {
        char *end = s->scratch;
        for (int i = 0; i < count; i++)
            if (parts[i].iov_len) end = mempcpy(end, parts[i].iov_base, parts[i].iov_len);
    }
    if (link->sealer || size <= COPY_LIMIT) {
        parts[0] = (struct iovec){s->scratch, (size_t)size};
        count = 1;
    }
    int64_t written = size < 0 ? -1 : socket_write(&s->sockets, link->socket, parts, count);
    if (written < 0 || written != size) keep_unsent(s, link, parts, count, written, size);
    if (link->sealer) { /* prepare for the next packets while this one travels */
        cipher_prime(link->sealer, true);
        cipher_prime(link->opener, false);
    }
    link->gauge.written += (int64_t)(records.iov_len + chunk.iov_len);
    link->taken_acked = link->taken;
    link->ack_due = false;
    pair->refunded_acked = pair->refunded;
    pair_note_traffic(s, pair);
}
