/* The completion queue. Reading it is what drives the endpoint. */
#include "provider.h"

#include <stdio.h>

enum { LONGEST_WAIT = 10000 }; /* between looks at what other threads have done, in a blocking read */

static struct operation *oldest(struct cq *cq) {
    return list_empty(&cq->completions) ? NULL : operation_of(cq->completions.next);
}

/* The narrower formats are prefixes of the tagged one. */
static ssize_t take(struct cq *cq, char *entries, size_t room) {
    size_t count = 0;
    struct operation *op;
    while ((op = oldest(cq)) && !op->error && count < room) {
        memcpy(entries + count++ * cq->entry_size, &op->entry, cq->entry_size);
        operation_free(cq->domain, op);
    }
    if (count || op) return count || !op->error ? (ssize_t)count : -FI_EAVAIL;
    struct endpoint *ep = cq->domain->endpoint;
    return ep && ep->fault ? fault_take(ep) : -FI_EAGAIN;
}

static ssize_t cq_read(struct fid_cq *fid, void *entries, size_t room) {
    struct cq *cq = (struct cq *)fid;
    struct endpoint *ep = enter(cq->domain)->endpoint;
    if (ep && !oldest(cq) && !progress(ep)) progress_idle(ep);
    ssize_t count = take(cq, entries, room);
    if (ep && count > 0) ep->idler.posted = false;
    leave(cq->domain);
    return count;
}

static ssize_t cq_wait(struct fid_cq *fid, void *entries, size_t room, const void *condition, int timeout) {
    struct cq *cq = (struct cq *)fid;
    int64_t now = monotonic(), deadline = timeout < 0 ? NF_NEVER : now + timeout * INT64_C(1000);
    struct endpoint *ep = enter(cq->domain)->endpoint;
    if (ep) progress(ep);
    for (; ep && !oldest(cq) && now < deadline; now = monotonic()) {
        if (now >= ep->next_look) fault_look(ep, now);
        if (ep->fault || oldest(cq) || atomic_exchange(&cq->signalled, false)) break;
        progress_wait(ep, deadline < now + LONGEST_WAIT ? deadline : now + LONGEST_WAIT);
    }
    ssize_t count = take(cq, entries, room);
    leave(cq->domain);
    return count;
}

static int cq_signal(struct fid_cq *fid) {
    ((struct cq *)fid)->signalled = true;
    return 0;
}

/* FI_SOURCE is not offered. */
static ssize_t without_sources(ssize_t count, fi_addr_t *sources) {
    for (ssize_t i = 0; i < count; i++) sources[i] = FI_ADDR_NOTAVAIL;
    return count;
}

static ssize_t cq_read_from(struct fid_cq *cq, void *entries, size_t room, fi_addr_t *sources) {
    return without_sources(cq_read(cq, entries, room), sources);
}

static ssize_t cq_wait_from(struct fid_cq *cq, void *entries, size_t room, fi_addr_t *sources,
                            const void *condition, int timeout) {
    return without_sources(cq_wait(cq, entries, room, condition, timeout), sources);
}

/* Callers often leave `err_data` and its size unset, so the cause is not copied there, but pointed to. Field
 * by field, since the caller's structure may be older and shorter than ours. */
static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = (struct cq *)fid;
    enter(cq->domain);
    struct operation *op = oldest(cq);
    bool failed = op && op->error;
    if (failed) {
        memcpy(entry, &op->entry, sizeof op->entry);
        entry->olen = op->overflow;
        entry->err = entry->prov_errno = op->error;
        entry->err_data = (void *)op->cause;
        operation_free(cq->domain, op);
    }
    leave(cq->domain);
    return failed ? 1 : -FI_EAGAIN;
}

static const char *cq_explain(struct fid_cq *cq, int error, const void *cause, char *buffer, size_t size) {
    const char *text = cause                ? cause
                       : error == FI_ETRUNC ? "the message does not fit the buffer"
                                            : strerror(error); // NOLINT(*-mt-unsafe)
    if (buffer) (void)snprintf(buffer, size, "%s", text);
    return text;
}

static int cq_close(struct fid *fid) {
    struct cq *cq = (struct cq *)fid;
    struct endpoint *ep = cq->domain->endpoint;
    if (ep && (ep->transmit.cq == cq || ep->receive.cq == cq)) return -FI_EBUSY;
    enter(cq->domain)->children--;
    while (oldest(cq)) operation_free(cq->domain, oldest(cq));
    leave(cq->domain);
    return free_object(fid);
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **result, void *context) {
    static struct fi_ops base = ONLY_CLOSE(cq_close);
    static struct fi_ops_cq ops = {sizeof ops, cq_read,      cq_read_from, cq_read_error,
                                   cq_wait,    cq_wait_from, cq_signal,    cq_explain};
    static const size_t SIZES[] = {[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
                                   [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                   [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                   [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                   [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};
    bool has_wait_object =
        attr->wait_obj != FI_WAIT_NONE && attr->wait_obj != FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_YIELD;
    if (attr->format > FI_CQ_FORMAT_TAGGED || has_wait_object) return -FI_ENOSYS;
    struct cq *cq = malloc(sizeof *cq);
    if (!cq) return -FI_ENOMEM;
    *cq = (struct cq){
        {{FI_CLASS_CQ, context, &base}, &ops}, (struct domain *)domain, .entry_size = SIZES[attr->format]};
    list_init(&cq->completions);
    domain_count(cq->domain, 1);
    *result = &cq->public;
    return 0;
}
