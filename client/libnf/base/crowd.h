/* Tells whether a thread has to share its core, from the kernel's counts of its time and its preemptions. */
#pragma once

#include "base/spin.h"

enum crowding {
    UNCROWDED,
    CROWDED, /* other threads take a good part of the core */
    PACKED,  /* they take nearly all of it, in whole time slices, since they do not yield to us */
};

enum {
    CROWD_WINDOW = 10000,   /* the least time between two samples, in microseconds */
    CROWD_MEMORY = 20,      /* a finding holds for this many times the window that it came from */
    CROWD_LONGEST = 250000, /* a longer window counts as this long */
};

struct crowd {
    int64_t sampled, used, preemptions; /* the last sample: its time, and the thread's totals then */
    int64_t slept;                      /* how long the thread has slept of its own will since then */
    int64_t crowded_until, packed_until;
};

static inline enum crowding crowd_measure(struct crowd *crowd, int64_t now) {
    int64_t window = now - crowd->sampled;
    if (window > CROWD_WINDOW) {
        struct usage usage = usage_of_thread();
        int64_t used = usage.time - crowd->used, lost = window - used - crowd->slept;
        int64_t preemptions = usage.preemptions - crowd->preemptions;
        int64_t until = now + CROWD_MEMORY * (window < CROWD_LONGEST ? window : CROWD_LONGEST);
        if (preemptions >= 2 + window / CROWD_WINDOW / 4 && 2 * lost > used) crowd->crowded_until = until;
        if (crowd->sampled && preemptions && lost > 8 * used && used > preemptions * SPIN_SLICE)
            crowd->packed_until = until;
        *crowd =
            (struct crowd){now, usage.time, usage.preemptions, 0, crowd->crowded_until, crowd->packed_until};
    }
    return now < crowd->packed_until ? PACKED : now < crowd->crowded_until ? CROWDED : UNCROWDED;
}
