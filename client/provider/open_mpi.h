/* Workarounds for two bugs in Open MPI's libfabric components. */
#pragma once

#include "operation.h"

/* `caller` is an address in Open MPI's code. */
void open_mpi_skip_sleep(const void *caller);
/* Call this for each message that did not fit its receive. */
void open_mpi_truncated(struct port *port, const struct entry *message);
