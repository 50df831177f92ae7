/* Peers. A contact is an address, and a life is one opening of an endpoint at that address. */
#pragma once

#include "nf.h"

struct contact {
    nf_contact public;
    struct life *life, *last; /* the present life, and the latest that has ended; either may be NULL */
    struct link unbound;      /* requests that wait for the contact to have a life */
    struct link watchers;     /* NF_WATCH requests, which wait for the present life to end */
    struct link discard;      /* in the session's list while a loss of returned sends is unreported */
    int64_t asked;            /* while a BIND is unanswered: the order of the last request before the BIND */
    int64_t posted, lives;    /* how many posted receives name the contact, and how many lives are kept */
    struct link departed;     /* in the session's list while the contact has no life */
};

struct receipts {
    int64_t count, bytes;
};

struct life {
    struct keyed handle; /* the number by which the daemon knows the life */
    struct contact *contact;
    int64_t uses;            /* how many messages and pending requests point here */
    struct link superseded;  /* in the session's list once a later life has ended too */
    struct receipts owed[2]; /* wait for room in the ring: of free messages, and of those that take credit */
    struct link owing;       /* in the session's list while there are any */
    int64_t buffered_sends;  /* sends through the daemon that returned without waiting for its answer */
    int64_t sends;           /* all sends through the daemon, weighted by size */
    int64_t ask_at;          /* the value of `sends` at which we ask for a direct ring or direct links */
    const char *end_reason;  /* why the life ended; NULL while it lasts */
    struct direct_ring *in, *out; /* the direct rings from and to the peer, or NULL */
    struct pair *pair;            /* the direct links, or NULL */
    bool discarded; /* the peer left messages unreceived that we sent on a direct ring or link */
    bool corrupt;   /* the peer wrote a corrupt record, so none of its later messages is delivered */
};

/* The destination of a send, or the source of a receive. NULL for a receive from any source. */
static inline struct contact *peer_of(const nf_request *request) {
    return (struct contact *)request->envelope.source;
}
