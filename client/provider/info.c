/* The provider's entry point, and its answer to fi_getinfo.
 *
 * The provider is not linked to libfabric, because an MPI library may bring its own copy: older or newer than
 * our headers, under any file name, or linked in statically. */
#include "address.h"
#include "endpoint.h"
#include "wire.h"

#define MESSAGE_CAPS (FI_MSG | FI_TAGGED)
#define ACCESS_CAPS (FI_RMA | FI_ATOMIC)
#define MESSAGE_SIDES (FI_SEND | FI_RECV)
#define ACCESS_SIDES (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define TRANSMIT_CAPS (MESSAGE_CAPS | ACCESS_CAPS | FI_SEND | FI_READ | FI_WRITE)
#define RECEIVE_CAPS                                                                                         \
    (MESSAGE_CAPS | ACCESS_CAPS | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV |               \
     FI_DIRECTED_RECV | FI_RMA_EVENT)
#define DOMAIN_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS | FI_REMOTE_CQ_DATA)
/* Among reads, writes and atomics, the order holds for those of up to MAX_OPERANDS bytes. */
#define ORDERS                                                                                               \
    (FI_ORDER_SAS | FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_RMA_RAR |           \
     FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |    \
     FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

enum { MANY = 1 << 16 }; /* the stated limit for objects whose number only memory limits */
/* Bytes for each part of an fi_info. A newer libfabric copies the parts at its own, larger sizes. */
enum { BLOCK_SIZE = 1024 };

/* libfabric's interface to providers. It is declared here because some packages of the headers leave it
 * out. */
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

/* A capability that is asked for without a direction gets all of its directions. A program that asks for no
 * primary capability gets all of them. */
uint64_t caps_implied(uint64_t asked) {
    if (!asked) return CAPS;
    if (!(asked & (MESSAGE_CAPS | ACCESS_CAPS))) asked |= MESSAGE_CAPS | ACCESS_CAPS;
    if (asked & MESSAGE_CAPS && !(asked & MESSAGE_SIDES)) asked |= MESSAGE_SIDES;
    if (asked & ACCESS_CAPS && !(asked & ACCESS_SIDES)) asked |= ACCESS_SIDES;
    return asked | DOMAIN_CAPS;
}

static bool supports_tx(const struct fi_tx_attr *wanted) {
    return !(wanted->caps & ~CAPS) && !(wanted->op_flags & ~TRANSMIT_FLAGS) &&
           !(wanted->msg_order & ~ORDERS) && !wanted->comp_order && wanted->inject_size <= INJECT_SIZE &&
           wanted->size <= QUEUE_SIZE && wanted->iov_limit <= IOV_LIMIT && wanted->rma_iov_limit <= 1;
}

static bool supports_rx(const struct fi_rx_attr *wanted) {
    return !(wanted->caps & ~CAPS) && !(wanted->op_flags & ~RECEIVE_FLAGS) &&
           !(wanted->msg_order & ~ORDERS) && !wanted->comp_order && wanted->size <= QUEUE_SIZE &&
           wanted->iov_limit <= 1;
}

static bool supports_endpoint(const struct fi_ep_attr *wanted) {
    return (wanted->type == FI_EP_UNSPEC || wanted->type == FI_EP_RDM) &&
           wanted->protocol == FI_PROTO_UNSPEC && wanted->max_msg_size <= MAX_MESSAGE &&
           wanted->max_order_raw_size <= MAX_OPERANDS && wanted->max_order_war_size <= MAX_OPERANDS &&
           wanted->max_order_waw_size <= MAX_OPERANDS && wanted->tx_ctx_cnt <= 1 && wanted->rx_ctx_cnt <= 1 &&
           !wanted->auth_key_size;
}

static bool supports_domain(const struct fi_domain_attr *wanted) {
    return is_ours(wanted->name) && wanted->cq_data_size <= 4 && wanted->mr_key_size <= 8 &&
           wanted->mr_iov_limit <= 1 && wanted->ep_cnt <= MAX_ENDPOINTS && wanted->max_ep_tx_ctx <= 1 &&
           wanted->max_ep_rx_ctx <= 1 && !wanted->max_ep_stx_ctx && !wanted->max_ep_srx_ctx &&
           !(wanted->caps & ~DOMAIN_CAPS) && !wanted->auth_key_size;
}

static bool supports_hints(const struct fi_info *hints) {
    return !(hints->caps & ~CAPS) && hints->addr_format == FI_FORMAT_UNSPEC &&
           (!hints->src_addr || hints->src_addrlen == ADDRESS_SIZE) &&
           (!hints->dest_addr || hints->dest_addrlen == ADDRESS_SIZE) &&
           (!hints->tx_attr || supports_tx(hints->tx_attr)) &&
           (!hints->rx_attr || supports_rx(hints->rx_attr)) &&
           (!hints->ep_attr || supports_endpoint(hints->ep_attr)) &&
           (!hints->domain_attr || supports_domain(hints->domain_attr)) &&
           (!hints->fabric_attr || is_ours(hints->fabric_attr->name));
}

/* fi_freeinfo frees each structure, name and address separately, so each is a block of its own. */
static struct fi_info *allocate_info(bool with_destination) {
    enum { BLOCKS = 10 };
    void *blocks[BLOCKS] = {0};
    for (int i = 0; i < BLOCKS - !with_destination; i++)
        if (!(blocks[i] = calloc(1, BLOCK_SIZE))) {
            while (i--) free(blocks[i]);
            return NULL;
        }
    struct fi_info *info = blocks[0];
    info->tx_attr = blocks[1];
    info->rx_attr = blocks[2];
    info->ep_attr = blocks[3];
    info->domain_attr = blocks[4];
    info->fabric_attr = blocks[5];
    info->domain_attr->name = memcpy(blocks[6], PROVIDER_NAME, sizeof PROVIDER_NAME);
    info->fabric_attr->name = memcpy(blocks[7], PROVIDER_NAME, sizeof PROVIDER_NAME);
    info->src_addr = blocks[8];
    info->dest_addr = blocks[9];
    return info;
}

/* Where the provider supports every choice, it answers with the program's own. MPICH insists on the very
 * threading model that it has asked for. */
static void describe_domain(struct fi_domain_attr *domain, const struct fi_domain_attr *wanted,
                            uint32_t version) {
    int mr_mode = wanted ? wanted->mr_mode : 0;
    bool has_mode_bits = version >= FI_VERSION(1, 5) && mr_mode != MR_SCALABLE;
    *domain = (struct fi_domain_attr){
        .name = domain->name,
        .threading = wanted && wanted->threading ? wanted->threading : FI_THREAD_SAFE,
        .control_progress = FI_PROGRESS_AUTO,
        .data_progress = wanted && wanted->data_progress ? wanted->data_progress : FI_PROGRESS_AUTO,
        .resource_mgmt = FI_RM_ENABLED,
        .av_type = wanted && wanted->av_type ? wanted->av_type : FI_AV_TABLE,
        .mr_mode = mr_mode == MR_BASIC ? MR_BASIC
                   : has_mode_bits     ? 0
                                       : MR_SCALABLE,
        .mr_key_size = 8,
        .cq_data_size = 4,
        .cq_cnt = MANY,
        .ep_cnt = MAX_ENDPOINTS,
        .tx_ctx_cnt = MAX_ENDPOINTS,
        .rx_ctx_cnt = MAX_ENDPOINTS,
        .max_ep_tx_ctx = 1,
        .max_ep_rx_ctx = 1,
        .cntr_cnt = MANY,
        .mr_iov_limit = 1,
        .caps = DOMAIN_CAPS,
        .max_err_data = MAX_CAUSE,
        .mr_cnt = MANY,
    };
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **result) {
    static const struct fi_info NO_HINTS;
    if (!hints) hints = &NO_HINTS;
    if (node || service || !supports_hints(hints)) return -FI_ENODATA;
    struct fi_info *info = *result = allocate_info(hints->dest_addr);
    if (!info) return -FI_ENOMEM;
    info->caps = caps_implied(hints->caps);
    memcpy(info->src_addr, hints->src_addr ? hints->src_addr : ANY_ADDRESS, info->src_addrlen = ADDRESS_SIZE);
    if (hints->dest_addr) memcpy(info->dest_addr, hints->dest_addr, info->dest_addrlen = ADDRESS_SIZE);
    *info->tx_attr = (struct fi_tx_attr){.caps = info->caps & TRANSMIT_CAPS,
                                         .op_flags = hints->tx_attr ? hints->tx_attr->op_flags : 0,
                                         .msg_order = ORDERS,
                                         .inject_size = INJECT_SIZE,
                                         .size = QUEUE_SIZE,
                                         .iov_limit = IOV_LIMIT,
                                         .rma_iov_limit = 1};
    *info->rx_attr = (struct fi_rx_attr){.caps = info->caps & RECEIVE_CAPS,
                                         .op_flags = hints->rx_attr ? hints->rx_attr->op_flags : 0,
                                         .msg_order = ORDERS,
                                         .size = QUEUE_SIZE,
                                         .iov_limit = 1};
    uint64_t format = hints->ep_attr ? hints->ep_attr->mem_tag_format : 0;
    *info->ep_attr = (struct fi_ep_attr){.type = FI_EP_RDM,
                                         .protocol_version = 1,
                                         .max_msg_size = MAX_MESSAGE,
                                         .max_order_raw_size = MAX_OPERANDS,
                                         .max_order_war_size = MAX_OPERANDS,
                                         .max_order_waw_size = MAX_OPERANDS,
                                         .mem_tag_format = format ? format : UINT64_C(0xAAAAAAAAAAAAAAAA),
                                         .tx_ctx_cnt = 1,
                                         .rx_ctx_cnt = 1};
    describe_domain(info->domain_attr, hints->domain_attr, version);
    return 0;
}

static void clean_up(void) {}

/* libfabric skips a provider that claims an older interface version than the program asks for. The parts of
 * the interface that we use have not changed, so we claim the version of the libfabric that loads us. If that
 * libfabric hides its symbols, we claim the highest version of series 2. */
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
