/* Blocking, either in the provider's own calls or on a descriptor that the program has asked for.
 *
 * That descriptor is an epoll set with two members. An eventfd is readable when the queue or counter has
 * changed. The port's doorbell is readable, after fi_trywait, when there is progress to make. */
#include "wait.h"
#include "port.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* Microseconds. A blocking call wakes this often, to see what other threads have done to its queue or
 * counter. */
enum { LONGEST_WAIT = 10000 };

static int watch(struct wait_object *wait, int fd) {
    struct epoll_event readable = {.events = EPOLLIN};
    return fd < 0 || (epoll_ctl(wait->poller, EPOLL_CTL_ADD, fd, &readable) && errno != EEXIST) ? -errno : 0;
}

int wait_open(struct wait_object *wait, enum fi_wait_obj kind) {
    *wait = (struct wait_object){.poller = -1, .event = -1, .kind = kind};
    if (kind == FI_WAIT_NONE || kind == FI_WAIT_UNSPEC || kind == FI_WAIT_YIELD) return 0;
    if (kind != FI_WAIT_FD) return -FI_ENOSYS;
    if ((wait->poller = epoll_create1(EPOLL_CLOEXEC)) < 0) return -errno;
    int error = watch(wait, wait->event = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (error) wait_close(wait);
    return error;
}

void wait_close(struct wait_object *wait) {
    if (wait->poller >= 0) close(wait->poller);
    if (wait->event >= 0) close(wait->event);
}

int wait_control(struct wait_object *wait, int command, void *argument) {
    if (command == FI_GETWAITOBJ)
        *(enum fi_wait_obj *)argument = wait->kind;
    else if (command == FI_GETWAIT && wait->poller >= 0)
        *(int *)argument = wait->poller;
    else
        return command == FI_GETWAIT ? -FI_ENODATA : -FI_ENOSYS;
    return 0;
}

int wait_attach(struct wait_object *wait, struct port *port) {
    return wait->poller < 0 ? 0 : watch(wait, nf_doorbell(port->library));
}

void wait_signal(struct wait_object *wait) {
    if (wait->event < 0 || wait->signalled) return;
    wait->signalled = true;
    /* Unlike write(), a raw system call is no cancellation point, so no thread is cancelled with the lock
     * held. */
    syscall(SYS_write, wait->event, &(uint64_t){1}, sizeof(uint64_t));
}

void wait_reset(struct wait_object *wait) {
    if (wait->signalled) syscall(SYS_read, wait->event, &(uint64_t){0}, sizeof(uint64_t));
    wait->signalled = false;
}

/* Drains the doorbell, and asks to have it signalled for the next record. Returns false if a record came
 * first. */
static bool arm(struct port *port) {
    char signals[512];
    if (!port) return true;
    syscall(SYS_read, port->attachment.config.own, signals, sizeof signals);
    progress(port);
    int64_t now = monotonic();
    if (now >= port->faults.next_check) fault_check(port, now);
    port->listening = true;
    bool quiet = nf_listen(port->library, true);
    operation_collect(port);
    return quiet;
}

static bool cq_is_quiet(struct cq *cq) {
    bool quiet = arm(lock_domain(cq->domain)->port) && list_empty(&cq->completions) && !cq->interrupted;
    cq->interrupted = false;
    if (quiet) wait_reset(&cq->wait);
    unlock_domain(cq->domain);
    return quiet;
}

static bool counter_is_quiet(struct counter *counter) {
    bool quiet = arm(lock_domain(counter->domain)->port) && counter->value == counter->seen_value &&
                 counter->errors == counter->seen_errors;
    counter->seen_value = counter->value;
    counter->seen_errors = counter->errors;
    wait_reset(&counter->wait);
    unlock_domain(counter->domain);
    return quiet;
}

int wait_try(struct fid_fabric *fabric, struct fid **fids, int count) {
    bool quiet = true;
    for (int i = 0; i < count && quiet; i++) {
        switch (fids[i]->fclass) {
        case FI_CLASS_CQ: quiet = cq_is_quiet((struct cq *)fids[i]); break;
        case FI_CLASS_CNTR: quiet = counter_is_quiet((struct counter *)fids[i]); break;
        case FI_CLASS_EQ: quiet = eq_is_empty(fids[i]); break;
        default: return -FI_EINVAL;
        }
    }
    return quiet ? 0 : -FI_EAGAIN;
}

int64_t deadline_after(int milliseconds) {
    return milliseconds < 0 ? NF_NEVER : monotonic() + milliseconds * INT64_C(1000);
}

bool wait_turn(struct domain *domain, int64_t deadline) {
    struct port *port = domain->port;
    int64_t now = monotonic(), end = min(deadline, now + LONGEST_WAIT);
    if (now >= deadline) return false;
    if (port && port->why.asked) why_note_caller(port);
    if (port && now >= port->faults.next_check) {
        fault_check(port, now);
    } else if (port && !port->failed) {
        progress_wait(port, end);
    } else {
        unlock_domain(domain);
        usleep((useconds_t)(end - now));
        lock_domain(domain);
    }
    return true;
}
