/* Work of the caller's own for the library's background thread. */
#pragma once

#include "nf.h"

/* From now on that thread calls `serve(owner)`, without the library's lock, when it has left requests to
 * reap. So the caller can answer its peers while the program computes. */
void nf_serve_with(nf_endpoint *ep, void (*serve)(void *), void *owner);
