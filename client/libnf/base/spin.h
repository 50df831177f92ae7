/* Waiting by yielding the core, unless yielding has proved costly. The daemon's pump spins the same way. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>
#include <time.h>

enum {
    SPIN_SLICE = 1000, /* a yield this long gave a whole time slice away */
    SPIN_SWITCH = 2,   /* what a yield costs when nobody else has work */
    SPIN_STRETCH = 8,
    SPIN_MIN_PENALTY = 2000,
    SPIN_MAX_PENALTY = 256000,
    SPIN_FORGIVEN = 64, /* quick yields in a row that end a penalty's growth */
};

struct spinner {
    int64_t least, limit; /* how long to spin: as configured, and as learnt */
    int64_t lent;         /* how much of the last pause others worked in, which counts against no limit */
    int64_t shy_until, penalty, calm;
};

static inline int64_t monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

struct usage {
    int64_t time, sleeps, preemptions; /* a yield that finds a taker counts as a preemption */
};

static inline struct usage usage_of_thread(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    int64_t seconds = usage.ru_utime.tv_sec + usage.ru_stime.tv_sec;
    return (struct usage){seconds * 1000000 + usage.ru_utime.tv_usec + usage.ru_stime.tv_usec, usage.ru_nvcsw,
                          usage.ru_nivcsw};
}

/* Between two looks at memory that another core will write. It leaves a sibling hardware thread the core. */
static inline void spin_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static inline bool spin_willing(const struct spinner *spinner, int64_t now) {
    return spinner->limit > 0 && now >= spinner->shy_until;
}

/* Work came after this long. Waking costs tens of microseconds, which makes the other side's gap longer, so
 * that it sleeps too; a longer spin breaks that cycle. */
static inline void spin_learn(struct spinner *spinner, int64_t idle) {
    spinner->limit = spinner->least * (idle < SPIN_STRETCH * spinner->least ? SPIN_STRETCH : 1);
}

/* Yield once. Returns the time. */
static inline int64_t spin_pause(struct spinner *spinner, int64_t now) {
    sched_yield();
    int64_t after = monotonic(), gone = after - now;
    spinner->lent = SPIN_SWITCH < gone && gone < SPIN_SLICE ? gone - SPIN_SWITCH : 0;
    spinner->calm++;
    if (gone >= SPIN_SLICE) { /* once is an accident; again soon after, a busy process shares the core */
        int64_t longer = spinner->penalty ? 4 * spinner->penalty : SPIN_MIN_PENALTY;
        spinner->penalty = spinner->calm > SPIN_FORGIVEN ? 0
                           : longer < SPIN_MAX_PENALTY   ? longer
                                                         : SPIN_MAX_PENALTY;
        spinner->shy_until = after + spinner->penalty;
        spinner->calm = 0;
    }
    return after;
}
