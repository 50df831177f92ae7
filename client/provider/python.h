/* The Python stacks of a rank that runs the real mpi4py, or any other binding of MPI.
 *
 * The provider is not linked to Python. It looks for the interpreter's functions in the process, and uses no
 * structure of it, so one build serves every version. Without an interpreter, all stacks stay empty. */
#pragma once

#include "base/msgpack.h"

#include <pthread.h>

enum { PYTHON_THREADS = 9, PYTHON_DEPTH = 32, PYTHON_FILE = 200, PYTHON_FUNCTION = 64 };

struct python_stack {
    pthread_t thread;
    int depth;
    struct python_frame {
        char file[PYTHON_FILE + 1], function[PYTHON_FUNCTION + 1];
        long line;
    } frames[PYTHON_DEPTH]; /* the innermost first */
};

void python_prepare(void);
/* Makes it the calling thread's stack, which stays empty unless that thread holds the GIL. */
void python_read_own(struct python_stack *stack);
/* Fills the stacks that are empty, if the GIL can be had soon. There may be PYTHON_THREADS of them. */
void python_read(struct python_stack *const *stacks, int count);
void python_pack(struct packer *out, const struct python_stack *stack);
