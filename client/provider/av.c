/* The address vector: a table of peers. Inserting one costs no traffic. */
#include "provider.h"

#include <stdio.h>

static bool is_address(const char *address) {
    const char *end = address + strlen(address);
    const char *slash = address + name_length(address);
    return slash > address && *slash == '/' && end > slash + 1 && slash + 1 + name_length(slash + 1) == end;
}

static bool reserve(struct av *av, size_t count) {
    if (count <= av->capacity - av->count) return true;
    struct peer *more = reallocarray(av->peers, 2 * av->count + count, sizeof *more);
    if (!more) return false;
    av->peers = more;
    av->capacity = 2 * av->count + count;
    return true;
}

static int insert(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *numbers, uint64_t flags,
                  void *context) {
    struct av *av = (struct av *)fid;
    if (flags & ~FI_MORE) return -FI_EBADFLAGS;
    enter(av->domain);
    int inserted = reserve(av, count) ? 0 : -FI_ENOMEM;
    for (size_t i = 0; inserted >= 0 && i < count; i++) {
        struct peer *peer = &av->peers[av->count];
        *peer = (struct peer){0};
        address_read((const char *)addresses + i * ADDRESS_SIZE, peer->address);
        bool valid = is_address(peer->address);
        if (numbers) numbers[i] = valid ? av->count : FI_ADDR_NOTAVAIL;
        av->count += valid;
        inserted += valid;
    }
    leave(av->domain);
    if (inserted >= 0 && (size_t)inserted < count)
        complain("a peer's address is not one of ours. Give every rank the variables of `fabricctl env`");
    return inserted;
}

static struct peer *find(struct av *av, fi_addr_t number) {
    return number < av->count && av->peers[number].address[0] ? &av->peers[number] : NULL;
}

static int erase(struct fid_av *fid, fi_addr_t *numbers, size_t count, uint64_t flags) {
    struct av *av = (struct av *)fid;
    int error = 0;
    enter(av->domain);
    for (size_t i = 0; i < count; i++) {
        struct peer *peer = find(av, numbers[i]);
        if (peer) *peer = (struct peer){0};
        error = peer ? error : -FI_EINVAL;
    }
    leave(av->domain);
    return error;
}

static int look_up(struct fid_av *fid, fi_addr_t number, void *address, size_t *size) {
    struct av *av = (struct av *)fid;
    enter(av->domain);
    struct peer *peer = find(av, number);
    if (peer) address_write(peer->address, address, *size);
    leave(av->domain);
    *size = ADDRESS_SIZE;
    return peer ? 0 : -FI_EINVAL;
}

static const char *spell(struct fid_av *av, const void *address, char *buffer, size_t *size) {
    char text[MAX_ADDRESS + 1];
    address_read(address, text);
    *size = 1 + (size_t)snprintf(buffer, *size, "%s", text);
    return buffer;
}

int av_contact(struct endpoint *ep, fi_addr_t number, nf_contact **contact) {
    struct peer *peer = find(ep->av, number);
    if (!peer) return -FI_EINVAL;
    if (!peer->contact) {
        if (!(peer->contact = nf_contact_at(ep->attachment.library, peer->address))) return -FI_ENOMEM;
        peer->contact->has_lived = true; /* or it would have had no address to give out */
    }
    *contact = peer->contact;
    return 0;
}

static int av_close(struct fid *fid) {
    struct av *av = (struct av *)fid;
    if (av->domain->endpoint && av->domain->endpoint->av == av) return -FI_EBUSY;
    domain_count(av->domain, -1);
    free(av->peers);
    return free_object(fid);
}

static int no_insert_service(struct fid_av *av, const char *node, const char *service, fi_addr_t *number,
                             uint64_t flags, void *context) {
    return -FI_ENOSYS;
}
static int no_insert_range(struct fid_av *av, const char *node, size_t nodes, const char *service,
                           size_t services, fi_addr_t *numbers, uint64_t flags, void *context) {
    return -FI_ENOSYS;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **result, void *context) {
    static struct fi_ops base = ONLY_CLOSE(av_close);
    static struct fi_ops_av ops = {offsetof(struct fi_ops_av, av_set),
                                   insert,
                                   no_insert_service,
                                   no_insert_range,
                                   erase,
                                   look_up,
                                   .straddr = spell};
    if (attr->name || attr->flags & FI_EVENT) return -FI_ENOSYS;
    struct av *av = malloc(sizeof *av);
    if (!av) return -FI_ENOMEM;
    if (attr->type == FI_AV_UNSPEC) attr->type = FI_AV_TABLE;
    *av = (struct av){{{FI_CLASS_AV, context, &base}, &ops}, .domain = (struct domain *)domain};
    domain_count(av->domain, 1);
    *result = &av->public;
    return 0;
}
