/* Making progress, and deciding whether a program whose polls find nothing should yield or sleep. */
#pragma once

#include "base/spin.h"
#include "provider.h"

/* The current run of empty polls, and what earlier runs have shown. A *sample* is a poll that reads the
 * clock. */
struct poll_history {
    struct usage usage;     /* of the polling thread, as last read */
    int64_t usage_polls;    /* `empty_polls` when `usage` was read */
    int64_t empty_polls;    /* in a row, since the last send, receive or completion */
    int64_t next_sample;    /* the value of `empty_polls` at which to take the next sample */
    int64_t idle_since;     /* the time of the run's first sample */
    int64_t sampled_at;     /* the time of the latest sample */
    int64_t stride;         /* polls from the latest sample to the next */
    int64_t working_until;  /* until this time, even polls in quick succession count as tests */
    const void *wait_frame; /* the stack frame of the last poll that slept until its answer came */
    int trusted_waits;      /* how many more polls from that frame may sleep at once */
    int64_t load_read_at;   /* when the runnable threads were last counted */
    int64_t oversubscribed_until;
    bool posted; /* an operation has started since the program last took a completion */
};

/* Polls once, and never waits. Returns whether anything happened. */
bool progress(struct port *port);
/* Polls on behalf of the program. If the poll finds nothing, this may release the lock and yield or sleep. */
void progress_poll(struct port *port);
/* Releases the lock, and blocks until a request is done or the deadline passes. It may return early. */
void progress_wait(struct port *port, int64_t deadline);
/* Call this for each send, read, write or atomic. It ends the run of empty polls. */
void progress_note_send(struct port *port);
