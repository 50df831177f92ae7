/* Objects that callers open whatever the provider, and to which nothing happens here: there are no
 * connections to have events, no remote accesses to count, and no memory that needs registering. */
#include "provider.h"

#include <poll.h>

static struct fi_ops BASE = ONLY_CLOSE(free_object);

static ssize_t eq_read(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size, uint64_t flags) {
    return -FI_EAGAIN;
}
static ssize_t eq_read_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    return -FI_EAGAIN;
}
static ssize_t no_eq_write(struct fid_eq *eq, uint32_t event, const void *buffer, size_t size,
                           uint64_t flags) {
    return -FI_ENOSYS;
}

static ssize_t eq_wait(struct fid_eq *eq, uint32_t *event, void *buffer, size_t size, int timeout,
                       uint64_t flags) {
    poll(NULL, 0, timeout);
    return -FI_EAGAIN;
}

static const char *eq_explain(struct fid_eq *eq, int error, const void *data, char *buffer, size_t size) {
    return "no error";
}

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context) {
    static struct fi_ops_eq ops = {sizeof ops, eq_read, eq_read_error, no_eq_write, eq_wait, eq_explain};
    if (!(*eq = malloc(sizeof **eq))) return -FI_ENOMEM;
    **eq = (struct fid_eq){{FI_CLASS_EQ, context, &BASE}, &ops};
    return 0;
}

static uint64_t counter_read(struct fid_cntr *counter) { return 0; }
static int counter_change(struct fid_cntr *counter, uint64_t value) { return value ? -FI_ENOSYS : 0; }
static int counter_wait(struct fid_cntr *counter, uint64_t threshold, int timeout) {
    return threshold ? -FI_ENOSYS : 0;
}

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **counter,
                 void *context) {
    static struct fi_ops_cntr ops = {sizeof ops,     counter_read, counter_read,   counter_change,
                                     counter_change, counter_wait, counter_change, counter_change};
    if (!(*counter = malloc(sizeof **counter))) return -FI_ENOMEM;
    **counter = (struct fid_cntr){{FI_CLASS_CNTR, context, &BASE}, &ops};
    return 0;
}

static int open_region(uint64_t key, struct fid_mr **region, void *context) {
    if (!(*region = malloc(sizeof **region))) return -FI_ENOMEM;
    **region = (struct fid_mr){{FI_CLASS_MR, context, &BASE}, NULL, key};
    return 0;
}

static int register_one(struct fid *domain, const void *buffer, size_t size, uint64_t access, uint64_t offset,
                        uint64_t key, uint64_t flags, struct fid_mr **region, void *context) {
    return open_region(key, region, context);
}

static int register_many(struct fid *domain, const struct iovec *parts, size_t count, uint64_t access,
                         uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **region,
                         void *context) {
    return open_region(key, region, context);
}

static int register_as(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags,
                       struct fid_mr **region) {
    return open_region(attr->requested_key, region, attr->context);
}

struct fi_ops_mr REGISTRATION = {sizeof REGISTRATION, register_one, register_many, register_as};
