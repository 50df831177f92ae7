/* Counters of completions. Reading a counter makes progress, as reading a completion queue does. */
#include "completion.h"
#include "port.h"
#include "refused.h"

static struct counter *locked(struct fid_cntr *fid) {
    struct counter *counter = (struct counter *)fid;
    lock_domain(counter->domain);
    return counter;
}

void counter_count(struct counter *counter, int error) {
    ++*(error ? &counter->errors : &counter->value);
    if (counter->wait.event >= 0) wait_signal(&counter->wait);
}

static uint64_t read_word(struct counter *counter, const uint64_t *word, uint64_t *seen) {
    struct port *port = counter->domain->port;
    if (port && *word == *seen) progress_poll(port);
    uint64_t value = *seen = *word;
    unlock_domain(counter->domain);
    return value;
}

static uint64_t read_value(struct fid_cntr *fid) {
    struct counter *counter = locked(fid);
    return read_word(counter, &counter->value, &counter->seen_value);
}

static uint64_t read_errors(struct fid_cntr *fid) {
    struct counter *counter = locked(fid);
    return read_word(counter, &counter->errors, &counter->seen_errors);
}

static int changed(struct counter *counter) {
    wait_signal(&counter->wait);
    unlock_domain(counter->domain);
    return 0;
}

static int add_value(struct fid_cntr *fid, uint64_t value) {
    locked(fid)->value += value;
    return changed((struct counter *)fid);
}

static int set_value(struct fid_cntr *fid, uint64_t value) {
    locked(fid)->value = value;
    return changed((struct counter *)fid);
}

static int add_errors(struct fid_cntr *fid, uint64_t value) {
    locked(fid)->errors += value;
    return changed((struct counter *)fid);
}

static int set_errors(struct fid_cntr *fid, uint64_t value) {
    struct counter *counter = locked(fid);
    counter->errors = value;
    if (!value) counter->seen_errors = 0; /* a reset is no new error */
    return changed(counter);
}

/* An unread error from before the call also ends the wait, since the threshold might never be reached. */
static int counter_wait(struct fid_cntr *fid, uint64_t threshold, int timeout) {
    int64_t deadline = deadline_after(timeout);
    struct counter *counter = locked(fid);
    if (counter->domain->port && counter->value < threshold) progress(counter->domain->port);
    while (counter->value < threshold && counter->errors == counter->seen_errors &&
           wait_turn(counter->domain, deadline))
        continue;
    int error = counter->value >= threshold               ? 0
                : counter->errors != counter->seen_errors ? -FI_EAVAIL
                                                          : -FI_ETIMEDOUT;
    counter->seen_value = counter->value;
    if (error) counter->seen_errors = counter->errors;
    unlock_domain(counter->domain);
    return error;
}

static int counter_control(struct fid *fid, int command, void *argument) {
    return wait_control(&((struct counter *)fid)->wait, command, argument);
}

static int counter_close(struct fid *fid) {
    struct counter *counter = (struct counter *)fid;
    int error = domain_release(lock_domain(counter->domain), &counter->bindings);
    unlock_domain(counter->domain);
    if (error) return error;
    wait_close(&counter->wait);
    free(counter);
    return 0;
}

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **result,
                 void *context) {
    static struct fi_ops base = BASE_CALLS(counter_close, no_bind, counter_control);
    static struct fi_ops_cntr ops = {UP_TO(fi_ops_cntr, seterr),
                                     read_value,
                                     read_errors,
                                     add_value,
                                     set_value,
                                     counter_wait,
                                     add_errors,
                                     set_errors};
    if (attr->events != FI_CNTR_EVENTS_COMP) return -FI_ENOSYS;
    if (attr->flags) return -FI_EBADFLAGS;
    struct counter *counter = malloc(sizeof *counter);
    if (!counter) return -FI_ENOMEM;
    *counter = (struct counter){{{FI_CLASS_CNTR, context, &base}, &ops}, .domain = (struct domain *)domain};
    int error = wait_open(&counter->wait, attr->wait_obj);
    if (error) {
        free(counter);
        return error;
    }
    domain_count(counter->domain, 1);
    *result = &counter->public;
    return 0;
}
