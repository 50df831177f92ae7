/* Workarounds for two bugs in Open MPI's libfabric components. */
#include "open_mpi.h"

#define SYNCHRONOUS (INT64_C(1) << 32)
#define ACKNOWLEDGEMENT (INT64_C(1) << 33)

/* The first fields of every component (mca_base_component_t), in version 2.1 of Open MPI's component
 * architecture. */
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

/* btl/ofi, which carries windows, sleeps for a second when it closes, to work around libfabric's `sockets`
 * provider. Apart from that its close function only calls opal_common_ofi_close, so we put that function in
 * its place. */
void open_mpi_skip_sleep(const void *caller) {
    struct component *btl = symbol_near(caller, "mca_btl_ofi_component");
    void *close_only = symbol_near(caller, "opal_common_ofi_close");
    if (btl && close_only && btl->version[0] == 2 && btl->version[1] == 1 && !strcmp(btl->framework, "btl") &&
        !strcmp(btl->name, "ofi"))
        btl->close = (int (*)(void))close_only;
}

/* mtl/ofi does not acknowledge a synchronous send whose receive was truncated, so the sender would wait for
 * ever. The provider sends the acknowledgement instead. */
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
