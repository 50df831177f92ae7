/* What a thread of this process is doing, according to /proc. `fabricctl why` shows it for a rank that does
 * not poll. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct activity {
    const char *name; /* as in the Process of fabric_core/waits.py */
    int64_t io;       /* bytes that the thread has read and written */
};

struct activity activity_of(pid_t thread);
/* Reads the CPU clock of a thread or of the process. Returns -1 if the thread has ended. */
double cpu_seconds(clockid_t clock);
