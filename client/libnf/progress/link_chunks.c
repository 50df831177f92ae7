/* Reading a direct link: puts the chunks of a large message into the buffer of its receive. */
#include "progress/internal.h"

/* The message that the link's chunk belongs to, or NULL. The bounds are checked each time, since an offer of
 * that number may have come by another link after the chunk began. */
static struct message *message_of_chunk(const struct direct_link *link) {
    struct message *message = pair_find_offer(link->pair, link->chunk.offer);
    return message && link->chunk.offset <= message->size - link->chunk.size ? message : NULL;
}

/* Where the rest of the link's chunk goes, or NULL to drop it. Call this before each write, as the receive
 * may have been given up since the last. */
char *chunk_destination(struct session *s, struct direct_link *link) {
    struct message *message = message_of_chunk(link);
    if (!message) return NULL;
    int64_t end = link->chunk.offset + link->chunk.size;
    char *buffer = receive_destination(s, message, end);
    /* Without memory, fall back on the daemon, which can hold the payload back until there is some. */
    if (!buffer) pair_break(s, link->pair);
    return buffer ? buffer + end - link->chunk.left : NULL;
}

/* Another `size` bytes of the chunk have been written. */
void chunk_written(struct session *s, struct direct_link *link, int64_t size) {
    struct pair *pair = link->pair;
    if ((link->chunk.left -= size) || pair->state == PAIR_BROKEN) return;
    struct message *message = message_of_chunk(link);
    bool whole = message && (message->link_bytes += link->chunk.size) >= message->size;
    if (whole && !receive_complete(s, message)) {
        pair_break(s, pair);
        return;
    }
    if (whole) store_relaxed(&pair->header->finished[slot_of(link->chunk.offer)], link->chunk.offer);
    count_taken(s, link, link->chunk.size, ACK_CHUNKS);
    if (++link->chunk.count % ACK_FLIGHTS == 0) link_acknowledge(s, link);
    for (struct direct_link *each = pair->links; whole && each < pair->links + pair->count; each++)
        if (each->taken != each->taken_acked) link_acknowledge(s, each);
}

/* Take the PART that announces a chunk. Returns false if it is invalid. */
bool chunk_begin(struct session *s, struct direct_link *link, const struct record *part) {
    const struct message *message = pair_find_offer(link->pair, part->message);
    bool fits = !message || (message->state == MESSAGE_MOVING && part->offset <= message->size - part->size);
    if (!fits || link->at != link->packet_end || (link->opener && part->size > MAX_PACKET)) return false;
    link->chunk.offer = message ? part->message : 0; /* no offer has the number 0 */
    link->chunk.offset = part->offset;
    link->chunk.size = link->chunk.left = part->size;
    if (!part->size) chunk_written(s, link, 0);
    return true;
}
