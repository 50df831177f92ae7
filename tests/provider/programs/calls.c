/* libfabric's calls, as no MPI library makes them. Two endpoints, on the daemons that the arguments name. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__LINE__, #condition))
#define TOP (UINT64_C(1) << 63)

static void failed(int line, const char *condition) {
    fprintf(stderr, "line %d: %s is false\n", line, condition);
    _Exit(1);
}

static struct side {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *sent, *received;
    struct fid_ep *ep;
    char name[65];
    fi_addr_t other;
} a, b;
static char large[1 << 20], room[1 << 20];

static void open_side(struct side *side, struct fi_info *info, const char *socket) {
    struct fi_cq_attr format = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    size_t size = 1;
    setenv("FABRIC_SOCKET", socket, 1);
    CHECK(!fi_fabric(info->fabric_attr, &side->fabric, NULL));
    CHECK(!fi_domain(side->fabric, info, &side->domain, NULL));
    CHECK(!fi_av_open(side->domain, &(struct fi_av_attr){0}, &side->av, NULL));
    CHECK(!fi_cq_open(side->domain, &format, &side->sent, NULL));
    CHECK(!fi_cq_open(side->domain, &format, &side->received, NULL));
    CHECK(!fi_endpoint(side->domain, info, &side->ep, NULL));
    CHECK(fi_send(side->ep, "", 0, NULL, 0, NULL) == -FI_EOPBADSTATE && fi_enable(side->ep) == -FI_ENOCQ);
    CHECK(!fi_ep_bind(side->ep, &side->sent->fid, FI_TRANSMIT));
    CHECK(!fi_ep_bind(side->ep, &side->received->fid, FI_RECV));
    CHECK(!fi_ep_bind(side->ep, &side->av->fid, 0) && !fi_enable(side->ep));
    CHECK(fi_getname(&side->ep->fid, side->name, &size) == -FI_ETOOSMALL);
    CHECK(!fi_getname(&side->ep->fid, side->name, &size));
}

static void close_side(struct side *side) {
    CHECK(fi_close(&side->domain->fid) == -FI_EBUSY && fi_close(&side->av->fid) == -FI_EBUSY);
    struct fid *all[] = {&side->ep->fid, &side->sent->fid,   &side->received->fid,
                         &side->av->fid, &side->domain->fid, &side->fabric->fid};
    for (int i = 0; i < 6; i++) CHECK(!fi_close(all[i]));
}

static struct fi_cq_tagged_entry completion(struct fid_cq *cq) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, 30000) == 1);
    return entry;
}

static struct fi_cq_err_entry failure(struct fid_cq *cq) {
    struct fi_cq_err_entry entry = {0};
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, 30000) == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
    return entry;
}

/* Returns once all that `a` has sent is at `b`. */
static void catch_up(void) {
    CHECK(!fi_tinject(a.ep, "", 0, a.other, UINT64_MAX));
    CHECK(!fi_trecv(b.ep, NULL, 0, NULL, b.other, UINT64_MAX, 0, NULL));
    CHECK(completion(b.received).flags == (FI_TAGGED | FI_RECV));
}

static void all_of_the_tag_and_the_data_arrive_and_only_the_tag_is_matched(void) {
    for (uint64_t i = 0; i < 40; i++)
        CHECK(!fi_tinjectdata(a.ep, &i, 8, UINT32_MAX - i, a.other, (i % 2 ? TOP : 0) | i / 2));
    catch_up();
    for (uint64_t i = 40, got; i--;) {
        uint64_t tag = (i % 2 ? TOP : 0) | i / 2;
        CHECK(!fi_trecv(b.ep, &got, 8, NULL, FI_ADDR_UNSPEC, tag | TOP, i % 2 ? 0 : TOP, &got));
        struct fi_cq_tagged_entry entry = completion(b.received);
        CHECK(got == i && entry.tag == tag && entry.data == UINT32_MAX - i &&
              entry.flags & FI_REMOTE_CQ_DATA);
    }
}

static void gathered_parts_arrive_as_one_message(void) {
    for (size_t size = 10; size < sizeof large; size *= 300) {
        struct iovec parts[] = {{large, 3}, {NULL, 0}, {large + 3, size - 3}};
        CHECK(!fi_sendv(a.ep, parts, NULL, 3, a.other, parts));
        CHECK(!fi_recv(b.ep, room, sizeof room, NULL, b.other, NULL));
        CHECK(completion(b.received).len == size && !memcmp(room, large, size));
        CHECK(completion(a.sent).op_context == parts);
    }
}

static void a_multi_receive_buffer_fills_in_order_and_is_then_released(void) {
    size_t least = 100;
    struct fi_msg buffer = {&(struct iovec){room, 1024}, .iov_count = 1, .addr = FI_ADDR_UNSPEC,
                            .context = room};
    CHECK(!fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    for (int i = 0; i < 11; i++) CHECK(!fi_inject(a.ep, large + i, 96, a.other));
    for (int i = 0; i < 11; i++) {
        if (i % 10 == 0) CHECK(!fi_recvmsg(b.ep, &buffer, FI_MULTI_RECV));
        struct fi_cq_tagged_entry entry = completion(b.received);
        CHECK(entry.buf == room + i % 10 * 96 && !memcmp(entry.buf, large + i, 96));
        CHECK(!(entry.flags & FI_MULTI_RECV) == (i != 9));
    }
    CHECK(!fi_cancel(&b.ep->fid, room) && failure(b.received).err == FI_ECANCELED);
}

static void a_claimed_message_is_kept_for_its_claimant_or_discarded(void) {
    struct fi_context claim;
    struct fi_msg_tagged peek = {.addr = b.other, .tag = 1, .context = &claim};
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_PEEK) && failure(b.received).err == FI_ENOMSG);
    for (size_t i = 0; i < 3; i++) CHECK(!fi_tsend(a.ep, large, sizeof large - i, NULL, a.other, 1, NULL));
    catch_up();
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_CLAIM) && completion(b.received).len == sizeof large);
    CHECK(!fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.other, .tag = 1}, FI_PEEK | FI_DISCARD));
    CHECK(completion(b.received).len == sizeof large - 1);
    CHECK(!fi_trecv(b.ep, room, 5, NULL, b.other, 1, 0, NULL) &&
          failure(b.received).olen == sizeof large - 2);
    peek.msg_iov = &(struct iovec){room, sizeof room};
    peek.iov_count = 1;
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_CLAIM) && completion(b.received).len == sizeof large);
    CHECK(!memcmp(room, large, sizeof large) && fi_trecvmsg(b.ep, &peek, FI_CLAIM) == -FI_EINVAL);
    for (int i = 0; i < 3; i++) completion(a.sent);
}

static void bad_arguments_are_refused(void) {
    char junk[64] = "no address";
    fi_addr_t number;
    CHECK(fi_av_insert(a.av, junk, 1, &number, 0, NULL) == 0 && number == FI_ADDR_NOTAVAIL);
    CHECK(fi_send(a.ep, "", 0, NULL, 77, NULL) == -FI_EINVAL);
    CHECK(fi_inject(a.ep, large, 1025, a.other) == -FI_EMSGSIZE);
}

static void what_was_injected_outlives_its_sender_whose_end_is_then_an_error(void) {
    for (int i = 0; i < 600; i++)
        while (fi_tinject(a.ep, large + i, 1024, a.other, 3) == -FI_EAGAIN) continue;
    CHECK(!fi_tsend(a.ep, large, sizeof large, NULL, a.other, 4, NULL));
    CHECK(!fi_trecv(a.ep, room, 1, NULL, a.other, 4, 0, NULL));
    close_side(&a);
    for (int i = 0; i < 600; i++) {
        CHECK(!fi_trecv(b.ep, room, 1024, NULL, b.other, 3, 0, NULL));
        CHECK(completion(b.received).len == 1024 && !memcmp(room, large + i, 1024));
    }
    CHECK(!fi_trecv(b.ep, room, 1, NULL, b.other, 5, 0, NULL));
    struct fi_cq_err_entry error = failure(b.received);
    CHECK(error.err == FI_EHOSTUNREACH);
    CHECK(strstr(fi_cq_strerror(b.received, error.prov_errno, error.err_data, NULL, 0), "clos"));
}

int main(int argc, char **argv) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_RMA;
    CHECK(argc == 3 && fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info) == -FI_ENODATA);
    hints->caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV;
    CHECK(!fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
    for (size_t i = 0; i < sizeof large; i++) large[i] = (char)(i * i >> 5);
    open_side(&a, info, argv[1]);
    open_side(&b, info, argv[2]);
    CHECK(fi_av_insert(a.av, b.name, 1, &a.other, 0, NULL) == 1);
    CHECK(fi_av_insert(b.av, a.name, 1, &b.other, 0, NULL) == 1);
    if (!fork()) _Exit(0);
    wait(NULL);
    all_of_the_tag_and_the_data_arrive_and_only_the_tag_is_matched();
    gathered_parts_arrive_as_one_message();
    a_multi_receive_buffer_fills_in_order_and_is_then_released();
    a_claimed_message_is_kept_for_its_claimant_or_discarded();
    bad_arguments_are_refused();
    what_was_injected_outlives_its_sender_whose_end_is_then_an_error();
    close_side(&b);
    fi_freeinfo(info);
    fi_freeinfo(hints);
    printf("%s and %s\n", a.name, b.name);
}
