/* The event queue. The provider has no connections and so no events: the queue holds only what the program
 * writes. */
#include "base/spin.h"
#include "completion.h"
#include "refused.h"

struct eq {
    struct fid_eq public;
    pthread_mutex_t mutex;
    pthread_cond_t written;
    struct link events;
    struct wait_object wait;
};

struct event {
    struct link link;
    uint32_t kind;
    size_t size;
    char bytes[];
};

static ssize_t eq_wait(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t room, int timeout,
                       uint64_t flags) {
    struct eq *eq = (struct eq *)fid;
    int64_t deadline = deadline_after(timeout);
    struct timespec end = {deadline / 1000000, deadline % 1000000 * 1000};
    pthread_mutex_lock(&eq->mutex);
    while (list_empty(&eq->events) && timeout && !pthread_cond_timedwait(&eq->written, &eq->mutex, &end))
        continue;
    struct event *event = list_empty(&eq->events) ? NULL : container_of(eq->events.next, struct event, link);
    ssize_t size = !event ? -FI_EAGAIN : event->size > room ? -FI_ETOOSMALL : (ssize_t)event->size;
    if (size >= 0) {
        *kind = event->kind;
        memcpy(buffer, event->bytes, event->size);
    }
    if (size >= 0 && !(flags & FI_PEEK)) {
        list_remove(&event->link);
        free(event);
        if (list_empty(&eq->events)) wait_reset(&eq->wait);
    }
    pthread_mutex_unlock(&eq->mutex);
    return size;
}

static ssize_t eq_read(struct fid_eq *eq, uint32_t *kind, void *buffer, size_t room, uint64_t flags) {
    return eq_wait(eq, kind, buffer, room, 0, flags);
}

static ssize_t eq_write(struct fid_eq *fid, uint32_t kind, const void *buffer, size_t size, uint64_t flags) {
    struct eq *eq = (struct eq *)fid;
    if (flags) return -FI_EBADFLAGS;
    struct event *event = malloc(sizeof *event + size);
    if (!event) return -FI_ENOMEM;
    *event = (struct event){.kind = kind, .size = size};
    memcpy(event->bytes, buffer, size);
    pthread_mutex_lock(&eq->mutex);
    list_insert(&eq->events, &event->link);
    wait_signal(&eq->wait);
    pthread_cond_broadcast(&eq->written);
    pthread_mutex_unlock(&eq->mutex);
    return (ssize_t)size;
}

bool eq_is_empty(struct fid *fid) {
    struct eq *eq = (struct eq *)fid;
    pthread_mutex_lock(&eq->mutex);
    bool empty = list_empty(&eq->events);
    pthread_mutex_unlock(&eq->mutex);
    return empty;
}

static ssize_t eq_read_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    return -FI_EAGAIN;
}

static const char *eq_explain(struct fid_eq *eq, int error, const void *data, char *buffer, size_t size) {
    return error_text(strerror(error), buffer, size); // NOLINT(*-mt-unsafe)
}

static int eq_control(struct fid *fid, int command, void *argument) {
    return wait_control(&((struct eq *)fid)->wait, command, argument);
}

static int eq_close(struct fid *fid) {
    struct eq *eq = (struct eq *)fid;
    for (struct link *link = eq->events.next, *next; link != &eq->events; link = next) {
        next = link->next;
        free(container_of(link, struct event, link));
    }
    wait_close(&eq->wait);
    pthread_cond_destroy(&eq->written);
    free(eq);
    return 0;
}

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **result, void *context) {
    static struct fi_ops base = BASE_CALLS(eq_close, no_bind, eq_control);
    static struct fi_ops_eq ops = {
        UP_TO(fi_ops_eq, strerror), eq_read, eq_read_error, eq_write, eq_wait, eq_explain};
    struct eq *eq = malloc(sizeof *eq);
    if (!eq) return -FI_ENOMEM;
    *eq = (struct eq){{{FI_CLASS_EQ, context, &base}, &ops}, .mutex = PTHREAD_MUTEX_INITIALIZER};
    int error = wait_open(&eq->wait, attr->wait_obj);
    if (error) {
        free(eq);
        return error;
    }
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&eq->written, &clock);
    list_init(&eq->events);
    *result = &eq->public;
    return 0;
}
