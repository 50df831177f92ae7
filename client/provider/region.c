/* Registering and closing memory regions, and checking a peer's access to them. */
#include "region.h"
#include "one_sided.h"
#include "progress.h"
#include "refused.h"

#define ACCESS (EVENTS | FI_RMA | FI_ATOMIC | FI_MSG | FI_TAGGED | FI_COLLECTIVE)

enum refusal region_find(struct domain *domain, const struct request *request, uint64_t access,
                         struct memory_region **result, char **memory) {
    struct keyed *found = table_find(&domain->regions, (int64_t)request->key);
    if (!found) return NO_KEY;
    struct memory_region *region = *result = container_of(found, struct memory_region, key);
    if (access & ~region->access) return NO_RIGHT;
    uint64_t offset = request->address - (domain->basic_regions ? region->start : 0);
    if (offset > region->size || request->size > region->size - offset) return OUT_OF_RANGE;
    /* A region may begin at address 0, as that of a dynamic window does. */
    *memory = (char *)(region->start + offset); // NOLINT(performance-no-int-to-ptr)
    return GRANTED;
}

/* Waits for the region's transfers to end, so that the program may free the memory as soon as this
 * returns. */
static int region_close(struct fid *fid) {
    struct memory_region *region = (struct memory_region *)fid;
    struct domain *domain = lock_domain(region->domain);
    if (region->access) table_remove(&domain->regions, &region->key);
    if (region->transfers) target_abort(domain->port, region, NULL);
    while (region->transfers) progress_wait(domain->port, NF_NEVER);
    if (region->counter) region->counter->bindings--;
    domain->children--;
    unlock_domain(domain);
    free(region);
    return 0;
}

/* A region serves every endpoint of its domain, so binding it to an endpoint changes nothing. */
static int region_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct memory_region *region = (struct memory_region *)fid;
    struct counter *counter = (struct counter *)other;
    if (other->fclass == FI_CLASS_EP) return flags ? -FI_EBADFLAGS : 0;
    if (other->fclass != FI_CLASS_CNTR || region->counter) return -FI_EINVAL;
    if (counter->domain != region->domain) return -FI_EDOMAIN;
    if (flags != FI_REMOTE_WRITE) return -FI_EBADFLAGS;
    lock_domain(region->domain);
    region->counter = counter;
    counter->bindings++;
    unlock_domain(region->domain);
    return 0;
}

/* A region is enabled from the start, and has no pinned pages to refresh. */
static int region_control(struct fid *fid, int command, void *argument) {
    return command == FI_ENABLE || command == FI_REFRESH ? 0 : -FI_ENOSYS;
}

static int register_many(struct fid *fid, const struct iovec *parts, size_t count, uint64_t access,
                         uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **result,
                         void *context) {
    static struct fi_ops base = BASE_CALLS(region_close, region_bind, region_control);
    struct domain *domain = (struct domain *)fid;
    if (flags & ~FI_RMA_EVENT) return -FI_EBADFLAGS;
    struct iovec part = count ? *parts : (struct iovec){0};
    if (count > 1 || offset || access & ~ACCESS || part.iov_len > UINTPTR_MAX - (uintptr_t)part.iov_base)
        return -FI_EINVAL;
    struct memory_region *region = malloc(sizeof *region);
    if (!region) return -FI_ENOMEM;
    lock_domain(domain);
    if (domain->basic_regions) key = ++domain->last_key;
    /* A region without remote access is not entered in the table, so its key may equal another region's. */
    *region = (struct memory_region){{{FI_CLASS_MR, context, &base}, NULL, key},
                                     domain,
                                     .start = (uintptr_t)part.iov_base,
                                     .size = part.iov_len,
                                     .access = access & (FI_REMOTE_READ | FI_REMOTE_WRITE)};
    bool taken = region->access && table_find(&domain->regions, (int64_t)key);
    if (!taken && region->access) table_add(&domain->regions, &region->key, (int64_t)key);
    domain->children += !taken;
    unlock_domain(domain);
    if (taken) {
        free(region);
        return -FI_ENOKEY;
    }
    *result = &region->public;
    return 0;
}

static int register_one(struct fid *domain, const void *buffer, size_t size, uint64_t access, uint64_t offset,
                        uint64_t key, uint64_t flags, struct fid_mr **region, void *context) {
    return register_many(domain, &(struct iovec){(void *)buffer, size}, 1, access, offset, key, flags, region,
                         context);
}

static int register_with_attr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags,
                              struct fid_mr **region) {
    if (attr->auth_key_size) return -FI_EINVAL;
    return register_many(domain, attr->mr_iov, attr->iov_count, attr->access, attr->offset,
                         attr->requested_key, flags, region, attr->context);
}

struct fi_ops_mr REGISTRATION_CALLS = {UP_TO(fi_ops_mr, regattr), register_one, register_many,
                                       .regattr = register_with_attr};
