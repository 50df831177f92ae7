/* Packets and chunks on one direct link, plain or sealed. */
#include "state/session.h"

enum {
    FRAMING = RECORD_PREFIX + sizeof(struct acks) + CIPHER_TAG,
    LONGEST = MAX_PACKET + FRAMING,
    PAGE = 4 << 10,
    CAPACITY = (2 * LONGEST / PAGE + 1) * PAGE,
    COPY_LIMIT = 2 << 10, /* a shorter packet is put together here, which beats a list of its parts */
    LOOK_AHEAD = 1 << 10, /* read beyond what is needed, while chunks are expected */
};

/* It takes the socket over, even if it fails. */
bool link_open(struct session *s, struct direct_link *link, int socket, const struct terms *terms) {
    link->socket = socket;
    link->gauge = (struct gauge){.round_trip = terms->round_trip, .rate = FIRST_RATE};
    list_init(&link->heard);
    if (!s->scratch) s->scratch = malloc(CAPACITY);
    if (terms->encrypted && !((link->sealer = cipher_new(terms->sending, CIPHER_LIFETIME)) &&
                              (link->opener = cipher_new(terms->receiving, CIPHER_LIFETIME))))
        return false;
    /* The kernel's bytes mostly start a page, and so do malloc's but for 16 bytes. On AMD Zen, a copy is
     * several times slower if its target lies a few bytes further into a page than its source. */
    return s->scratch && (link->in = aligned_alloc(PAGE, CAPACITY)) &&
           socket_watch(&s->sockets, socket, link);
}

void link_close(struct session *s, struct direct_link *link) {
    if (s->speaker == link) {
        s->speaker = NULL;
        s->favoured = false;
        s->streak = 0;
    }
    socket_close(&s->sockets, link->socket);
    list_remove(&link->heard);
    cipher_free(link->sealer);
    cipher_free(link->opener);
    free(link->in);
    free(link->unsent);
}

/* Writing. */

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

/* For a link that is free. It has finished with both spans when it returns. */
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
    if (link->sealer) { /* while the packet travels */
        cipher_prime(link->sealer, true);
        cipher_prime(link->opener, false);
    }
    link->gauge.written += (int64_t)(records.iov_len + chunk.iov_len);
    link->told = link->taken;
    link->owes = false;
    pair->told_refunded = pair->refunded;
    pair_stir(s, pair);
}

/* Reading. */

static bool is_raw(const struct direct_link *link) { return link->chunk.left && !link->opener; }

/* The bytes that the next record of the stream takes, as far as that is known yet. */
static int64_t needed(const struct direct_link *link) {
    int64_t length = 0;
    if (link->end - link->start >= RECORD_PREFIX) memcpy(&length, link->in + link->start, sizeof length);
    return 0 <= length && length <= LONGEST - RECORD_PREFIX ? RECORD_PREFIX + length : -1;
}

/* Read the socket once, if the bytes in hand have been used up. Returns how many came. */
int64_t link_fill(struct session *s, struct direct_link *link) {
    int64_t have = link->end - link->start, need = is_raw(link) ? 1 : needed(link);
    if (link->at != link->packet_end || have >= need || link->pair->state == PAIR_BROKEN) return 0;
    if (have <= LOOK_AHEAD || link->start + need > CAPACITY) {
        if (have) memmove(link->in, link->in + link->start, (size_t)have);
        link->start = link->at = link->packet_end = 0;
        link->end = have;
    }
    int64_t room = CAPACITY - link->end;
    if (link->pair->landing) room = min(room, need - have + LOOK_AHEAD);
    char *to = is_raw(link) ? chunk_destination(s, link) : NULL;
    int64_t direct = to ? link->chunk.left : 0;
    struct iovec parts[] = {{to, (size_t)direct}, {link->in + link->end, (size_t)room}};
    int64_t size = socket_read(&s->sockets, link->socket, parts + !to, 1 + !!to);
    link->drained = size < direct + room;
    if (size < 0) pair_break(s, link->pair);
    if (size <= 0) return 0;
    if (s->speaker != link) pairs_end_streak(s);
    s->speaker = link;
    s->streak++;
    link->end += size - min(size, direct);
    if (direct) chunk_landed(s, link, min(size, direct));
    return size;
}

static void refuse(struct session *s, struct direct_link *link) {
    if (link->opener) link->pair->forged = link;
    pair_break(s, link->pair);
}

static void take_raw(struct session *s, struct direct_link *link) {
    int64_t size = min(link->end - link->start, link->chunk.left);
    char *to = chunk_destination(s, link);
    if (to) memcpy(to, link->in + link->start, (size_t)size);
    link->start += size;
    chunk_landed(s, link, size);
}

/* A chunk is opened straight into its buffer, where a forgery leaves only zeros in bytes that had yet to
 * come. Others can read `alloc()` memory meanwhile, so that gets only what is authentic. */
static void take_sealed(struct session *s, struct direct_link *link, char *sealed, int64_t length) {
    int64_t size = link->chunk.left;
    char *to = chunk_destination(s, link), *out = to && directory_place(s, to, size) < 0 ? to : sealed;
    if (length != size + CIPHER_TAG || !record_open(link->opener, out, sealed, length)) {
        refuse(s, link);
        return;
    }
    if (to && to != out) memcpy(to, out, (size_t)size);
    chunk_landed(s, link, size);
}

static void take_packet(struct session *s, struct direct_link *link, char *packet, int64_t length) {
    struct acks acks;
    link->packet_size = length - (int64_t)sizeof acks - (link->opener ? CIPHER_TAG : 0);
    if (link->packet_size < 0 || (link->opener && !record_open(link->opener, packet, packet, length))) {
        refuse(s, link);
        return;
    }
    memcpy(&acks, packet, sizeof acks);
    link->at = packet + sizeof acks - link->in;
    link->packet_end = link->at + link->packet_size;
    pair_acked(s, link, &acks);
}

/* With no packet open, take the next packet or part of a chunk from the bytes in hand. False if they are too
 * few. */
bool link_unpack(struct session *s, struct direct_link *link) {
    if (link->start == link->end) return false;
    if (is_raw(link)) {
        take_raw(s, link);
        return true;
    }
    int64_t need = needed(link);
    if (need > link->end - link->start) return false;
    if (need < 0) {
        refuse(s, link);
        return true;
    }
    char *body = link->in + link->start + RECORD_PREFIX;
    link->start += need;
    (link->chunk.left ? take_sealed : take_packet)(s, link, body, need - RECORD_PREFIX);
    return true;
}
