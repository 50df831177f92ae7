/* Progress, and what to do with the core when there is none.
 *
 * MPI libraries wait by polling. A poll may also be an MPI_Test amid work, or a glance from a library that is
 * busy with its own shared memory, so a rank that has its core to itself never sleeps. One that shares it,
 * with its daemon perhaps, must. Yielding is cheaper, but gives nothing to a process of another session or
 * cgroup, so it goes on only for as long as it brings answers. */
#include "provider.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    GLANCES = 32, /* polls to a yield, while nothing is expected from the fabric */
    RETRIAL = 64, /* waits after which yielding gets another chance */
    MISSES = 4,   /* yielding has failed that often in a row, before it is given up */
    NAP_COST = 8, /* in polls, which is how `why` counts the processor time that is no work */
    /* Microseconds: */
    TIGHT = 10,         /* between the polls of a program that only waits */
    SPIN = 100,         /* of yielding, before a sleep */
    NAP = 500,          /* the longest sleep */
    REPLY_TIME = 20000, /* after traffic, in which MPICH's one-sided operations may wait for an answer */
    ECHO_TIME = 100000, /* for a daemon that is slow to answer */
    WINDOW = 10000,     /* in which two preemptions show that the core is shared */
    CROWDED = 200000,   /* for which that is then believed */
};

bool progress(struct endpoint *ep) {
    struct idler *idler = &ep->idler;
    int64_t finished = ep->finished;
    bool worked = nf_poll(ep->attachment.library) > 0;
    operation_collect(ep);
    worked |= ep->finished != finished;
    if (worked && idler->phase == YIELDING) idler->misses = 0;
    if (worked) idler->phase = ACTIVE;
    return worked;
}

void progress_wait(struct endpoint *ep, int64_t deadline) {
    int64_t reaped = ep->reaped;
    ep->polls++;
    leave(ep->domain);
    nf_wait(ep->attachment.library, reaped, deadline);
    enter(ep->domain);
    operation_collect(ep);
}

static bool is_crowded(struct idler *idler, int64_t now) {
    struct rusage usage;
    if (now - idler->sampled > WINDOW && !getrusage(RUSAGE_THREAD, &usage)) {
        int64_t windows = (now - idler->sampled) / WINDOW;
        if (usage.ru_nivcsw - idler->preemptions >= 2 + windows / 4) idler->crowded_until = now + CROWDED;
        idler->preemptions = usage.ru_nivcsw;
        idler->sampled = now;
    }
    return now < idler->crowded_until;
}

static void nap(struct attachment *attachment) {
    struct pollfd bell = {.fd = attachment->config.own, .events = POLLIN};
    char rings[512];
    if (nf_listen(attachment->library, true) && ppoll(&bell, 1, &(struct timespec){0, NAP * 1000L}, NULL) > 0)
        (void)!read(bell.fd, rings, sizeof rings);
    nf_listen(attachment->library, false);
}

static enum phase next_phase(struct idler *idler, int64_t now) {
    if (idler->phase == ACTIVE) idler->active = now;
    if (idler->phase == ACTIVE || now - idler->polled > TIGHT) {
        idler->began = now;
        return TESTING;
    }
    if (!is_crowded(idler, now)) return YIELDING;
    if (idler->phase == TESTING && idler->misses >= MISSES && ++idler->misses % RETRIAL) return NAPPING;
    if (idler->phase == NAPPING || now - idler->began < SPIN)
        return idler->phase == NAPPING ? NAPPING : YIELDING;
    idler->misses++;
    return NAPPING;
}

/* Programs count on finding what they have sent to themselves within a few polls, but it goes by the daemon.
 */
static void await_echo(struct endpoint *ep) {
    struct operation *echo = operation_new(ep->domain, NULL, FI_INJECT);
    int64_t finished = ep->finished, deadline = monotonic() + ECHO_TIME;
    ep->looped = false;
    if (!echo) return;
    echo->request = (nf_request){.kind = NF_SYNC};
    operation_start(ep, echo);
    while (ep->finished == finished && monotonic() < deadline) progress_wait(ep, deadline);
}

void progress_idle(struct endpoint *ep) {
    if (ep->looped) {
        await_echo(ep);
        return;
    }
    struct idler *idler = &ep->idler;
    bool expecting = ep->awaited || ep->missed.finished == ep->finished;
    if (++ep->polls % GLANCES && !expecting && idler->phase == GLANCING) return;
    int64_t now = monotonic();
    if (now >= ep->next_look) fault_look(ep, now);
    enum phase phase = idler->phase = next_phase(idler, now);
    if (!expecting && now - idler->active > REPLY_TIME) phase = idler->phase = GLANCING;
    if (phase == NAPPING) ep->polls += NAP_COST;
    if (phase != TESTING) {
        leave(ep->domain);
        if (phase == NAPPING)
            nap(&ep->attachment);
        else if (phase == GLANCING)
            sched_yield();
        else
            nf_spin(ep->attachment.library, now + TIGHT);
        now = monotonic();
        enter(ep->domain);
        progress(ep);
    }
    idler->polled = now;
}
