/* This process's rank, and its job's name and size, from the variables of whichever launcher started it. */
#pragma once

#include "control/process.h"

#include <stdbool.h>
#include <stdint.h>

enum { MAX_JOB_NAME = 100 /* leaves room in an endpoint's name for the rank */, MAX_HOST = 255 };

struct rank_info {
    char job[MAX_JOB_NAME + 1]; /* valid in an endpoint's name; empty if nothing names the job */
    int64_t rank, size;         /* the size is 0 if the launcher does not give it */
    char root[MAX_HOST + 1];    /* the node of rank 0; empty for this node */
    bool root_is_host;          /* `root` is a host name or an IP address, and may not be the node's name */
    bool spread;                /* the launcher has ranks on other machines */
    bool alone;                 /* the process is rank 0 of 1, and has no other ranks to meet */
    bool of_mpi;                /* the launcher is one that MPI libraries know */
    char problem[512];          /* why these variables are not enough for the ranks to meet; or empty */
};

/* The innermost launcher counts, but FABRIC_JOB and FABRIC_ROOT overrule any launcher. An MPI library ignores
 * FABRIC_RANK and torchrun's variables, so `for_mpi` tries those last. */
void rank_info_find(struct rank_info *info, struct strings environment, bool for_mpi);
/* The variables in which launchers give a rank, by index until NULL. Some come twice. */
const char *rank_variable(size_t index);

/* The length of the longest prefix whose characters are valid in the name of a node or an endpoint. */
size_t name_length(const char *text);
