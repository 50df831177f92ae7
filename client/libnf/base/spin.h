/* Waiting for work by yielding the core in a loop. The library and the daemon's pump both wait this way.
 * Times are in microseconds. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>
#include <time.h>

enum {
    SPIN_SLICE = 1000, /* a yield that takes this long has given a whole time slice away */
    SPIN_SWITCH = 2,   /* what a yield takes when no other thread has work */
    SPIN_STRETCH = 8,  /* the factor by which a spin is lengthened while sleeps turn out short */
    SPIN_MIN_PENALTY = 2000,
    SPIN_MAX_PENALTY = 256000,
    SPIN_FORGIVEN = 64, /* after this many quick yields in a row, a slow yield costs no penalty */
};

struct spinner {
    int64_t least, limit; /* how long to spin: as configured, and as spin_learn has adapted it */
    int64_t lent; /* how long other threads ran during the last pause; it does not count as spinning */
    int64_t backoff_until; /* there is no spinning before this time, because yields have been slow */
    int64_t penalty;       /* the length of the latest such ban */
    int64_t quick_yields;  /* yields since the last slow one */
};

static inline int64_t monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

struct usage {
    int64_t time, sleeps, preemptions; /* a yield that lets another thread run counts as a preemption */
};

static inline struct usage usage_of_thread(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    int64_t seconds = usage.ru_utime.tv_sec + usage.ru_stime.tv_sec;
    return (struct usage){seconds * 1000000 + usage.ru_utime.tv_usec + usage.ru_stime.tv_usec, usage.ru_nvcsw,
                          usage.ru_nivcsw};
}

/* Call this between two polls of memory that another core will write. It lets a hyperthread run. */
static inline void spin_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* False if spinning is turned off, or is banned for now. */
static inline bool spin_willing(const struct spinner *spinner, int64_t now) {
    return spinner->limit > 0 && now >= spinner->backoff_until;
}

/* Work has come after `idle` microseconds. If a longer spin would have caught it, spin longer from now on.
 * Waking from a sleep takes tens of microseconds, which makes the peer wait so long that the peer sleeps too.
 * The longer spin breaks that cycle. */
static inline void spin_learn(struct spinner *spinner, int64_t idle) {
    spinner->limit = spinner->least * (idle < SPIN_STRETCH * spinner->least ? SPIN_STRETCH : 1);
}

/* Yield once, and return the time afterwards. One slow yield is an accident. A second soon after means that a
 * busy process shares the core, so spinning is banned for a time that grows with each further slow yield. */
static inline int64_t spin_pause(struct spinner *spinner, int64_t now) {
    sched_yield();
    int64_t after = monotonic(), gone = after - now;
    spinner->lent = SPIN_SWITCH < gone && gone < SPIN_SLICE ? gone - SPIN_SWITCH : 0;
    spinner->quick_yields++;
    if (gone >= SPIN_SLICE) {
        int64_t longer = spinner->penalty ? 4 * spinner->penalty : SPIN_MIN_PENALTY;
        spinner->penalty = spinner->quick_yields > SPIN_FORGIVEN ? 0
                           : longer < SPIN_MAX_PENALTY           ? longer
                                                                 : SPIN_MAX_PENALTY;
        spinner->backoff_until = after + spinner->penalty;
        spinner->quick_yields = 0;
    }
    return after;
}
