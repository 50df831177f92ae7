/* Sends and receives, tagged and untagged. */
#pragma once

#include "operation.h"

/* calls.c */
extern struct fi_ops_msg UNTAGGED_CALLS;
extern struct fi_ops_tagged TAGGED_CALLS;

/* transmit.c and receive.c. These three take the lock themselves. */
ssize_t transmit(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);
ssize_t transmit_inject(struct endpoint *ep, struct iovec part, fi_addr_t to, uint64_t tag,
                        const uint64_t *data);
ssize_t receive(struct endpoint *ep, const struct fi_msg_tagged *message, uint64_t flags);

/* Makes the operation's request an untagged receive into `op->room`. */
void receive_prepare_untagged(struct operation *op, nf_contact *source, int64_t context);
/* These start and stop discarding the messages for the closed endpoint with this number. */
void receive_add_sink(struct port *port, int64_t number);
void receive_remove_sink(struct port *port, int64_t number);

/* multi_receive.c */
/* Returns whether an untagged receive may be posted now. If not, this has held the receive back, or failed
 * it. */
bool multi_admit(struct endpoint *ep, struct operation *op);
/* Before a multi-receive operation is reported: posts the rest of its buffer, or releases the buffer. */
void multi_advance(struct port *port, struct operation *op);
/* Frees the held receives of an endpoint that closes. */
void multi_drop(struct endpoint *ep);

/* receipt.c */
/* Makes a send wait for a receipt. Returns `context` with the bits added that ask the receiver for a
 * receipt. */
int64_t receipt_ask(struct port *port, struct operation *op, int64_t context, int64_t size);
void receipt_pinged(struct port *port, nf_contact *from, int64_t context, int64_t tag);
/* Does nothing unless the message has asked for a receipt. */
void receipt_give(struct port *port, const struct entry *message, enum refusal refusal);
