/* Whether the process has a little memory to spare.
 *
 * Unexpected messages must not take the last of it. The program needs some to notice the shortage and to free
 * what it holds, and an event loop dies if it cannot allocate. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

enum { HEADROOM = 64 << 10 };

static inline bool has_headroom(void) {
    void *volatile spare = malloc(HEADROOM); /* volatile, or the compiler drops the allocation */
    bool found = spare;
    free(spare);
    return found;
}
