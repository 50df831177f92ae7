/* Progress, and whether a program that finds none is waiting or working.
 *
 * MPI libraries wait by polling. But a poll may also be an MPI_Test amid work, which must be nearly free and
 * must not sleep, or a glance from a library that is busy with its own shared memory. The client library
 * decides what to do with the core, once it is told which of these the polls look like. */
#include "progress.h"
#include "port.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum {
    TRUSTED_WAITS = 15, /* waits that are known by their depth, before one must show itself again */
    OVERSUBSCRIBED = 6, /* runnable threads for each core of the machine */
    /* Polls: */
    FIRST_SAMPLE = 3, /* a library that drains its queue polls once in vain after each completion */
    STRIDE = 4,       /* between looks at the clock */
    LONG_STRIDE = 32, /* what that grows to, unless the program waits for us */
    BURST = 8,        /* that may be tests of several requests, one after the other */
    SLEEP_COST = 8,   /* which is how `why` counts the processor time that is no work */
    /* Microseconds: */
    TIGHT_GAP =
        3, /* between the polls of a program that only waits, and whose library may yield after each */
    LOOSE_GAP = 10,   /* between those of one that surely works */
    YIELD_COST = 20,  /* more than a poll takes, with a switch to another process and back */
    LONG_WAIT = 4000, /* after which polls that are far apart are looked into */
    WORKING_TIME =
        10000, /* for which a program is believed to work between tight polls, once it has shown so */
    LONGEST_TEST = 1000,    /* of tight polls in vain, after which even that program waits */
    REPLY_TIME = 20000,     /* after traffic, in which a target may be sent its next one-sided operation */
    LOAD_INTERVAL = 100000, /* between counts of the runnable threads */
    OVERSUBSCRIBED_TIME = 60000000,
    ECHO_TIME = 100000, /* for a daemon that is slow to answer */
};

/* A program that sends although its polls have brought it nothing was not waiting for them. */
void progress_note_send(struct port *port) {
    struct poll_history *history = &port->history;
    if (history->empty_polls > BURST) history->working_until = history->sampled_at + WORKING_TIME;
    history->empty_polls = 0;
}

/* The port stays until its guests have the lock again. */
static void unlock_to_block(struct port *port) {
    port->unlocked_users++;
    unlock_domain(port->domain);
}

static void relock(struct port *port) {
    lock_domain(port->domain);
    port->unlocked_users--;
}

bool progress(struct port *port) {
    int64_t finished = port->finished;
    if (port->listening) nf_listen(port->library, port->listening = false);
    /* The first poll after an operation has started is likely to wait for it. */
    bool worked = operation_poll(port, port->history.posted && !port->history.empty_polls);
    worked |= port->finished != finished;
    if (worked) port->history.empty_polls = 0;
    return worked;
}

void progress_wait(struct port *port, int64_t deadline) {
    int64_t reaped = port->reaped;
    port->polls++;
    unlock_to_block(port);
    nf_wait(port->library, reaped, deadline);
    relock(port);
    operation_collect(port);
}

static void echoed(struct port *port, struct operation *echo) {
    port->awaiting_echo = false;
    operation_free(port, echo);
}

/* Programs count on finding what they have sent to themselves within a few polls, but it goes by the daemon.
 */
static __attribute__((noinline)) void await_echo(struct port *port) {
    struct operation *echo = operation_own(port, echoed);
    int64_t finished = port->finished, deadline = monotonic() + ECHO_TIME;
    port->sent_to_self = false;
    if (!echo) return;
    port->awaiting_echo = true;
    echo->request = (nf_request){.kind = NF_SYNC};
    operation_start(port, echo);
    while (port->awaiting_echo && port->finished == finished && monotonic() < deadline)
        progress_wait(port, deadline);
    port->finished++; /* a peek that has missed may hit now */
}

/* Polls also come far apart if the library yields after each, as MPICH does, on a core with many ranks. Then
 * this thread has been preempted, has not slept, and has used hardly any time. */
static bool is_displaced(struct poll_history *history) {
    struct usage was = history->usage, *now = &history->usage;
    int64_t polls = history->empty_polls - history->usage_polls;
    *now = usage_of_thread();
    history->usage_polls = history->empty_polls;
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
static bool is_oversubscribed(struct poll_history *history, int64_t now) {
    if (now - history->load_read_at > LOAD_INTERVAL) {
        history->load_read_at = now;
        if (runnable_per_core() > OVERSUBSCRIBED) history->oversubscribed_until = now + OVERSUBSCRIBED_TIME;
    }
    return now < history->oversubscribed_until;
}

static enum nf_idleness idleness_of(const struct port *port, int64_t now) {
    const struct poll_history *history = &port->history;
    bool works = now < history->working_until && now - history->idle_since < LONGEST_TEST;
    if (works || now - history->sampled_at > TIGHT_GAP * history->stride) return NF_TESTING;
    bool expects = port->awaited || has_missed_peek(port) || now - history->idle_since < REPLY_TIME;
    return expects ? NF_AWAITING : NF_GLANCING;
}

/* Returns whether it slept. */
static bool pause_as(struct port *port, enum nf_idleness idleness, int64_t now) {
    int64_t idle_since = port->history.idle_since;
    unlock_to_block(port);
    bool slept = nf_pause(port->library, idleness, idle_since, now);
    relock(port);
    if (slept) port->polls += SLEEP_COST;
    progress(port);
    return slept;
}

/* It takes several polls to tell a wait from a test, and a daemon on this core holds our last message for
 * that long. But the stack is as deep as before when the same call waits again. */
static __attribute__((noinline)) void wait_at_once(struct port *port) {
    struct poll_history *history = &port->history;
    int64_t now = history->idle_since = monotonic();
    bool answered =
        now >= history->working_until && pause_as(port, NF_AWAITING, now) && !history->empty_polls;
    history->trusted_waits = answered ? history->trusted_waits - 1 : 0;
}

static __attribute__((noinline)) void sample(struct port *port, const void *frame) {
    struct poll_history *history = &port->history;
    if (port->why.asked) why_note_caller(port);
    int64_t now = monotonic(), stride = STRIDE;
    if (now >= port->faults.next_check) fault_check(port, now);
    if (history->empty_polls <= FIRST_SAMPLE) {
        history->idle_since = now;
    } else if (now - history->sampled_at <= LOOSE_GAP * history->stride &&
               (history->empty_polls > BURST || now - history->idle_since > TIGHT_GAP)) {
        enum nf_idleness idleness = idleness_of(port, now);
        bool slept = pause_as(port, idleness, now);
        if (!slept) stride = min(2 * history->stride, idleness == NF_AWAITING ? BURST : LONG_STRIDE);
        if (slept && idleness == NF_AWAITING && !history->empty_polls) {
            history->wait_frame = frame;
            history->trusted_waits = TRUSTED_WAITS;
        }
        now = monotonic();
    } else if (now - history->idle_since > LONG_WAIT && is_displaced(history) &&
               is_oversubscribed(history, now)) {
        pause_as(port, NF_DISPLACED, now);
        is_displaced(history); /* that sleep was ours */
        now = monotonic();
    }
    history->sampled_at = now;
    history->stride = stride;
    history->next_sample = history->empty_polls + stride;
}

void progress_poll(struct port *port) {
    if (progress(port)) return;
    if (port->sent_to_self) {
        await_echo(port);
        return;
    }
    struct poll_history *history = &port->history;
    const void *frame = __builtin_frame_address(0);
    port->polls++;
    if (!history->empty_polls++) {
        history->next_sample = FIRST_SAMPLE;
        if (history->trusted_waits && history->posted && frame == history->wait_frame) wait_at_once(port);
    } else if (history->empty_polls >= history->next_sample) {
        sample(port, frame);
    }
}
