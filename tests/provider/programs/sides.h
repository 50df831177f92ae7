/* What the programs share that call libfabric themselves. A side is a domain with an endpoint. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))

enum { PATIENCE = 30000, ADDRESS = 56 };

static inline void failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: %s is false\n", file, line, condition);
    _Exit(1);
}

static struct side {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *sent, *received;
    struct fid_ep *ep;
    char name[ADDRESS];
    fi_addr_t other;
} a, b;
static char large[1 << 20], room[1 << 20];

static inline struct fi_info *info_for(uint64_t caps) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = caps;
    CHECK(!fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
    return info;
}

/* Another one on the side's address vector and queues. */
static inline struct fid_ep *open_endpoint(struct side *side, struct fi_info *info, char name[ADDRESS]) {
    struct fid_ep *ep;
    size_t size = 1;
    CHECK(!fi_endpoint(side->domain, info, &ep, NULL));
    CHECK(fi_send(ep, "", 0, NULL, 0, NULL) == -FI_EOPBADSTATE && fi_enable(ep) == -FI_ENOCQ);
    CHECK(!fi_ep_bind(ep, &side->sent->fid, FI_TRANSMIT) && !fi_ep_bind(ep, &side->received->fid, FI_RECV));
    CHECK(!fi_ep_bind(ep, &side->av->fid, 0) && !fi_enable(ep));
    CHECK(fi_getname(&ep->fid, name, &size) == -FI_ETOOSMALL && size == ADDRESS);
    CHECK(!fi_getname(&ep->fid, name, &size));
    return ep;
}

static inline void open_side(struct side *side, struct fi_info *info, const char *socket) {
    struct fi_cq_attr format = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
    setenv("FABRIC_SOCKET", socket, 1);
    CHECK(!fi_fabric(info->fabric_attr, &side->fabric, NULL));
    CHECK(!fi_domain(side->fabric, info, &side->domain, NULL));
    CHECK(!fi_av_open(side->domain, &(struct fi_av_attr){0}, &side->av, NULL));
    CHECK(!fi_cq_open(side->domain, &format, &side->sent, NULL));
    CHECK(!fi_cq_open(side->domain, &format, &side->received, NULL));
    side->ep = open_endpoint(side, info, side->name);
}

static inline fi_addr_t insert(struct side *side, const char *name) {
    fi_addr_t number;
    CHECK(fi_av_insert(side->av, name, 1, &number, 0, NULL) == 1);
    return number;
}

/* `a` and `b`, on the daemons that the program's arguments name. */
static inline void open_both(struct fi_info *info, char **argv) {
    for (size_t i = 0; i < sizeof large; i++) large[i] = (char)(i * i >> 5);
    open_side(&a, info, argv[1]);
    open_side(&b, info, argv[2]);
    a.other = insert(&a, b.name);
    b.other = insert(&b, a.name);
}

static inline void close_side(struct side *side) {
    CHECK(fi_close(&side->domain->fid) == -FI_EBUSY && fi_close(&side->av->fid) == -FI_EBUSY);
    CHECK(fi_close(&side->sent->fid) == -FI_EBUSY);
    struct fid *all[] = {&side->ep->fid, &side->sent->fid,   &side->received->fid,
                         &side->av->fid, &side->domain->fid, &side->fabric->fid};
    for (int i = 0; i < 6; i++) CHECK(!fi_close(all[i]));
}

static inline struct fi_cq_tagged_entry completion(struct fid_cq *cq) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE) == 1);
    return entry;
}

static inline struct fi_cq_err_entry failure(struct fid_cq *cq) {
    struct fi_cq_err_entry entry = {0};
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
    return entry;
}

static inline bool stays_empty(struct fid_cq *cq) {
    struct fi_cq_tagged_entry entry;
    return fi_cq_sread(cq, &entry, 1, NULL, 50) == -FI_EAGAIN;
}
