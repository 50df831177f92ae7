/* Which MPI call each waiting thread of this process is in, for `fabricctl why`.
 *
 * Nothing is recorded during a normal run. A waiting thread polls the provider from inside its MPI call, even
 * if it waits for the MPI library's own shared memory. So once `why` has asked, the next poll records its own
 * stack. This needs neither a signal nor ptrace, which would interrupt the program's system calls. */
#pragma once

#include "base/msgpack.h"

/* Peers that an MPI call may be waiting for without the provider's knowledge. */
struct unseen_peers {
    bool shares_memory; /* the MPI library reaches the ranks of this node by shared memory */
    bool connected;     /* the rank is connected to processes outside its job */
};

/* The first thread to call this has started MPI, and counts as the main thread. */
void callers_start(void);
/* Call this before `callers_note`, and without a lock, because it may load the unwinder's library. */
void callers_prepare(void);
/* Records the calling thread's stack, unless the thread has already done so since the time `asked`. */
void callers_note(int64_t asked);
/* Packs the Process of fabric_core/waits.py. */
void callers_pack(struct packer *out, int64_t asked, struct unseen_peers unseen);
