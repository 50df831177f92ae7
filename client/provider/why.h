/* Answering `fabricctl why`. */
#pragma once

#include "provider.h"

struct why {
    int64_t asked; /* when the daemon asked. 0 once a poll has noted its caller */
    /* As of the last report: the port's empty polls, and the process's seconds in all and outside of polls.
     */
    int64_t polls;
    double cpu, worked;
};

/* Sends the daemon a report of what the program waits for. It takes the lock itself. */
void why_report(struct port *port);
/* A poll calls this if `asked` is set. */
void why_note_caller(struct port *port);
