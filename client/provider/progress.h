/* Making progress, and deciding whether a program whose polls find nothing should yield or sleep. */
#pragma once

#include "base/spin.h"
#include "provider.h"

/* What is known of a program's run of empty polls. Only some polls are *samples*, which read the clock. */
struct poll_history {
    struct usage usage;     /* of the polling thread, when it was last read */
    int64_t usage_polls;    /* `empty_polls` at that time */
    int64_t empty_polls;    /* since anything happened */
    int64_t next_sample;    /* the value of `empty_polls` at which to take it */
    int64_t idle_since;     /* the time of the run's first sample */
    int64_t sampled_at;     /* the time of the latest sample */
    int64_t stride;         /* polls from that sample to the next */
    int64_t working_until;  /* until this time, even tight polls count as tests amid work */
    const void *wait_frame; /* the stack frame of the last poll that slept until its answer came */
    int trusted_waits;      /* how many more polls from that frame may sleep at once */
    int64_t load_read_at;   /* when the runnable threads were last counted */
    int64_t oversubscribed_until;
    bool posted; /* an operation has started since the program last took a completion */
};

/* Polls once, and never waits. Returns whether anything happened. */
bool progress(struct port *port);
/* The program's own poll. If that finds nothing, it may yield or sleep, and releases the lock meanwhile. */
void progress_poll(struct port *port);
/* Blocks until a request is done or the deadline passes, and releases the lock meanwhile. It may return
 * early. */
void progress_wait(struct port *port, int64_t deadline);
void progress_note_send(struct port *port);
