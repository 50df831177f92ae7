/* Memory regions: the memory that a program has opened to its peers, under which keys, and for what. */
#pragma once

#include "completion.h"
#include "wire.h"

struct memory_region {
    struct fid_mr public;
    struct domain *domain;
    struct keyed key;
    uintptr_t start;
    uint64_t size, access;
    struct counter *counter; /* counts remote writes; or NULL */
    int64_t transfers;       /* long reads and writes that are using the memory */
};

extern struct fi_ops_mr REGISTRATION_CALLS;

/* Checks a request's key, range and `access`. If the result is GRANTED, sets `region`, and points `memory` at
 * the first byte to access. */
enum refusal region_find(struct domain *domain, const struct request *request, uint64_t access,
                         struct memory_region **region, char **memory);
