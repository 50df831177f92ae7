/* The Python stacks of a rank that runs the real mpi4py, or any other binding of MPI.
 *
 * The provider is not linked to Python. It looks the interpreter's functions up at run time, and relies on
 * the layout of none of its structures, so one build serves every version. Without an interpreter, all stacks
 * stay empty. */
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
/* Assigns `stack` to the calling thread, and fills it in if that thread holds the GIL. */
void python_read_own(struct python_stack *stack);
/* Fills in the stacks that are still empty, if the GIL can be had soon. `count` is at most PYTHON_THREADS. */
void python_read(struct python_stack *const *stacks, int count);
void python_pack(struct packer *out, const struct python_stack *stack);
