/* A rank's place in its job, from the variables of whichever launcher started it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_JOB_NAME = 100 /* leaves room in an endpoint's name for the rank */, MAX_HOST = 255 };

/* Strings one after another, each with its NUL, as /proc has an environment or a command line. */
struct strings {
    char *text;
    size_t size;
};

struct place {
    char job[MAX_JOB_NAME + 1]; /* fit for an endpoint's name; empty if nothing names the job */
    int64_t rank, size;         /* the size is 0 if the launcher does not give it */
    char root[MAX_HOST + 1];    /* the node of rank 0; empty for this node */
    bool root_is_host;          /* a launcher's host name or IP address, which may not be the node's name */
    bool spread;                /* the launcher has ranks on other machines */
    bool alone;                 /* it is rank 0 of 1, and has no job to meet */
    bool of_mpi;                /* from a launcher whose ranks an MPI library is expected to know */
    char problem[512];          /* why these variables are not enough for the ranks to meet; or empty */
};

/* The innermost launcher gives the place, but FABRIC_JOB and FABRIC_ROOT overrule any. An MPI library heeds
 * neither FABRIC_RANK nor torchrun, so `for_mpi` puts those last. */
void place_find(struct place *place, struct strings environment, bool for_mpi);
/* The variables in which launchers give a rank, from 0 until NULL. Some come twice. */
const char *place_rank_variable(size_t index);

/* The text is the caller's to free. It is NULL if the file cannot be read. */
struct strings strings_read(const char *path);
struct strings strings_of_process(long pid, const char *file); /* in its folder of /proc */
long parent_of(long pid);                                      /* 0 if it is not known */
/* NULL if it is not set. With no text, the environment is this process's present one. */
const char *strings_variable(struct strings environment, const char *name);
size_t name_length(const char *text); /* how much of it could name a node or an endpoint */
