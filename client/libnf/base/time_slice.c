#include "base/time_slice.h"

#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SHORTEST_SLICE = 100000 }; /* nanoseconds */

/* The kernel's sched_attr. glibc declares it, and wraps its system calls, only from 2.41. */
struct scheduling {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
};

int use_short_slices(bool wanted) {
    struct scheduling scheduling;
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0)) return -1;
    if (scheduling.policy != SCHED_OTHER) return 0;
    scheduling.runtime = wanted ? SHORTEST_SLICE : 0;
    return (int)syscall(SYS_sched_setattr, 0, &scheduling, 0);
}
