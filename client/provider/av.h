/* The address vector: the peers that a program has inserted, indexed by fi_addr_t. */
#pragma once

#include "endpoint.h"
#include "nf.h"

struct peer {
    nf_contact *contact; /* the peer's port, as the client library knows it. NULL until the first use */
    char *address;       /* node/name. NULL if the entry is free */
    int64_t number;      /* of the endpoint on that port */
    bool reopened;       /* an earlier port of that name had ended before the first use */
    bool death_reported; /* a receive from any source has failed because this peer died */
    bool sent_to;
};

struct av {
    struct fid_av public;
    struct domain *domain;
    struct peer *peers;
    size_t count, capacity, first_free;
    int bindings;
    struct link link; /* in the port's `avs`, while any peer has a contact */
};

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context);
/* The slow path of av_peer, for a peer's first use. */
int av_make_contact(struct endpoint *ep, fi_addr_t address);
/* Call this when a port closes. Its contacts end with it, but an address vector may outlive the port. */
void av_forget_contacts(struct port *port);

/* Finds a peer and gives it a contact. Needs the lock. Returns 0 or a negative error. */
static inline int av_peer(struct endpoint *ep, fi_addr_t address, struct peer **peer) {
    int error = address < ep->av->count && ep->av->peers[address].contact ? 0 : av_make_contact(ep, address);
    if (!error) *peer = &ep->av->peers[address];
    return error;
}
