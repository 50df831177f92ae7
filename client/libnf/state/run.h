/* One execution of a collective's schedule. protocol/collective.c drives it. */
#pragma once

#include "nf.h"

/* One allocation holds this structure, the transfers, the buffers' addresses and the scratch memory. */
struct run {
    int64_t size; /* of the allocation */
    nf_request *request;
    const struct nf_schedule *schedule;
    char **buffers;
    int64_t next;                /* the index of the next step */
    int64_t started, unfinished; /* counts of transfers */
    nf_request *finished;        /* the transfers that have finished since the run last advanced */
    struct link ready;           /* in the session's `ready_runs` while the run can advance */
    nf_request transfers[];
};
