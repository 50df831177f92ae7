/* Receipts, which complete the sends that ask for FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE or
 * FI_MATCH_COMPLETE. The receiver sends a receipt when a receive has taken the message.
 *
 * A short send must complete even if no receive is posted, unless it asks for FI_MATCH_COMPLETE. So the
 * sender follows the message with a *ping*. If the receiver finds the message still unexpected when the ping
 * comes, it sends the receipt as soon as the payload has arrived, and the later receive sends none. The
 * payload may arrive after the ping, because flow control can hold it back. */
#include "messages.h"
#include "port.h"

/* Messages with the same context and tag get the same receipt tag. They are matched in the order of
 * sending. */
static int64_t receipt_tag(int64_t context, int64_t tag) {
    return ((int64_t)hash_mix((uint64_t)context) ^ tag) & INT64_MAX;
}

int64_t receipt_ask(struct port *port, struct operation *op, int64_t context, int64_t size) {
    /* The payloads of messages with the same tag may arrive out of order, so their receipts are numbered. */
    context |= (1 + port->receipts++ % RECEIPT_NUMBERS) << RECEIPT_SHIFT;
    if (size <= port->attachment.config.eager_limit && !(op->flags & FI_MATCH_COMPLETE))
        context |= CONTEXT_PINGED;
    op->answer = own_context(OWN_RECEIPT);
    op->answer_tag = receipt_tag(context, (int64_t)(op->entry.tag & INT64_MAX));
    op->room = (struct nf_room){0};
    return context;
}

static void arrived(struct port *port, struct operation *op) {
    const struct entry *message = &op->request.envelope;
    bool is_open = port->endpoints[target_of(message->context)];
    if (op->request.status == NF_OK) receipt_give(port, message, is_open ? GRANTED : NO_ENDPOINT);
    operation_free(port, op);
}

void receipt_pinged(struct port *port, nf_contact *from, int64_t context, int64_t tag) {
    struct operation *op = operation_own(port, arrived);
    if (!op) return;
    op->request = (nf_request){.kind = NF_ARRIVAL,
                               .capacity = CONTEXT_RECEIPT,
                               .envelope = {.source = from, .context = context, .tag = tag}};
    operation_launch(port, op);
}

void receipt_give(struct port *port, const struct entry *message, enum refusal refusal) {
    if (message->context & CONTEXT_RECEIPT)
        send_own(port, message->source, own_context(OWN_RECEIPT) | refusal,
                 receipt_tag(message->context, message->tag), NULL, 0);
}
