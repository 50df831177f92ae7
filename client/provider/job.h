/* What libfabric does not tell a provider: which MPI library calls it, and for which rank of which job. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum library { OTHER_LIBRARY, MPICH, OPEN_MPI };

struct job {
    enum library library;
    char name[101]; /* leaves room in an endpoint's name for the rank */
    bool made_up;   /* the name is this rank's alone */
    long rank, size;
    int tag_bits; /* MPICH's */
};

/* What a libfabric tag means to the library. */
struct meaning {
    int64_t context; /* not 0 */
    int64_t tag;     /* -1 for any */
    char communicator[32];
    bool collective, acknowledgement;
};

/* The symbol as the shared object that holds the code at `caller` sees it, or NULL. */
void *symbol_near(const void *caller, const char *name);
/* `caller` lies in the library. Returns NULL, or why this process must not go on. */
const char *job_find(struct job *job, const void *caller, uint64_t tag_format);
void job_digest_name(struct job *job, uint64_t salt); /* replaces the name with a short one */
size_t name_length(const char *text);                 /* how much of it could name a node or an endpoint */
struct meaning job_read_tag(const struct job *job, uint64_t tag, uint64_t ignore);
