/* Reading a direct link: splits the socket's bytes into packets and chunks, and decrypts them. */
#include "progress/internal.h"

/* While chunks are expected, a read goes only this far beyond the packet, so that little is copied twice. */
enum { LOOK_AHEAD = 1 << 10 };

/* Whether the next bytes belong to a chunk that is not encrypted, and so has no length before it. */
static bool is_raw(const struct direct_link *link) { return link->chunk.left && !link->opener; }

/* The size of the next packet or sealed chunk, as far as it is known yet; or -1 if its length is invalid. */
static int64_t needed(const struct direct_link *link) {
    int64_t length = 0;
    if (link->end - link->start >= RECORD_PREFIX) memcpy(&length, link->in + link->start, sizeof length);
    return 0 <= length && length <= LONGEST_FRAMED - RECORD_PREFIX ? RECORD_PREFIX + length : -1;
}

/* Read the socket once, unless the buffer has bytes to use first. Returns how many bytes came. */
int64_t link_fill(struct session *s, struct direct_link *link) {
    int64_t have = link->end - link->start, need = is_raw(link) ? 1 : needed(link);
    if (link->at != link->packet_end || have >= need || link->pair->state == PAIR_BROKEN) return 0;
    if (have <= LOOK_AHEAD || link->start + need > LINK_BUFFER) {
        if (have) memmove(link->in, link->in + link->start, (size_t)have);
        link->start = link->at = link->packet_end = 0;
        link->end = have;
    }
    int64_t room = LINK_BUFFER - link->end;
    if (link->pair->accepted_offers) room = min(room, need - have + LOOK_AHEAD);
    char *to = is_raw(link) ? chunk_destination(s, link) : NULL;
    int64_t direct = to ? link->chunk.left : 0;
    struct iovec parts[] = {{to, (size_t)direct}, {link->in + link->end, (size_t)room}};
    int64_t size = socket_read(&s->sockets, link->socket, parts + !to, 1 + !!to);
    link->drained = size < direct + room;
    if (size < 0) pair_break(s, link->pair);
    if (size <= 0) return 0;
    if (s->last_read != link) links_end_streak(s);
    s->last_read = link;
    s->streak++;
    link->end += size - min(size, direct);
    if (direct) chunk_written(s, link, min(size, direct));
    return size;
}

void links_poll(struct session *s, bool events) {
    struct direct_link *link = s->last_read;
    s->wants_acks = false;
    s->socket_polls++;
    if (events || (link && link->unsent)) links_end_streak(s);
    /* Reading the likely link without asking epoll first takes one system call instead of two. */
    bool read_directly = link && (s->busy_polling || (s->link_count == 1 && s->streak));
    bool got_data = read_directly && list_empty(&link->readable) && link_fill(s, link);
    if (got_data) link_queue_read(s, link);
    if (!read_directly || (s->link_count > 1 && (!got_data || s->streak % FLOOD_POLLS == 0)))
        links_take_events(s);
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
    chunk_written(s, link, size);
}

/* A chunk is decrypted straight into a private buffer, where a forgery leaves only zeros in bytes that had
 * yet to come. Other processes can read `alloc()` memory at any time, so a chunk is checked before it goes
 * there. */
static void take_sealed(struct session *s, struct direct_link *link, char *sealed, int64_t length) {
    int64_t size = link->chunk.left;
    char *to = chunk_destination(s, link), *out = to && region_offset(s, to, size) < 0 ? to : sealed;
    if (length != size + CIPHER_TAG || !record_open(link->opener, out, sealed, length)) {
        refuse(s, link);
        return;
    }
    if (to && to != out) memcpy(to, out, (size_t)size);
    chunk_written(s, link, size);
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
    pair_take_acks(s, link, &acks);
}

/* Once the open packet is used up: take the next packet, or more of a chunk, from the link's buffer. Returns
 * false if the buffer has too few bytes. */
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
