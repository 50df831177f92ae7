/* Receipts, which complete the sends that ask for FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE or
 * FI_MATCH_COMPLETE. The receiver gives one when a receive has taken the message.
 *
 * A short message must not wait for its receive, unless it asks to be matched. So a *ping* follows it. If the
 * ping finds the message still waiting, it takes over the duty, and gives the receipt as soon as the payload
 * is there. Flow control may hold that back for longer than the envelope. */
#include "messages.h"
#include "port.h"

/* Messages that share this are matched in the order in which they were sent. */
static int64_t receipt_tag(int64_t context, int64_t tag) {
    return ((int64_t)hash_mix((uint64_t)context) ^ tag) & INT64_MAX;
}

int64_t receipt_ask(struct port *port, struct operation *op, int64_t context, int64_t size) {
    /* Messages of one tag may become whole out of order, so their receipts are numbered. */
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
