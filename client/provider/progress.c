/* Progress, and whether a program that finds none is waiting or working.
 *
 * MPI libraries wait by polling. But a poll may also be an MPI_Test amid work, which must be nearly free and
 * must not sleep, or a glance from a library that is busy with its own shared memory. The client library
 * decides what to do with the core, once it is told which of these the polls look like. */
#include "provider.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum {
    TRUST = 15, /* waits that are known by their depth, before one must show itself again */
    THRONG = 6, /* runnable threads for each core of the machine */
    /* Polls: */
    FIRST_LOOK = 3,   /* a library that drains its queue polls once in vain after each completion */
    STRIDE = 4,       /* between looks at the clock */
    LONG_STRIDE = 32, /* what that grows to, unless the program waits for us */
    BURST = 8,        /* that may be tests of several requests, one after the other */
    NAP_COST = 8,     /* which is how `why` counts the processor time that is no work */
    /* Microseconds: */
    TIGHT = 3,  /* between the polls of a program that only waits, and whose library may yield after each */
    LOOSE = 10, /* between those of one that surely works */
    YIELD_COST = 20,  /* more than a poll takes, with a switch to another process and back */
    LONG_WAIT = 4000, /* after which polls that are far apart are looked into */
    WORKING = 10000,  /* for which a program is believed to work between tight polls, once it has shown so */
    PATIENCE = 1000,  /* of tight polls in vain, after which even that program waits */
    REPLY_TIME = 20000, /* after traffic, in which a target may be sent its next one-sided operation */
    RECOUNT = 100000,   /* between counts of the runnable threads */
    THRONG_MEMORY = 60000000,
    ECHO_TIME = 100000, /* for a daemon that is slow to answer */
};

/* A program that sends although its polls have brought it nothing was not waiting for them. */
void progress_note_send(struct port *port) {
    struct idler *idler = &port->idler;
    if (idler->empty > BURST) idler->working_until = idler->looked + WORKING;
    idler->empty = 0;
}

/* The port stays until its guests have the lock again. */
static void step_out(struct port *port) {
    port->guests++;
    leave(port->domain);
}

static void step_in(struct port *port) {
    enter(port->domain);
    port->guests--;
}

bool progress(struct port *port) {
    int64_t finished = port->finished;
    if (port->listening) nf_listen(port->library, port->listening = false);
    /* The first poll after an operation has started is likely to wait for it. */
    bool worked = operation_poll(port, port->idler.posted && !port->idler.empty);
    worked |= port->finished != finished;
    if (worked) port->idler.empty = 0;
    return worked;
}

void progress_wait(struct port *port, int64_t deadline) {
    int64_t reaped = port->reaped;
    port->polls++;
    step_out(port);
    nf_wait(port->library, reaped, deadline);
    step_in(port);
    operation_collect(port);
}

static void echoed(struct port *port, struct operation *echo) {
    port->echoing = false;
    operation_free(port, echo);
}

/* Programs count on finding what they have sent to themselves within a few polls, but it goes by the daemon.
 */
static __attribute__((noinline)) void await_echo(struct port *port) {
    struct operation *echo = operation_own(port, echoed);
    int64_t finished = port->finished, deadline = monotonic() + ECHO_TIME;
    port->looped = false;
    if (!echo) return;
    port->echoing = true;
    echo->request = (nf_request){.kind = NF_SYNC};
    operation_start(port, echo);
    while (port->echoing && port->finished == finished && monotonic() < deadline)
        progress_wait(port, deadline);
    port->finished++; /* a peek that has missed may hit now */
}

/* Polls also come far apart if the library yields after each, as MPICH does, on a core with many ranks. Then
 * this thread has been preempted, has not slept, and has used hardly any time. */
static bool is_displaced(struct idler *idler) {
    struct usage was = idler->usage, *now = &idler->usage;
    int64_t polls = idler->empty - idler->used_at;
    *now = usage_of_thread();
    idler->used_at = idler->empty;
    return polls > 0 && now->sleeps == was.sleeps && now->preemptions > was.preemptions &&
           now->time - was.time < YIELD_COST * polls;
}

/* Where the kernel will not say, it is taken to be very many. */
static long runnable_per_core(void) {
    char line[128], *slash = NULL;
    FILE *load = fopen("/proc/loadavg", "re"); /* three averages, and then "runnable/all" */
    if (load && fgets(line, sizeof line, load)) slash = strchr(line, '/');
    if (load) (void)fclose(load);
    if (!slash) return LONG_MAX;
    *slash = 0;
    const char *runnable = strrchr(line, ' ');
    return runnable ? strtol(runnable, NULL, 10) / sysconf(_SC_NPROCESSORS_ONLN) : LONG_MAX;
}

/* So many ranks that yield to each other would starve the daemon, and must sleep. A few must not: their
 * library may be passing messages through its shared memory, which we neither see nor are woken by. Those
 * that sleep are not counted, so a throng is remembered for a while. */
static bool is_thronged(struct idler *idler, int64_t now) {
    if (now - idler->counted > RECOUNT) {
        idler->counted = now;
        if (runnable_per_core() > THRONG) idler->thronged_until = now + THRONG_MEMORY;
    }
    return now < idler->thronged_until;
}

static enum nf_idleness idleness_of(const struct port *port, int64_t now) {
    const struct idler *idler = &port->idler;
    bool works = now < idler->working_until && now - idler->began < PATIENCE;
    if (works || now - idler->looked > TIGHT * idler->stride) return NF_TESTING;
    bool expects =
        port->awaited || port->missed.finished == port->finished || now - idler->began < REPLY_TIME;
    return expects ? NF_AWAITING : NF_GLANCING;
}

/* Returns whether it slept. */
static bool pause_as(struct port *port, enum nf_idleness idleness, int64_t now) {
    int64_t began = port->idler.began;
    step_out(port);
    bool slept = nf_pause(port->library, idleness, began, now);
    step_in(port);
    if (slept) port->polls += NAP_COST;
    progress(port);
    return slept;
}

/* It takes several polls to tell a wait from a test, and a daemon on this core holds our last message for
 * that long. But the stack is as deep as before when the same call waits again. */
static __attribute__((noinline)) void wait_again(struct port *port) {
    struct idler *idler = &port->idler;
    int64_t now = idler->began = monotonic();
    bool answered = now >= idler->working_until && pause_as(port, NF_AWAITING, now) && !idler->empty;
    idler->trust = answered ? idler->trust - 1 : 0;
}

static __attribute__((noinline)) void look_up(struct port *port, const void *depth) {
    struct idler *idler = &port->idler;
    if (port->asked) note_caller(port);
    int64_t now = monotonic(), stride = STRIDE;
    if (now >= port->next_look) fault_look(port, now);
    if (idler->empty <= FIRST_LOOK) {
        idler->began = now;
    } else if (now - idler->looked <= LOOSE * idler->stride &&
               (idler->empty > BURST || now - idler->began > TIGHT)) {
        enum nf_idleness idleness = idleness_of(port, now);
        bool slept = pause_as(port, idleness, now);
        if (!slept) stride = min(2 * idler->stride, idleness == NF_AWAITING ? BURST : LONG_STRIDE);
        if (slept && idleness == NF_AWAITING && !idler->empty) {
            idler->waits_at = depth;
            idler->trust = TRUST;
        }
        now = monotonic();
    } else if (now - idler->began > LONG_WAIT && is_displaced(idler) && is_thronged(idler, now)) {
        pause_as(port, NF_DISPLACED, now);
        is_displaced(idler); /* that sleep was ours */
        now = monotonic();
    }
    idler->looked = now;
    idler->stride = stride;
    idler->next = idler->empty + stride;
}

void progress_poll(struct port *port) {
    if (progress(port)) return;
    if (port->looped) {
        await_echo(port);
        return;
    }
    struct idler *idler = &port->idler;
    const void *depth = __builtin_frame_address(0);
    port->polls++;
    if (!idler->empty++) {
        idler->next = FIRST_LOOK;
        if (idler->trust && idler->posted && depth == idler->waits_at) wait_again(port);
    } else if (idler->empty >= idler->next) {
        look_up(port, depth);
    }
}
