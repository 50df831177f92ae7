/* What libfabric does not tell a provider: which MPI library calls it, and for which rank of which job. */
#pragma once

#include "control/rank.h"

enum library { OTHER_LIBRARY, MPICH /* or Intel MPI, which derives from it */, OPEN_MPI };

struct job {
    enum library library;
    char name[MAX_JOB_NAME + 1];
    bool intel;        /* the library is Intel's MPICH */
    bool private_name; /* this rank has made the name up, so other ranks have other names */
    long rank, size;   /* the size is 0 if the launcher does not give it */
    int tag_bits;      /* how many of the lowest bits of a libfabric tag are MPICH's own tag */
    int ack_bit;       /* the bit that marks MPICH's answer to a synchronous send */
};

/* What a libfabric tag means to the MPI library. */
struct mpi_tag {
    int64_t context; /* differs for each communicator, and for its collectives; never 0 */
    int64_t tag;     /* -1 for any */
    char communicator[32];
    bool collective, acknowledgement;
};

/* The hash behind the digests in names and addresses. It must give the same result on every rank. */
uint64_t hash_text(const char *text, size_t length, uint64_t salt);
/* Looks a symbol up in the shared object that contains `caller`, and in its dependencies. NULL if it is
 * absent. */
void *symbol_near(const void *caller, const char *name);
enum library job_library(const void *caller);
/* Fills in the job. `caller` is an address in the MPI library. Returns NULL, or the reason why this process
 * must not go on. */
const char *job_find(struct job *job, const void *caller, uint64_t tag_format);
void job_digest_name(struct job *job, uint64_t salt); /* replaces the name with 6 hex digits */
struct mpi_tag job_read_tag(const struct job *job, uint64_t tag, uint64_t ignore);
