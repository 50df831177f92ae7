/* An incoming message, from the arrival of its envelope until a receive has finished with it. */
#pragma once

#include "nf.h"

enum route { NO_ROUTE, BY_DAEMON, BY_RING, BY_LINK };

enum message_state {
    MESSAGE_ANNOUNCED, /* only the envelope is here; the payload waits at the sender */
    MESSAGE_MOVING,    /* accepted; the payload comes through bounce buffers or direct links */
    MESSAGE_IN_PLACE,  /* accepted; the daemon writes the payload straight to the receive's buffer */
    MESSAGE_EXPOSED,   /* offered on a direct ring; the payload can be read from the sender's memory */
    MESSAGE_WHOLE,
    MESSAGE_WITHDRAWN, /* the sender took the message back after an NF_CLAIM had claimed it */
};

struct message {
    struct entry envelope;
    enum message_state state;
    unsigned flags;     /* those of the daemon's OFFER */
    enum route receipt; /* for an eager message, the route by which its sender is owed a receipt */
    int slot;           /* of an offer on a direct ring: its index in the ring's `offers` */
    int64_t address;    /* of such an offer: where the payload is in the sender's memory */
    int64_t number;     /* the id of an offer on a direct ring or link */
    bool slotted;       /* it holds `slot`, and keeps it while it waits to be offered again by the daemon */
    bool linked;        /* it is an open offer of its life's pair */
    int64_t link_bytes; /* the bytes that direct links have brought */
    int64_t base;       /* the offset from which the daemon has taken the transfer over */
    int64_t held_until; /* kept with the message, so that a series of short receives cannot extend the hold */
    struct life *life;
    struct keyed daemon_id; /* the daemon's id for the message, until the payload is whole */
    int64_t arrival;        /* the id of an NF_ARRIVAL that waits for the payload; or 0 */
    struct link claimed;
    int64_t size;
    int64_t fetched; /* the bytes so far lie below this offset: in `data`, or else in the receive's buffer */
    char *data;      /* the library's own copy of the payload, or NULL */
    nf_request *receive;
};
