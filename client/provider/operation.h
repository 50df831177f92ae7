/* An operation: one or more requests of the client library, and then a completion. */
#pragma once

#include "domain.h"
#include "nf.h"
#include "wire.h"

struct operation;
/* Takes over an operation whose request is done. It must report it, free it, or launch it again. */
typedef void continuation(struct port *port, struct operation *op);

struct operation {
    struct link link; /* in the port's `pending`, an endpoint's `held`, a completion queue, or `spare` */
    struct fi_cq_tagged_entry entry;
    uint64_t flags;      /* the caller's, with FI_COMPLETION if success is to be reported */
    struct endpoint *ep; /* NULL if the operation is the provider's own */
    continuation *then;
    int error;
    bool awaited;               /* the operation counts in the port's `awaited` */
    bool last;                  /* its multi-receive buffer takes no more messages after this one */
    bool scatters;              /* its result arrives in `copy`, and is scattered from there */
    bool peer_aborted;          /* the peer has cancelled the send that this receive is for; see abort.c */
    const char *cause;          /* the text that explains `error` */
    size_t overflow;            /* the bytes of a truncated message that did not fit */
    char *copy;                 /* a copied payload, or other memory to free with the operation */
    struct nf_room room;        /* a receive's buffer, or the buffer that a reply fills */
    int64_t answer, answer_tag; /* the context and the tag of the reply or receipt that it needs, if any */
    int64_t pattern;            /* the context that an untagged receive, or a sink, was posted with */
    nf_request request;
};

static inline struct operation *operation_of(struct link *link) {
    return container_of(link, struct operation, link);
}

/* The slow path of operation_reserve: allocates a spare operation. */
bool operation_restock(struct domain *domain);
/* If this returns true, the next operation_new cannot fail. */
static inline bool operation_reserve(struct domain *domain) {
    return !list_empty(&domain->spare) || operation_restock(domain);
}
/* Makes an operation for a call of the program's. Returns NULL without memory. */
struct operation *operation_new(struct endpoint *ep, void *context, uint64_t flags);
/* Makes an operation for the provider's own use, with a `copy` of `size` bytes. Without memory, this fails
 * the whole port and returns NULL. */
struct operation *operation_own_with(struct port *port, continuation *then, size_t size);
static inline struct operation *operation_own(struct port *port, continuation *then) {
    return operation_own_with(port, then, 0);
}
continuation operation_free;

/* These two only fill in the operation's request. */
static inline void prepare_send(struct operation *op, nf_contact *to, int64_t context, int64_t tag,
                                char *data, int64_t size) {
    op->request = (nf_request){.kind = NF_SEND,
                               .buffer = data,
                               .capacity = size,
                               .envelope = {.source = to, .context = context, .tag = tag}};
}
void prepare_own_receive(struct operation *op, nf_contact *from, int64_t context, int64_t tag,
                         struct nf_room room);

/* Hands the request to the client library. No continuation runs yet, so a continuation may call this. */
void operation_launch(struct port *port, struct operation *op);
/* Launches the operation for a call of the program's, and then calls operation_collect. */
void operation_start(struct port *port, struct operation *op);
/* Runs the continuations of all requests that are done. */
void operation_collect(struct port *port);
/* Polls the client library, and calls operation_collect. If `patient`, the library may first spin for a few
 * microseconds. Returns whether the library found work. */
bool operation_poll(struct port *port, bool patient);
/* Counts the operation, and queues its completion or frees it. */
continuation operation_report;

/* Sends one of the provider's own messages, from a copy if it cannot leave at once. */
void send_own(struct port *port, nf_contact *to, int64_t context, int64_t tag, const void *data,
              int64_t size);
/* Posts a receive that discards one of the provider's own messages, so that the peer's send can finish.
 * Returns NULL without memory. */
struct operation *discard_own(struct port *port, nf_contact *from, int64_t context, int64_t tag);
/* Follows a send with a ping that names it. receipt.c and abort.c say what the peer does with a ping. */
void send_ping(struct port *port, const struct entry *sent);
