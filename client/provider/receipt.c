/* Receipts, which complete the sends that ask for FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE or
 * FI_MATCH_COMPLETE. The receiver gives one when a receive has taken the message.
 *
 * A short message must not wait for its receive, unless it asks to be matched. So a *ping* follows it, and
 * shows that the message has arrived. The first of the two events gives the receipt, since a receiver may
 * take its last message and close before the ping comes. */
#include "provider.h"

enum { LONGEST_EAGER = 64 << 10 }; /* bytes that travel with their envelope */

int64_t receipt_ask(struct port *port, struct operation *op, int64_t size) {
    bool pinged =
        size <= min(port->attachment.config.eager_limit, LONGEST_EAGER) && !(op->flags & FI_MATCH_COMPLETE);
    /* Long messages of one tag may become whole out of order, so their receipts are numbered. */
    int64_t kind = pinged ? RECEIPT_PINGED
                          : FIRST_RECEIPT_NUMBER + port->receipts++ % (RECEIPT_KINDS - FIRST_RECEIPT_NUMBER);
    op->answer = own_context(OWN_RECEIPT + (int)kind);
    op->answer_tag = pinged ? 0 : (int64_t)(op->entry.tag & INT64_MAX);
    op->room = (struct nf_room){0};
    return kind << RECEIPT_SHIFT;
}

void receipt_ping(struct port *port, const struct peer *peer) {
    struct request ping = {.action = PING, .endpoint = (uint16_t)peer->number};
    send_own(port, peer->contact, own_context(OWN_REQUEST), 0, &ping, sizeof ping);
}

/* A contact's `user` counts its pings, less its pinged messages that were received. Whichever kind of event
 * is ahead gives the receipts. */
static void count_event(struct port *port, nf_contact *from, intptr_t change, enum refusal refusal) {
    intptr_t lead = (intptr_t)from->user + change;
    from->user = (void *)lead; // NOLINT(performance-no-int-to-ptr)
    if (lead * change > 0)
        send_own(port, from, own_context(OWN_RECEIPT + RECEIPT_PINGED) | refusal, 0, NULL, 0);
}

void receipt_pinged(struct port *port, nf_contact *from, enum refusal refusal) {
    count_event(port, from, 1, refusal);
}

void receipt_give(struct port *port, const struct entry *message, enum refusal refusal) {
    int kind = (int)(message->context >> RECEIPT_SHIFT);
    if (kind == RECEIPT_PINGED)
        count_event(port, message->source, -1, refusal);
    else if (kind != NO_RECEIPT)
        send_own(port, message->source, own_context(OWN_RECEIPT + kind) | refusal, message->tag, NULL, 0);
}
