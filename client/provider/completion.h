/* The objects that tell a program what has happened: completion queues, counters and event queues. */
#pragma once

#include "control/control.h"
#include "wait.h"

struct cq {
    struct fid_cq public;
    struct domain *domain;
    size_t entry_size;
    struct link completions; /* finished operations, oldest first */
    struct wait_object wait;
    int bindings;
    bool interrupted;      /* by fi_cq_signal */
    char cause[MAX_CAUSE]; /* the text of the error that was read last */
};

struct counter {
    struct fid_cntr public;
    struct domain *domain;
    uint64_t value, errors;
    uint64_t seen_value, seen_errors; /* as the program last read them */
    struct wait_object wait;
    int bindings;
};

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);
/* For fi_cq_strerror and fi_eq_strerror: copies the text to the buffer, if there is one, and returns the
 * text. */
const char *error_text(const char *text, char *buffer, size_t size);

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **counter,
                 void *context);
/* Counts one success, or one error if `error` is not 0. Needs the lock. */
void counter_count(struct counter *counter, int error);

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context);
bool eq_is_empty(struct fid *eq);
