/* Progress, and whether a program that finds none is waiting or working.
 *
 * MPI libraries wait by polling. But a poll may also be an MPI_Test amid work, which must be nearly free and
 * must not sleep, or a glance from a library that is busy with its own shared memory. The client library
 * decides what to do with the core, once it is told which of these the polls look like. */
#include "provider.h"

enum {
    TRUST = 15, /* waits that are known by their depth, before one must show itself again */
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
    REPLY_TIME = 20000, /* after traffic, in which MPICH's one-sided operations may wait for an answer */
    ECHO_TIME = 100000, /* for a daemon that is slow to answer */
};

/* A program that sends although its polls have brought it nothing was not waiting for them. */
void progress_note_send(struct endpoint *ep) {
    struct idler *idler = &ep->idler;
    if (idler->empty > BURST) idler->working_until = idler->looked + WORKING;
    idler->empty = 0;
}

bool progress(struct endpoint *ep) {
    int64_t finished = ep->finished;
    bool worked = nf_poll(ep->attachment.library) > 0;
    operation_collect(ep);
    worked |= ep->finished != finished;
    if (worked) ep->idler.empty = 0;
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

static enum nf_idleness idleness_of(const struct endpoint *ep, int64_t now) {
    const struct idler *idler = &ep->idler;
    bool works = now < idler->working_until && now - idler->began < PATIENCE;
    if (works || now - idler->looked > TIGHT * idler->stride) return NF_TESTING;
    bool expects = ep->awaited || ep->missed.finished == ep->finished || now - idler->began < REPLY_TIME;
    return expects ? NF_AWAITING : NF_GLANCING;
}

/* Returns whether it slept. */
static bool pause_as(struct endpoint *ep, enum nf_idleness idleness, int64_t now) {
    int64_t began = ep->idler.began;
    leave(ep->domain);
    bool slept = nf_pause(ep->attachment.library, idleness, began, now);
    enter(ep->domain);
    if (slept) ep->polls += NAP_COST;
    progress(ep);
    return slept;
}

/* It takes several polls to tell a wait from a test, and a daemon on this core holds our last message for
 * that long. But the stack is as deep as before when the same call waits again. */
static __attribute__((noinline)) void wait_again(struct endpoint *ep) {
    struct idler *idler = &ep->idler;
    int64_t now = idler->began = monotonic();
    bool answered = now >= idler->working_until && pause_as(ep, NF_AWAITING, now) && !idler->empty;
    idler->trust = answered ? idler->trust - 1 : 0;
}

static __attribute__((noinline)) void look_up(struct endpoint *ep, const void *depth) {
    struct idler *idler = &ep->idler;
    int64_t now = monotonic(), stride = STRIDE;
    if (now >= ep->next_look) fault_look(ep, now);
    if (idler->empty <= FIRST_LOOK) {
        idler->began = now;
    } else if (now - idler->looked <= LOOSE * idler->stride &&
               (idler->empty > BURST || now - idler->began > TIGHT)) {
        enum nf_idleness idleness = idleness_of(ep, now);
        bool slept = pause_as(ep, idleness, now);
        if (!slept) stride = min(2 * idler->stride, idleness == NF_AWAITING ? BURST : LONG_STRIDE);
        if (slept && idleness == NF_AWAITING && !idler->empty) {
            idler->waits_at = depth;
            idler->trust = TRUST;
        }
        now = monotonic();
    } else if (now - idler->began > LONG_WAIT && is_displaced(idler)) {
        pause_as(ep, NF_DISPLACED, now);
        is_displaced(idler); /* that sleep was ours */
        now = monotonic();
    }
    idler->looked = now;
    idler->stride = stride;
    idler->next = idler->empty + stride;
}

void progress_idle(struct endpoint *ep) {
    if (ep->looped) {
        await_echo(ep);
        return;
    }
    struct idler *idler = &ep->idler;
    const void *depth = __builtin_frame_address(0);
    ep->polls++;
    if (!idler->empty++) {
        idler->next = FIRST_LOOK;
        if (idler->trust && idler->posted && depth == idler->waits_at) wait_again(ep);
    } else if (idler->empty >= idler->next) {
        look_up(ep, depth);
    }
}
