/* libfabric's rules for what a provider says of itself, and for the objects around an endpoint. */
#include "sides.h"

#include <poll.h>
#include <rdma/fi_collective.h>

static void only_what_is_asked_for_is_turned_on(void) {
    uint64_t everywhere = FI_LOCAL_COMM | FI_REMOTE_COMM;
    struct fi_info *info = info_for(FI_TAGGED | FI_SEND);
    CHECK(info->caps == (FI_TAGGED | FI_SEND | everywhere) && info->src_addr && info->src_addrlen == ADDRESS);
    fi_freeinfo(info);
    info = info_for(FI_RMA);
    CHECK(info->caps == (FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | everywhere));
    struct fi_info *answer;
    info->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    CHECK(!fi_getinfo(fi_version(), NULL, NULL, 0, info, &answer));
    CHECK(answer->tx_attr->op_flags == FI_DELIVERY_COMPLETE);
    fi_freeinfo(answer);
    info->tx_attr->op_flags = FI_COMMIT_COMPLETE;
    CHECK(fi_getinfo(fi_version(), NULL, NULL, 0, info, &answer) == -FI_ENODATA);
    fi_freeinfo(info);
}

/* A table of calls begins with its size. */
static void no_slot_is_null(void) {
    const struct fid_ep *ep = a.ep;
    const void *tables[] = {ep->fid.ops,   ep->ops,      ep->cm,         ep->msg,   ep->rma,
                            ep->tagged,    ep->atomic,   ep->collective, a.av->ops, a.sent->ops,
                            a.domain->ops, a.domain->mr, a.fabric->ops};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
        const uintptr_t *words = tables[i];
        for (size_t slot = 1; slot < *words / sizeof *words; slot++) CHECK(words[slot]);
    }
    CHECK(fi_shutdown(a.ep, 0) == -FI_ENOSYS && fi_barrier(a.ep, 0, NULL) == -FI_ENOSYS);
}

static void each_address_has_its_own_error_and_takes_the_lowest_index(void) {
    char names[3][ADDRESS] = {"no address"}, found[ADDRESS];
    memcpy(names[1], a.name, ADDRESS);
    memcpy(names[2], b.name, ADDRESS);
    fi_addr_t numbers[3];
    int errors[3];
    CHECK(fi_av_insert(a.av, names, 3, numbers, FI_SYNC_ERR, errors) == 2);
    CHECK(errors[0] == FI_EINVAL && !errors[1] && !errors[2]);
    CHECK(numbers[0] == FI_ADDR_NOTAVAIL && numbers[1] == 1 && numbers[2] == 2);
    CHECK(!fi_av_remove(a.av, &numbers[1], 1, 0) && fi_inject(a.ep, "", 0, 1) == -FI_EINVAL);
    CHECK(insert(&a, b.name) == 1);
    CHECK(!fi_av_lookup(a.av, 1, found, &(size_t){ADDRESS}) && !memcmp(found, b.name, ADDRESS));
}

static int descriptor_of(struct fid *fid) {
    int fd;
    CHECK(!fi_control(fid, FI_GETWAIT, &fd));
    return fd;
}

static bool is_readable(int fd, int timeout) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout) == 1;
}

/* They go on until they come by a direct ring or link. */
static void a_descriptor_wakes_its_program_for_each_message(void) {
    struct fid *queue = &b.received->fid;
    struct fi_cq_tagged_entry entry;
    for (int i = 0; i < 300; i++) {
        CHECK(!fi_recv(b.ep, room, 1, NULL, FI_ADDR_UNSPEC, NULL));
        while (fi_trywait(b.fabric, &queue, 1)) CHECK(fi_cq_read(b.received, &entry, 1) == -FI_EAGAIN);
        CHECK(!fi_inject(a.ep, "x", 1, a.other) && is_readable(descriptor_of(queue), PATIENCE));
        while (fi_cq_read(b.received, &entry, 1) != 1)
            CHECK(fi_trywait(b.fabric, &queue, 1) || is_readable(descriptor_of(queue), PATIENCE));
    }
    CHECK(!fi_cq_signal(b.received) && fi_cq_sread(b.received, &entry, 1, NULL, -1) == -FI_EAGAIN);
}

static void counters_count_what_has_no_completion_too(struct fi_info *info) {
    struct fid_cntr *sends, *receives;
    struct fi_cntr_attr attr = {.wait_obj = FI_WAIT_FD};
    char name[ADDRESS];
    struct fid_ep *ep = open_endpoint(&a, info, name);
    fi_addr_t itself = insert(&a, name);
    CHECK(!fi_cntr_open(a.domain, &attr, &sends, NULL) && !fi_cntr_open(a.domain, &attr, &receives, NULL));
    CHECK(!fi_ep_bind(ep, &sends->fid, FI_SEND) && !fi_ep_bind(ep, &receives->fid, FI_RECV));
    for (int i = 0; i < 3; i++) CHECK(!fi_inject(ep, "xy", 2, itself));
    CHECK(!fi_cntr_wait(sends, 3, PATIENCE) && fi_cntr_wait(sends, 4, 0) == -FI_ETIMEDOUT);
    for (size_t size = 3; size; size--) CHECK(!fi_recv(ep, room, size, NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(fi_cntr_wait(receives, 3, PATIENCE) == -FI_EAVAIL && is_readable(descriptor_of(&receives->fid), 0));
    CHECK(fi_cntr_read(receives) == 2 && fi_cntr_readerr(receives) == 1);
    CHECK(!fi_cntr_set(sends, 10) && !fi_cntr_add(sends, 5) && fi_cntr_read(sends) == 15);
    CHECK(fi_close(&sends->fid) == -FI_EBUSY && !fi_close(&ep->fid));
    CHECK(!fi_close(&sends->fid) && !fi_close(&receives->fid));
}

static void an_event_queue_gives_back_what_was_written(void) {
    struct fid_eq *eq;
    uint32_t kind;
    CHECK(!fi_eq_open(a.fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_FD}, &eq, NULL));
    CHECK(fi_eq_sread(eq, &kind, room, 9, 1, 0) == -FI_EAGAIN && !is_readable(descriptor_of(&eq->fid), 0));
    CHECK(fi_eq_write(eq, FI_NOTIFY, "event", 6, 0) == 6 && is_readable(descriptor_of(&eq->fid), 0));
    CHECK(fi_eq_read(eq, &kind, room, 9, FI_PEEK) == 6 && fi_eq_read(eq, &kind, room, 9, 0) == 6);
    CHECK(kind == FI_NOTIFY && !strcmp(room, "event") && fi_eq_read(eq, &kind, room, 9, 0) == -FI_EAGAIN);
    CHECK(!fi_close(&eq->fid));
}

static void an_endpoint_may_have_its_old_address_again(const char *socket) {
    struct fi_info *info = info_for(FI_MSG);
    memcpy(info->src_addr, b.name, ADDRESS);
    close_side(&b);
    open_side(&b, info, socket);
    CHECK(!memcmp(info->src_addr, b.name, ADDRESS));
    fi_freeinfo(info);
    CHECK(!fi_inject(b.ep, "again", 6, insert(&b, a.name)));
    CHECK(!fi_recv(a.ep, room, 6, NULL, FI_ADDR_UNSPEC, NULL) && completion(a.received).len == 6);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct fi_info *info = info_for(FI_MSG);
    open_both(info, argv);
    only_what_is_asked_for_is_turned_on();
    no_slot_is_null();
    each_address_has_its_own_error_and_takes_the_lowest_index();
    a_descriptor_wakes_its_program_for_each_message();
    an_event_queue_gives_back_what_was_written();
    an_endpoint_may_have_its_old_address_again(argv[2]);
    counters_count_what_has_no_completion_too(info);
    close_side(&a);
    close_side(&b);
    fi_freeinfo(info);
}
