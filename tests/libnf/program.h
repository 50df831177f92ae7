/* The part of a fuzzer that plays the program. The fuzzer defines `dispose`, for each request that is done.
 */
#pragma once

#include "chance.h"
#include "nf.h"

static void dispose(nf_endpoint *ep, nf_request *request);

static void reap(nf_endpoint *ep) {
    int64_t count;
    for (nf_request *request, *next; (request = nf_reap(ep, &count));)
        for (; request; request = next) {
            next = request->next;
            dispose(ep, request);
        }
}

/* Give a request that has its kind an envelope, and a buffer if it takes one: its own, or else `region`. */
static void fill_in(nf_request *request, nf_contact *peer, int64_t (*capacity)(bool matches), char *region) {
    bool matches = NF_RECEIVE <= request->kind && request->kind <= NF_CLAIM;
    request->envelope = (struct entry){
        .source = matches && below(2) ? NULL : peer, .tag = below(2), .ignore = matches ? -below(2) : 0};
    if (request->kind == NF_RECEIVE && !below(3)) {
        request->flags |= NF_ALLOCATE;
    } else if (request->kind <= NF_RECEIVE) {
        request->capacity = capacity(matches);
        request->buffer = below(3) ? calloc(1, (size_t)request->capacity) : NULL;
        if (!request->buffer) request->buffer = region;
    }
}

/* Every request must come back when the endpoint fails. */
static void finish(nf_endpoint *ep, nf_request *const *slots, int count) {
    nf_fail(ep);
    reap(ep);
    for (int slot = 0; slot < count; slot++) CHECK(!slots[slot]);
    nf_destroy(ep);
    failing_percent = 0;
}
