/* The length of a thread's time slices. From Linux 6.12, a thread with short slices preempts one with longer
 * slices as soon as it wakes. The daemon and the library's background thread both rely on that. */
#pragma once

#include <stdbool.h>

/* Give the calling thread the shortest slices that Linux grants, or the usual ones again. A thread under a
 * special scheduling policy is left as it is. Returns 0, or -1 with errno set. */
int use_short_slices(bool wanted);
