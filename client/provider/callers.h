/* Which MPI call each waiting thread of this process is in, for `fabricctl why`.
 *
 * Nothing is recorded as the program runs. A thread that waits polls the provider from inside its call, even
 * if it waits for the library's own shared memory. So once `why` has asked, the next poll notes its own
 * stack. That takes no signal and no ptrace, either of which would interrupt the program's system calls. */
#pragma once

#include "base/msgpack.h"

/* Whom else a call may be waiting for, unseen. */
struct unseen_peers {
    bool shares_memory; /* with the ranks of its node */
    bool connected;     /* to processes outside its job */
};

/* The first thread to call this has started MPI, and counts as the main thread. */
void callers_start(void);
/* Before `callers_note`, and with no lock, for it may load the unwinder. */
void callers_prepare(void);
/* Notes the calling thread's stack, unless it has done so since `asked`. */
void callers_note(int64_t asked);
/* Packs the Process of fabric_core/waits.py. */
void callers_pack(struct packer *out, int64_t asked, struct unseen_peers unseen);
