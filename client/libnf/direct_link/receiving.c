/* The receiving half of a pair: its table of the peer's offers, and the answers and receipts that it owes. */
#include "direct_link/internal.h"

/* One of the peer's messages has been received or dropped. This may free the pair. */
static void settle(struct session *s, struct pair *pair) {
    store_relaxed(&pair->header->settled, ++pair->settled);
    if (pair->ended) pair_free_if_done(s, pair);
}

void pair_receipt(struct session *s, struct pair *pair, int64_t size) {
    store_relaxed(&pair->header->freed, pair->refunded += size + MESSAGE_COST);
    s->owes_acks |= pair->count > 0;
    if (pair->count && pair->refunded - pair->refunded_acked >= PAIR_WINDOW / 4)
        link_acknowledge(s, pair->links);
    settle(s, pair);
}

struct message *pair_find_offer(const struct pair *pair, int64_t offer) {
    struct message *message = pair ? pair->messages[slot_of(offer)] : NULL;
    return message && message->number == offer ? message : NULL;
}

void pair_add_offer(struct message *message, const struct record *record) {
    message->linked = true;
    message->number = record->message;
    message->life->pair->messages[slot_of(record->message)] = message;
}

/* If the links are gone, no answer is sent. The daemon then offers the message again, and is answered. */
void pair_answer(struct session *s, struct message *message, bool accepts) {
    struct pair *pair = message->life->pair;
    pair->accepted_offers += accepts;
    if (!accepts) store_relaxed(&pair->header->finished[slot_of(message->number)], message->number);
    if (!pair->count) return;
    if (pair->answer_count == PAIR_OFFERS)
        pair_break(s, pair);
    else
        pair->answers[pair->answer_count++] = accepts ? message->number : -message->number;
    pair_queue_transmit(s, pair);
}

void pair_remove_offer(struct session *s, struct message *message) {
    struct pair *pair = message->life->pair;
    pair->messages[slot_of(message->number)] = NULL;
    pair->accepted_offers -= message->state == MESSAGE_MOVING;
    message->linked = false;
    settle(s, pair);
}
