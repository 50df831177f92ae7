/* The address vector: a table of peers. Inserting a peer sends nothing to that peer. */
#include "av.h"
#include "address.h"
#include "port.h"
#include "refused.h"

#include <stdio.h>

static struct peer *find(struct av *av, fi_addr_t number) {
    return number < av->count && av->peers[number].address ? &av->peers[number] : NULL;
}

/* FI_AV_TABLE requires that a new peer takes the lowest free index. */
static fi_addr_t add(struct av *av, struct peer peer) {
    while (find(av, av->first_free)) av->first_free++;
    if (av->first_free == av->capacity) {
        struct peer *more = reallocarray(av->peers, 2 * av->capacity + 1, sizeof *more);
        if (!more) return FI_ADDR_NOTAVAIL;
        av->peers = more;
        av->capacity = 2 * av->capacity + 1;
    }
    av->count += av->first_free == av->count;
    av->peers[av->first_free] = peer;
    return av->first_free;
}

/* Returns 0 or a positive error. */
static int insert_one(struct av *av, const void *address, fi_addr_t *number, struct control *daemon) {
    char text[MAX_ADDRESS + 1];
    struct peer peer = {.number = address_read(address, text)};
    if (peer.number < 0) return FI_EINVAL;
    if (!address_resolve(text, daemon)) return FI_EADDRNOTAVAIL;
    if (!(peer.address = strdup(text))) return FI_ENOMEM;
    lock_domain(av->domain);
    *number = add(av, peer);
    unlock_domain(av->domain);
    if (*number != FI_ADDR_NOTAVAIL) return 0;
    free(peer.address);
    return FI_ENOMEM;
}

static int insert(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *numbers, uint64_t flags,
                  void *context) {
    if (flags & ~(FI_MORE | FI_SYNC_ERR)) return -FI_EBADFLAGS;
    if (flags & FI_SYNC_ERR && !context) return -FI_EINVAL;
    struct control daemon = {0};
    int inserted = 0, failure = 0;
    for (size_t i = 0; i < count; i++) {
        fi_addr_t number = FI_ADDR_NOTAVAIL;
        int error =
            insert_one((struct av *)fid, (const char *)addresses + i * ADDRESS_SIZE, &number, &daemon);
        if (numbers) numbers[i] = number;
        if (flags & FI_SYNC_ERR) ((int *)context)[i] = error;
        if (error) failure = error;
        inserted += !error;
    }
    control_free(&daemon);
    if (failure == FI_EINVAL)
        print_error("a peer's address is not one of ours. Give every rank the variables of `fabricctl env`");
    if (failure == FI_EADDRNOTAVAIL)
        print_error(
            "a peer's node has a name of over 64 characters, and this node's daemon does not know it. "
            "List it under [peers], or give it a shorter `node`");
    return inserted;
}

static int erase(struct fid_av *fid, fi_addr_t *numbers, size_t count, uint64_t flags) {
    struct av *av = (struct av *)fid;
    if (flags) return -FI_EBADFLAGS;
    int error = 0;
    lock_domain(av->domain);
    for (size_t i = 0; i < count; i++) {
        struct peer *peer = find(av, numbers[i]);
        if (!peer) {
            error = -FI_EINVAL;
            continue;
        }
        free(peer->address);
        *peer = (struct peer){0};
        if (numbers[i] < av->first_free) av->first_free = numbers[i];
    }
    unlock_domain(av->domain);
    return error;
}

static int look_up(struct fid_av *fid, fi_addr_t number, void *address, size_t *size) {
    struct av *av = (struct av *)fid;
    lock_domain(av->domain);
    struct peer *peer = find(av, number);
    if (peer) address_write(peer->address, peer->number, address, *size);
    unlock_domain(av->domain);
    *size = ADDRESS_SIZE;
    return peer ? 0 : -FI_EINVAL;
}

static const char *to_string(struct fid_av *av, const void *address, char *buffer, size_t *size) {
    char text[MAX_ADDRESS + 1];
    int number = (int)address_read(address, text);
    *size = 1 + (size_t)(number > 0 ? snprintf(buffer, *size, "%s:%d", text, number)
                                    : snprintf(buffer, *size, "%s", text));
    return buffer;
}

int av_make_contact(struct endpoint *ep, fi_addr_t number) {
    struct peer *peer = find(ep->av, number);
    struct port *port = ep->port;
    if (!peer) return -FI_EINVAL;
    if (!(peer->contact = nf_contact_at(port->library, peer->address))) return -FI_ENOMEM;
    peer->contact->has_lived = true; /* the peer has given out its address, so it has been open */
    peer->reopened = nf_ending(port->library, peer->contact, 0);
    if (list_empty(&ep->av->link)) list_insert(&port->avs, &ep->av->link);
    return 0;
}

void av_forget_contacts(struct port *port) {
    while (!list_empty(&port->avs)) {
        struct av *av = container_of(port->avs.next, struct av, link);
        list_remove(&av->link);
        for (struct peer *peer = av->peers; peer < av->peers + av->count; peer++)
            *peer = (struct peer){.address = peer->address, .number = peer->number};
    }
}

static int av_close(struct fid *fid) {
    struct av *av = (struct av *)fid;
    lock_domain(av->domain);
    int error = domain_release(av->domain, &av->bindings);
    if (!error) list_remove(&av->link);
    unlock_domain(av->domain);
    if (error) return error;
    for (size_t i = 0; i < av->count; i++) free(av->peers[i].address);
    free(av->peers);
    free(av);
    return 0;
}

static int no_insert_service(struct fid_av *av, const char *node, const char *service, fi_addr_t *number,
                             uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static int no_insert_range(struct fid_av *av, const char *node, size_t nodes, const char *service,
                           size_t services, fi_addr_t *numbers, uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static int no_set(struct fid_av *av, struct fi_av_set_attr *attr, struct fid_av_set **set, void *context) {
    return -FI_ENOSYS;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **result, void *context) {
    static struct fi_ops base = BASE_CALLS(av_close, no_bind, no_control);
    static struct fi_ops_av ops = {
        UP_TO(fi_ops_av, av_set), insert, no_insert_service, no_insert_range, erase, look_up, to_string,
        .av_set = no_set};
    if (attr->name || attr->flags & ~FI_SYMMETRIC) return -FI_ENOSYS;
    struct av *av = malloc(sizeof *av);
    if (!av) return -FI_ENOMEM;
    if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
    *av = (struct av){{{FI_CLASS_AV, context, &base}, &ops}, .domain = (struct domain *)domain};
    list_init(&av->link);
    domain_count(av->domain, 1);
    *result = &av->public;
    return 0;
}
