/* What an endpoint tells `fabricctl why`: the WaitReport of fabric_core/waits.py, as far as C knows it. */
#pragma once

#include "base/msgpack.h"
#include "nf.h"

enum { MAX_GROUPS = 128, MAX_REPORT = 192 << 10 /* bytes, packed */ };

/* Requests, or queued messages, that differ at most in size and age. The details are those of the first. */
struct group {
    enum nf_kind kind;
    struct nf_info info;
    int64_t context, tag; /* -1 for any tag, or for one that would mean nothing to the user */
    int64_t order, since, size, count;
    bool blocked; /* the program waits for it */
    char label[64], communicator[32];
    void *user;
};

/* The caller zeroes it. */
struct report {
    struct groups {
        struct group all[MAX_GROUPS];
        uint32_t count;
        int64_t omitted;
    } waits, queued;
    int64_t finished, job_size;
    double cpu;
    char job[128];
    uint32_t more_fields; /* how many fields the caller packs itself, after report_pack */
};

/* Kinds of request that no peer can hold up are left out. */
void report_wait(struct report *report, struct group wait);
/* Adds the messages that no receive has taken. If there is a `translate`, it puts each in the user's terms,
 * or returns false to leave it out. */
void report_queued(struct report *report, nf_endpoint *ep, bool (*translate)(struct group *, void *),
                   void *argument);
void report_pack(const struct report *report, struct packer *out);
