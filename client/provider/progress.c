/* Progress, and what to do with the core when there is none.
 *
 * MPI libraries wait by polling, and the daemon that they wait for may share their core. But a poll may also
 * be an MPI_Test amid work, or a glance from MPICH while it waits on its own shared memory. */
#include "provider.h"

enum {
    GLANCES = 32,       /* polls to a yield, while nothing is expected from the fabric */
    PATIENT = 4,        /* polls in a row that show a program to be waiting */
    NAP = 500,          /* microseconds */
    REPLY_TIME = 20000, /* after traffic, in which MPICH's one-sided operations may wait for an answer */
};

bool progress(struct endpoint *ep) {
    int64_t finished = ep->finished;
    bool worked = nf_poll(ep->attachment.library) > 0;
    operation_collect(ep);
    worked |= ep->finished != finished;
    if (worked) ep->barren = 0;
    return worked;
}

void progress_wait(struct endpoint *ep, int64_t deadline) {
    int64_t reaped = ep->reaped;
    ep->polls++;
    leave(ep->domain);
    nf_wait(ep->attachment.library, reaped, deadline);
    enter(ep->domain);
    operation_collect(ep);
}

void progress_idle(struct endpoint *ep) {
    bool expecting = ep->awaited || ep->missed.finished == ep->finished;
    ep->polls++;
    if (++ep->barren % GLANCES && !expecting && ep->barren > GLANCES) return;
    int64_t now = monotonic();
    if (ep->barren == 1) ep->idle_since = now;
    if (spin_willing(&ep->spinner, now) || !(ep->awaited || now - ep->idle_since < REPLY_TIME)) {
        struct spinner spinner = ep->spinner;
        leave(ep->domain);
        spin_pause(&spinner, now);
        enter(ep->domain);
        ep->spinner = spinner;
        progress(ep);
    } else if (ep->barren > PATIENT) {
        /* A yield has given a whole time slice to a busy process. The doorbell would take it back at once. */
        progress_wait(ep, now + NAP);
    }
}
