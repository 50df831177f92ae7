/* The entry point, and what the provider says of itself.
 *
 * Nothing here is linked to libfabric. An MPI library may bring a copy of its own, older or newer than the
 * headers, under any name or built in. */
#include "provider.h"

#define SIDE_CAPS (FI_MSG | FI_TAGGED)
#define TRANSMIT_CAPS (SIDE_CAPS | FI_SEND)
#define RECEIVE_CAPS (SIDE_CAPS | FI_RECV | FI_MULTI_RECV | FI_DIRECTED_RECV)
#define DOMAIN_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS | FI_REMOTE_CQ_DATA)

enum { ROOMY = 1024 }; /* for any of the structures: a newer libfabric copies them at its own, larger size */

/* libfabric's interface to providers. Not every package of its headers has it. */
struct fi_provider {
    uint32_t version, fi_version;
    struct fi_context context;
    const char *name;
    int (*getinfo)(uint32_t version, const char *node, const char *service, uint64_t flags,
                   const struct fi_info *hints, struct fi_info **info);
    int (*fabric)(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
    void (*cleanup)(void);
};

static bool is_ours(const char *name) { return !name || !strcmp(name, PROVIDER_NAME); }

static bool can_transmit(const struct fi_tx_attr *wish) {
    return !(wish->caps & ~CAPS) && !(wish->msg_order & ~FI_ORDER_SAS) && !wish->comp_order &&
           wish->inject_size <= MAX_INJECT && wish->size <= QUEUE_SIZE && wish->iov_limit <= MAX_GATHER &&
           !wish->rma_iov_limit;
}

static bool can_receive(const struct fi_rx_attr *wish) {
    return !(wish->caps & ~CAPS) && !(wish->msg_order & ~FI_ORDER_SAS) && !wish->comp_order &&
           wish->size <= QUEUE_SIZE && wish->iov_limit <= 1;
}

static bool can_be_endpoint(const struct fi_ep_attr *wish) {
    return (wish->type == FI_EP_UNSPEC || wish->type == FI_EP_RDM) && wish->protocol == FI_PROTO_UNSPEC &&
           wish->max_msg_size <= MAX_MESSAGE && wish->tx_ctx_cnt <= 1 && wish->rx_ctx_cnt <= 1;
}

static bool can_be_domain(const struct fi_domain_attr *wish) {
    return is_ours(wish->name) && wish->cq_data_size <= 4 && wish->ep_cnt <= 1 &&
           !(wish->caps & ~DOMAIN_CAPS);
}

static bool can_satisfy(const struct fi_info *hints) {
    return !(hints->caps & ~CAPS) && hints->addr_format == FI_FORMAT_UNSPEC &&
           (!hints->dest_addr || hints->dest_addrlen == ADDRESS_SIZE) &&
           (!hints->tx_attr || can_transmit(hints->tx_attr)) &&
           (!hints->rx_attr || can_receive(hints->rx_attr)) &&
           (!hints->ep_attr || can_be_endpoint(hints->ep_attr)) &&
           (!hints->domain_attr || can_be_domain(hints->domain_attr)) &&
           (!hints->fabric_attr || is_ours(hints->fabric_attr->name));
}

/* In the pieces that fi_freeinfo expects. */
static struct fi_info *allocate_info(bool with_destination) {
    enum { PIECES = 9 };
    void *pieces[PIECES] = {0};
    for (int i = 0; i < PIECES - !with_destination; i++)
        if (!(pieces[i] = calloc(1, ROOMY))) {
            while (i--) free(pieces[i]);
            return NULL;
        }
    struct fi_info *info = pieces[0];
    info->tx_attr = pieces[1];
    info->rx_attr = pieces[2];
    info->ep_attr = pieces[3];
    info->domain_attr = pieces[4];
    info->fabric_attr = pieces[5];
    info->domain_attr->name = memcpy(pieces[6], PROVIDER_NAME, sizeof PROVIDER_NAME);
    info->fabric_attr->name = memcpy(pieces[7], PROVIDER_NAME, sizeof PROVIDER_NAME);
    info->dest_addr = pieces[8];
    return info;
}

/* Where anything will do, it says what was wished. MPICH insists on its own threading model. */
static void describe_domain(struct fi_domain_attr *domain, const struct fi_domain_attr *wish) {
    *domain = (struct fi_domain_attr){
        .name = domain->name,
        .threading = wish && wish->threading ? wish->threading : FI_THREAD_SAFE,
        .control_progress = FI_PROGRESS_AUTO,
        .data_progress = wish && wish->data_progress ? wish->data_progress : FI_PROGRESS_AUTO,
        .resource_mgmt = FI_RM_ENABLED,
        .av_type = wish && wish->av_type ? wish->av_type : FI_AV_TABLE,
        .mr_key_size = 8,
        .cq_data_size = 4,
        .cq_cnt = 2,
        .ep_cnt = 1,
        .tx_ctx_cnt = 1,
        .rx_ctx_cnt = 1,
        .max_ep_tx_ctx = 1,
        .max_ep_rx_ctx = 1,
        .cntr_cnt = 1,
        .mr_iov_limit = 1,
        .caps = DOMAIN_CAPS,
        .max_err_data = MAX_CAUSE,
    };
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **result) {
    static const struct fi_info NO_HINTS;
    if (!hints) hints = &NO_HINTS;
    if (node || service || !can_satisfy(hints)) return -FI_ENODATA;
    struct fi_info *info = *result = allocate_info(hints->dest_addr);
    if (!info) return -FI_ENOMEM;
    /* Unless it is asked for, a receive's source address means nothing, and may be anything. */
    info->caps = hints->caps && !(hints->caps & FI_DIRECTED_RECV) ? CAPS & ~FI_DIRECTED_RECV : CAPS;
    if (hints->dest_addr) memcpy(info->dest_addr, hints->dest_addr, info->dest_addrlen = ADDRESS_SIZE);
    /* MPICH asks for it only for the sake of RMA, which it will not use. The answer shows that it is not had.
     */
    uint64_t op_flags = hints->tx_attr ? hints->tx_attr->op_flags & ~FI_DELIVERY_COMPLETE : 0;
    *info->tx_attr = (struct fi_tx_attr){.caps = TRANSMIT_CAPS,
                                         .op_flags = op_flags,
                                         .msg_order = FI_ORDER_SAS,
                                         .inject_size = MAX_INJECT,
                                         .size = QUEUE_SIZE,
                                         .iov_limit = MAX_GATHER};
    *info->rx_attr = (struct fi_rx_attr){.caps = info->caps & RECEIVE_CAPS,
                                         .op_flags = hints->rx_attr ? hints->rx_attr->op_flags : 0,
                                         .msg_order = FI_ORDER_SAS,
                                         .size = QUEUE_SIZE,
                                         .iov_limit = 1};
    uint64_t format = hints->ep_attr ? hints->ep_attr->mem_tag_format : 0;
    *info->ep_attr = (struct fi_ep_attr){.type = FI_EP_RDM,
                                         .protocol_version = 1,
                                         .max_msg_size = MAX_MESSAGE,
                                         .mem_tag_format = format ? format : UINT64_C(0xAAAAAAAAAAAAAAAA),
                                         .tx_ctx_cnt = 1,
                                         .rx_ctx_cnt = 1};
    describe_domain(info->domain_attr, hints->domain_attr);
    return 0;
}

static void clean_up(void) {}

/* libfabric passes over a provider that claims an older interface than the program asks for. What we use of
 * it has not changed, so we claim the caller's own; or, if that hides its symbols, any of the present series.
 */
__attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void) {
    static struct fi_provider provider = {.version = FI_VERSION(1, 0),
                                          .name = PROVIDER_NAME,
                                          .getinfo = get_info,
                                          .fabric = fabric_open,
                                          .cleanup = clean_up};
    uint32_t (*version)(void) = (uint32_t(*)(void))symbol_near(__builtin_return_address(0), "fi_version");
    provider.fi_version = version ? version() : FI_VERSION(2, 0xFFFF);
    return &provider;
}
