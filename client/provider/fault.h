/* Turning failures into errors of the operations that they concern, and printing their causes. */
#pragma once

#include "av.h"
#include "operation.h"

struct loss {
    nf_contact *peer;  /* NULL if the port itself has failed */
    const char *cause; /* NULL if nothing is lost */
};

struct faults {
    int64_t next_check; /* the time for fault_check */
    size_t next_peer;   /* the index at which the search for dead ranks resumes */
    long dead_ranks;
    const char *last_cause; /* the cause that was printed last, so as not to repeat it */
    struct loss peek_loss;  /* the error for the next peek that misses */
    struct loss unreported; /* a loss of sends that have no completion to carry the error */
    int64_t idle_checks;    /* checks in a row, since that loss, at which nothing had finished */
    int64_t finished;       /* the port's `finished` at the latest of those checks */
    bool reported;          /* the program has had an error for some loss */
    bool checking_peer;     /* the daemon has been asked whether the peer of a peek is still there */
};

/* Prints a line on stderr. It needs no lock. */
__attribute__((format(printf, 1, 2))) void print_error(const char *format, ...);

/* These three set the operation's error, and print the cause. `fault_from_request` takes the error from the
 * operation's finished request, and returns whether the request failed. */
bool fault_from_request(struct port *port, struct operation *op);
void fault_from_loss(struct port *port, struct operation *op, struct loss loss);
void fault_from_refusal(struct port *port, struct operation *op, enum refusal refusal);

/* Ends a send that has no completion, and notes its loss if it has failed. */
continuation fault_end_silent_send;
/* The loss that a send to this peer is already known to meet. Its `cause` is NULL if there is none. */
struct loss fault_known_loss(struct port *port, const struct peer *peer);
/* Searches for losses that no request reports. Call it once `next_check` has come. */
void fault_check(struct port *port, int64_t now);
