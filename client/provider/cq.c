/* The completion queue. Reading an empty queue makes progress. */
#include "completion.h"
#include "port.h"
#include "refused.h"

#include <stdio.h>

static struct operation *oldest(struct cq *cq) {
    return list_empty(&cq->completions) ? NULL : operation_of(cq->completions.next);
}

static void discard(struct cq *cq, struct operation *op) {
    list_remove(&op->link);
    list_insert(&cq->domain->spare, &op->link);
}

/* Takes completions up to the first error. Each narrower entry format is a prefix of the tagged format. */
static inline ssize_t take(struct cq *cq, char *entries, size_t room) {
    size_t count = 0;
    struct operation *op;
    for (; (op = oldest(cq)) && !op->error && count < room; count++) {
        if (cq->entry_size == sizeof op->entry)
            memcpy(entries + count * sizeof op->entry, &op->entry, sizeof op->entry);
        else
            memcpy(entries + count * cq->entry_size, &op->entry, cq->entry_size);
        discard(cq, op);
    }
    if (!op && cq->wait.signalled) wait_reset(&cq->wait);
    if (count && cq->domain->port) cq->domain->port->history.posted = false;
    return count ? (ssize_t)count : !op ? -FI_EAGAIN : op->error ? -FI_EAVAIL : 0;
}

static ssize_t cq_read(struct fid_cq *fid, void *entries, size_t room) {
    struct cq *cq = (struct cq *)fid;
    struct port *port = lock_domain(cq->domain)->port;
    if (port && !oldest(cq)) progress_poll(port);
    ssize_t count = take(cq, entries, room);
    unlock_domain(cq->domain);
    return count;
}

static ssize_t cq_wait(struct fid_cq *fid, void *entries, size_t room, const void *condition, int timeout) {
    struct cq *cq = (struct cq *)fid;
    int64_t deadline = deadline_after(timeout);
    struct port *port = lock_domain(cq->domain)->port;
    if (port) progress(port);
    while (!oldest(cq) && !cq->interrupted && wait_turn(cq->domain, deadline)) continue;
    if (!oldest(cq)) cq->interrupted = false;
    ssize_t count = take(cq, entries, room);
    unlock_domain(cq->domain);
    return count;
}

static int cq_signal(struct fid_cq *fid) {
    struct cq *cq = (struct cq *)fid;
    lock_domain(cq->domain);
    cq->interrupted = true;
    wait_signal(&cq->wait);
    unlock_domain(cq->domain);
    return 0;
}

/* FI_SOURCE is not offered. */
static ssize_t without_sources(ssize_t count, fi_addr_t *sources) {
    for (ssize_t i = 0; sources && i < count; i++) sources[i] = FI_ADDR_NOTAVAIL;
    return count;
}

static ssize_t cq_read_from(struct fid_cq *cq, void *entries, size_t room, fi_addr_t *sources) {
    return without_sources(cq_read(cq, entries, room), sources);
}

static ssize_t cq_wait_from(struct fid_cq *cq, void *entries, size_t room, fi_addr_t *sources,
                            const void *condition, int timeout) {
    return without_sources(cq_wait(cq, entries, room, condition, timeout), sources);
}

/* Copies the cause to the caller's buffer if there is one, and otherwise to the queue's own. MPICH 3 and its
 * derivatives leave `err_data` and `err_data_size` uninitialized, so under MPICH they are not trusted. */
static void give_cause(struct cq *cq, const char *cause, struct fi_cq_err_entry *entry) {
    bool has_room = cq->domain->library != MPICH && entry->err_data_size && entry->err_data;
    if (!cause) { /* a peek that missed, say. libfabric's own tests pass no valid buffer for those */
        entry->err_data = NULL;
        if (has_room) entry->err_data_size = 0;
        return;
    }
    size_t room = has_room ? entry->err_data_size : sizeof cq->cause, length = strlen(cause);
    char *text = has_room ? entry->err_data : cq->cause;
    if (length >= room) length = room - 1;
    if (length) memcpy(text, cause, length);
    text[length] = 0;
    entry->err_data = text;
    if (has_room) entry->err_data_size = length + 1;
}

/* Fills the entry field by field, since the caller's structure may be from an older libfabric, and
 * shorter. */
static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = (struct cq *)fid;
    lock_domain(cq->domain);
    struct operation *op = oldest(cq);
    bool failed = op && op->error;
    if (failed) {
        memcpy(entry, &op->entry, sizeof op->entry);
        entry->olen = op->overflow;
        entry->err = entry->prov_errno = op->error;
        give_cause(cq, op->cause, entry);
        discard(cq, op);
    }
    unlock_domain(cq->domain);
    return failed ? 1 : -FI_EAGAIN;
}

const char *error_text(const char *text, char *buffer, size_t size) {
    if (buffer) (void)snprintf(buffer, size, "%s", text);
    return text;
}

static const char *cq_explain(struct fid_cq *cq, int error, const void *cause, char *buffer, size_t size) {
    const char *text = cause && *(const char *)cause ? cause
                       : error == FI_ETRUNC          ? "the message does not fit the buffer"
                                                     : strerror(error); // NOLINT(*-mt-unsafe)
    return error_text(text, buffer, size);
}

static int cq_control(struct fid *fid, int command, void *argument) {
    return wait_control(&((struct cq *)fid)->wait, command, argument);
}

static int cq_close(struct fid *fid) {
    struct cq *cq = (struct cq *)fid;
    int error = domain_release(lock_domain(cq->domain), &cq->bindings);
    while (!error && oldest(cq)) discard(cq, oldest(cq));
    unlock_domain(cq->domain);
    if (error) return error;
    wait_close(&cq->wait);
    free(cq);
    return 0;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **result, void *context) {
    static struct fi_ops base = BASE_CALLS(cq_close, no_bind, cq_control);
    static struct fi_ops_cq ops = {UP_TO(fi_ops_cq, strerror),
                                   cq_read,
                                   cq_read_from,
                                   cq_read_error,
                                   cq_wait,
                                   cq_wait_from,
                                   cq_signal,
                                   cq_explain};
    static const size_t SIZES[] = {[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                   [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                   [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                   [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};
    if (attr->format > FI_CQ_FORMAT_TAGGED) return -FI_ENOSYS;
    if (attr->flags & ~FI_AFFINITY) return -FI_EBADFLAGS;
    struct cq *cq = malloc(sizeof *cq);
    if (!cq) return -FI_ENOMEM;
    *cq = (struct cq){{{FI_CLASS_CQ, context, &base}, &ops},
                      (struct domain *)domain,
                      .entry_size = SIZES[attr->format ? attr->format : FI_CQ_FORMAT_CONTEXT]};
    int error = wait_open(&cq->wait, attr->wait_obj);
    if (error) {
        free(cq);
        return error;
    }
    list_init(&cq->completions);
    domain_count(cq->domain, 1);
    *result = &cq->public;
    return 0;
}
