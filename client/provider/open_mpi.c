/* Two faults of Open MPI's libfabric components, and how a job on the fabric is spared them. */
#include "open_mpi.h"

#define SYNCHRONOUS (INT64_C(1) << 32)
#define ACKNOWLEDGEMENT (INT64_C(1) << 33)

/* The start of every component, in version 2.1 of Open MPI's component architecture. */
struct component {
    int version[3];
    char project[16];
    int project_version[3];
    char framework[32];
    int framework_version[3];
    char name[64];
    int own_version[3];
    int (*open)(void), (*close)(void);
};

/* btl/ofi, which carries windows, sleeps for a second as it closes, for the sake of libfabric's provider
 * `sockets`. All else that it does there is to call opal_common_ofi_close, which can take its place. */
void open_mpi_skip_sleep(const void *caller) {
    struct component *btl = symbol_near(caller, "mca_btl_ofi_component");
    void *close_only = symbol_near(caller, "opal_common_ofi_close");
    if (btl && close_only && btl->version[0] == 2 && btl->version[1] == 1 && !strcmp(btl->framework, "btl") &&
        !strcmp(btl->name, "ofi"))
        btl->close = (int (*)(void))close_only;
}

/* mtl/ofi acknowledges a synchronous send only if it fits its receive, so the sender would wait for ever. */
void open_mpi_truncated(struct port *port, const struct entry *message) {
    int64_t wanted = CONTEXT_TAGGED | CONTEXT_HAS_DATA; /* without data, the tag has another layout */
    if ((message->context & wanted) != wanted ||
        (message->tag & (SYNCHRONOUS | ACKNOWLEDGEMENT)) != SYNCHRONOUS)
        return;
    int64_t sender = source_of(message->context), receiver = target_of(message->context);
    int64_t context = (message->context & (CONTEXT_TAGGED | CONTEXT_TOP_BIT)) | sender << TARGET_SHIFT |
                      receiver << SOURCE_SHIFT;
    send_own(port, message->source, context, message->tag ^ SYNCHRONOUS ^ ACKNOWLEDGEMENT, NULL, 0);
}
