/* Answering `fabricctl why`. */
#pragma once

#include "provider.h"

struct why {
    int64_t asked; /* when the daemon asked; 0 once a poll has recorded its stack */
    /* As of the last report: the port's empty polls, the process's CPU seconds, and the part of those seconds
     * that was not spent on polling. */
    int64_t polls;
    double cpu, worked;
};

/* Sends the daemon a report of what the program waits for. It takes the lock itself. */
void why_report(struct port *port);
/* Records the calling thread's stack. A poll calls this if `asked` is set. */
void why_note_caller(struct port *port);
