/* How much of its core a thread gets, going by what the kernel has counted. */
#pragma once

#include "base/spin.h"

enum crowding {
    ROOMY,
    CROWDED, /* others take a good part of it */
    PACKED,  /* they take nearly all, and in whole time slices, since yields do not reach them */
};

enum {
    CROWD_WINDOW = 10000,   /* over which that is measured */
    CROWD_MEMORY = 20,      /* windows for which it is then believed */
    CROWD_LONGEST = 250000, /* the most that one window counts for */
};

struct crowd {
    int64_t sampled, used, preemptions;
    int64_t slept; /* since the sample, of its own will */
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
    return now < crowd->packed_until ? PACKED : now < crowd->crowded_until ? CROWDED : ROOMY;
}
