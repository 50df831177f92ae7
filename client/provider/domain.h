/* The domain, from which all other objects are opened, and its lock. */
#pragma once

#include "base/lock.h"
#include "job.h"
#include "provider.h"

#include <pthread.h>

struct domain {
    struct fid_domain public;
    struct lock lock;
    struct port *port; /* NULL while the domain has no endpoint */
    struct link spare; /* free operations */
    struct table regions;
    uint64_t last_key;
    bool basic_regions; /* FI_MR_BASIC: the provider chooses the keys, and peers give virtual addresses */
    enum library library;
    pthread_mutex_t opening; /* held while an endpoint opens or closes. Take it before `lock` */
    int children;            /* objects that are open */
    int opened;              /* calls of fi_domain that have returned this domain */
};

static inline struct domain *lock_domain(struct domain *domain) {
    lock_take(&domain->lock);
    return domain;
}

static inline void unlock_domain(struct domain *domain) { lock_give(&domain->lock); }

int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
/* Adds `children` to the count of open objects. Takes the lock itself. */
void domain_count(struct domain *domain, int children);
/* Takes an object off that count, or fails with -FI_EBUSY if the object has `bindings`. Needs the lock. */
int domain_release(struct domain *domain, const int *bindings);
