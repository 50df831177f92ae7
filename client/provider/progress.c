/* Making progress, and deciding what to do with the core when the program's polls find nothing.
 *
 * An MPI library waits by polling, and does not say why it polls. A poll may belong to:
 *
 * - a blocking call that waits for this provider. Sleeping may pay, for it frees the core for the daemon.
 * - an MPI_Test between two stretches of computation. That poll must be nearly free, and must not wait.
 * - a blocking call that waits for the MPI library's own shared memory, whose messages would not wake us.
 *
 * This file tells these apart by how closely the empty polls follow each other. Reading the clock is too slow
 * for every poll, so only one poll in several, a *sample*, does. A sample passes its verdict to nf_pause,
 * which spins, yields or sleeps. */
#include "progress.h"
#include "port.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* Counts of empty polls. */
enum {
    FIRST_SAMPLE = 3, /* not the first: an MPI library that drains its queue always ends on an empty poll */
    STRIDE = 4,       /* from one sample to the next, at first */
    LONG_STRIDE = 32, /* the stride doubles up to this */
    AWAITING_STRIDE = 8, /* the longest stride while the program waits for this provider */
    BURST = 8,           /* this many in quick succession may be one round of tests of several requests */
    SLEEP_COST = 8,      /* a sleep counts as this many, when why.c estimates the CPU time spent on polling */
};

/* Times, in microseconds. */
enum {
    TIGHT_GAP = 3,          /* a program that only waits polls this often, even if it yields in between */
    LOOSE_GAP = 10,         /* a longer gap between polls means that the program works, or is preempted */
    YIELD_COST = 20,        /* more CPU time than a poll takes, with a switch to another process and back */
    LONG_WAIT = 4000,       /* after this long, polls that are far apart are checked for preemption */
    WORKING_TIME = 10000,   /* once a program has shown that it tests amid work, that is assumed this long */
    LONGEST_TEST = 1000,    /* even such a program counts as waiting after this long in tight, empty polls */
    REPLY_TIME = 20000,     /* this long after traffic, more is expected even with no receive posted */
    SYNC_TIME = 100000,     /* the longest wait for the daemon to deliver a port's messages to itself */
    LOAD_INTERVAL = 100000, /* between readings of /proc/loadavg */
    OVERSUBSCRIBED_TIME = 60000000, /* once the machine was oversubscribed, that is assumed this long */
};

enum {
    /* Once sampling has shown that a call blocks, this many more waits in it pause with no sampling. */
    TRUSTED_WAITS = 15,
    OVERSUBSCRIBED = 6, /* a machine is oversubscribed above this many runnable threads per core */
};

/* A program that sends after many empty polls was not blocked in those polls: it tests between stretches of
 * work. */
void progress_note_send(struct port *port) {
    struct poll_history *history = &port->history;
    if (history->empty_polls > BURST) history->working_until = history->sampled_at + WORKING_TIME;
    history->empty_polls = 0;
}

/* port_close frees the port only after every thread that has called this has called `relock`. */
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
    /* The first poll after an operation has started probably waits for that operation, so the client library
     * may spin a few microseconds for the answer. */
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

static void synced(struct port *port, struct operation *op) {
    port->syncing = false;
    operation_free(port, op);
}

/* Programs expect a message to themselves to show up within a few polls, but the message travels through the
 * daemon. So this waits until the daemon has handled everything that the port has sent. */
static __attribute__((noinline)) void sync_with_daemon(struct port *port) {
    struct operation *op = operation_own(port, synced);
    int64_t finished = port->finished, deadline = monotonic() + SYNC_TIME;
    port->sent_to_self = false;
    if (!op) return;
    port->syncing = true;
    op->request = (nf_request){.kind = NF_SYNC};
    operation_start(port, op);
    while (port->syncing && port->finished == finished && monotonic() < deadline)
        progress_wait(port, deadline);
    /* The last peek that missed may find its message now. A change of this count ends has_missed_peek. */
    port->finished++;
}

/* Whether the gaps between polls are due to other processes, and not to the program's own work. MPICH yields
 * after each poll, so on a core with many ranks its polls are far apart although it only waits. Such a thread
 * has, since the last call, been preempted, never slept, and used hardly any CPU time. */
static bool is_preempted(struct poll_history *history) {
    struct usage was = history->usage, *now = &history->usage;
    int64_t polls = history->empty_polls - history->usage_polls;
    *now = usage_of_thread();
    history->usage_polls = history->empty_polls;
    return polls > 0 && now->sleeps == was.sleeps && now->preemptions > was.preemptions &&
           now->time - was.time < YIELD_COST * polls;
}

/* Returns LONG_MAX if /proc/loadavg cannot be read, so that the machine then counts as oversubscribed. */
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

/* When many ranks yield to each other they starve the daemon, so they must sleep. A few ranks must not sleep:
 * their MPI library may be passing messages through its own shared memory, which would not wake them.
 *
 * The kernel does not count sleeping ranks as runnable, so the count drops as soon as they sleep. The verdict
 * therefore stands for OVERSUBSCRIBED_TIME. */
static bool is_oversubscribed(struct poll_history *history, int64_t now) {
    if (now - history->load_read_at > LOAD_INTERVAL) {
        history->load_read_at = now;
        if (runnable_per_core() > OVERSUBSCRIBED) history->oversubscribed_until = now + OVERSUBSCRIBED_TIME;
    }
    return now < history->oversubscribed_until;
}

/* Classifies a run of polls that are at most LOOSE_GAP apart. */
static enum nf_idleness idleness_of(const struct port *port, int64_t now) {
    const struct poll_history *history = &port->history;
    bool works = now < history->working_until && now - history->idle_since < LONGEST_TEST;
    if (works || now - history->sampled_at > TIGHT_GAP * history->stride) return NF_TESTING;
    bool expects = port->awaited || has_missed_peek(port) || now - history->idle_since < REPLY_TIME;
    return expects ? NF_AWAITING : NF_WAITING_ELSEWHERE;
}

/* Lets the client library spin, yield or sleep, and then polls again. Returns whether the thread slept. */
static bool pause_as(struct port *port, enum nf_idleness idleness, int64_t now) {
    int64_t idle_since = port->history.idle_since;
    unlock_to_block(port);
    bool slept = nf_pause(port->library, idleness, idle_since, now);
    relock(port);
    if (slept) port->polls += SLEEP_COST;
    progress(port);
    return slept;
}

/* Pauses at the first empty poll, with no sampling. Sampling takes several polls, and a daemon that shares
 * this core cannot forward our last message until they are over. A poll from the same stack address as the
 * last confirmed wait most likely belongs to the same blocking call. The shortcut is dropped as soon as a
 * pause does not end with an answer. */
static __attribute__((noinline)) void wait_at_once(struct port *port) {
    struct poll_history *history = &port->history;
    int64_t now = history->idle_since = monotonic();
    bool answered =
        now >= history->working_until && pause_as(port, NF_AWAITING, now) && !history->empty_polls;
    history->trusted_waits = answered ? history->trusted_waits - 1 : 0;
}

/* Reads the clock, pauses if the polls look like a wait, and plans the next sample. `frame` is the stack
 * address of the poll. Samples also carry the port's periodic duties. */
static __attribute__((noinline)) void sample(struct port *port, const void *frame) {
    struct poll_history *history = &port->history;
    if (port->why.asked) why_note_caller(port);
    int64_t now = monotonic(), stride = STRIDE;
    if (now >= port->faults.next_check) fault_check(port, now);
    if (history->empty_polls <= FIRST_SAMPLE) {
        history->idle_since = now;
    } else if (now - history->sampled_at <= LOOSE_GAP * history->stride &&
               (history->empty_polls > BURST || now - history->idle_since > TIGHT_GAP)) {
        /* The polls are close together, and are more than one quick round of tests. */
        enum nf_idleness idleness = idleness_of(port, now);
        bool slept = pause_as(port, idleness, now);
        if (!slept)
            stride = min(2 * history->stride, idleness == NF_AWAITING ? AWAITING_STRIDE : LONG_STRIDE);
        if (slept && idleness == NF_AWAITING && !history->empty_polls) {
            history->wait_frame = frame;
            history->trusted_waits = TRUSTED_WAITS;
        }
        now = monotonic();
    } else if (now - history->idle_since > LONG_WAIT && is_preempted(history) &&
               is_oversubscribed(history, now)) {
        /* The polls are far apart, but only because too many ranks share the core. */
        pause_as(port, NF_DISPLACED, now);
        /* Reads the usage again, so that our own sleep is not taken for the program's. */
        is_preempted(history);
        now = monotonic();
    }
    history->sampled_at = now;
    history->stride = stride;
    history->next_sample = history->empty_polls + stride;
}

void progress_poll(struct port *port) {
    if (progress(port)) return;
    if (port->sent_to_self) {
        sync_with_daemon(port);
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
