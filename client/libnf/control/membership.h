/* The job that an endpoint belongs to, as its `open` tells the daemon for the accounts. */
#pragma once

#include "base/msgpack.h"
#include "control/rank.h"

enum { BATCH_VARIABLES = 6, MAX_BATCH_VALUE = 64, MAX_COMMAND = 256, MAX_COMMAND_WORDS = 16 };

/* All of its text is printable ASCII. */
struct membership {
    char job[MAX_JOB_NAME + 1];
    int64_t size;                                     /* 0 if it is not known */
    char batch[BATCH_VARIABLES][MAX_BATCH_VALUE + 1]; /* what a batch system's variables hold */
    char command[MAX_COMMAND];                        /* the first words, each with its NUL */
    uint32_t words;
};

/* With an empty `job`, it is the launcher's, if there is one. No other thread may be setting a variable. */
void membership_find(struct membership *membership, const char *job, int64_t size);
void membership_pack(struct packer *out, const struct membership *membership);
