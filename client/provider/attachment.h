/* One endpoint's tie to its daemon: the socket, the shared memory, and the thread that watches the socket. */
#pragma once

#include "msgpack.h"
#include "nf.h"

#include <pthread.h>

enum { MAX_NAME = 128, MAX_CAUSE = 512 };

struct attachment {
    nf_endpoint *library;
    char address[2 * MAX_NAME + 2];
    char cause[MAX_CAUSE]; /* of the failure, once `failed` is set */
    _Atomic bool failed;
    void (*testify)(struct attachment *, struct packer *); /* answers `fabricctl why`, on that thread */

    char path[108];
    int socket, bells[3];
    void *arena, *pool;
    size_t arena_size, pool_size;
    pthread_t watcher;
    bool watching;
    struct link open; /* among those of this process */
};

/* Returns 0, or an errno with `cause` set: EADDRINUSE if another has the name. */
int attach(struct attachment *attachment, const char *name,
           void (*testify)(struct attachment *, struct packer *));
/* Ends every request that is still pending. They may be freed afterwards. */
void detach(struct attachment *attachment);
