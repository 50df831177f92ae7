/* libfabric's messages, as no MPI library sends them. */
#include "sides.h"

#define TOP (UINT64_C(1) << 63)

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

static void multi_receive_buffers_fill_one_after_the_other(void) {
    size_t least = 100;
    CHECK(!fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    for (char *start = room; start < room + 3 * 1024; start += 1024) {
        struct fi_msg buffer = {&(struct iovec){start, 1024}, .iov_count = 1, .addr = FI_ADDR_UNSPEC,
                                .context = start};
        CHECK(!fi_recvmsg(b.ep, &buffer, FI_MULTI_RECV));
    }
    for (int i = 0; i < 11; i++) CHECK(!fi_inject(a.ep, large + i, 97, a.other));
    for (int i = 0; i < 11; i++) {
        struct fi_cq_tagged_entry entry = completion(b.received);
        CHECK(entry.buf == room + i / 10 * 1024 + i % 10 * 97 && !memcmp(entry.buf, large + i, 97));
        CHECK(!(entry.flags & FI_MULTI_RECV) == (i != 9));
    }
    for (char *start = room + 2 * 1024; start > room; start -= 1024) {
        CHECK(!fi_cancel(&b.ep->fid, start));
        struct fi_cq_err_entry entry = failure(b.received);
        CHECK(entry.err == FI_ECANCELED && entry.op_context == start);
    }
}

static void a_message_that_is_too_long_fills_its_buffer(void) {
    for (size_t size = 100; size <= sizeof large; size *= 100) {
        memset(room, 0, 64);
        CHECK(!fi_trecv(b.ep, room, 50, NULL, b.other, 1, 0, NULL));
        CHECK(!fi_tsend(a.ep, large + 9, size, NULL, a.other, 1, NULL));
        struct fi_cq_err_entry entry = failure(b.received);
        CHECK(entry.err == FI_ETRUNC && entry.len == 50 && entry.olen == size - 50 && entry.tag == 1);
        CHECK(!memcmp(room, large + 9, 50) && !room[50]);
        completion(a.sent);
    }
}

static void send_at_level(size_t size, uint64_t level) {
    struct fi_msg_tagged message = {&(struct iovec){large, size}, .iov_count = 1, .addr = a.other, .tag = 2};
    CHECK(!fi_tsendmsg(a.ep, &message, level));
}

static void only_a_long_send_or_one_that_asks_to_waits_for_its_receive(void) {
    const struct {
        size_t size;
        uint64_t level;
        bool waits;
    } CASES[] = {{8, FI_TRANSMIT_COMPLETE, false},
                 {20000, FI_DELIVERY_COMPLETE, false},
                 {8, FI_MATCH_COMPLETE, true},
                 {sizeof large, FI_DELIVERY_COMPLETE, true}};
    for (int i = 0; i < 4; i++) {
        send_at_level(CASES[i].size, CASES[i].level);
        CHECK(CASES[i].waits ? stays_empty(a.sent) : completion(a.sent).flags == (FI_TAGGED | FI_SEND));
        CHECK(!fi_trecv(b.ep, room, sizeof room, NULL, b.other, 2, 0, NULL));
        if (CASES[i].waits) completion(a.sent);
        CHECK(!memcmp(room, large, CASES[i].size) && completion(b.received).len == CASES[i].size);
    }
}

/* Flow control lets only the envelope of the last one through, until others are received. */
static void a_short_send_is_delivered_only_once_its_payload_is(void) {
    struct fi_msg_tagged message = {&(struct iovec){large, 60000}, .iov_count = 1, .addr = a.other,
                                    .tag = 100};
    do {
        CHECK(++message.tag < 2000 && !fi_tsendmsg(a.ep, &message, FI_DELIVERY_COMPLETE));
    } while (!stays_empty(a.sent));
    for (uint64_t tag = 101; tag <= message.tag; tag++) {
        if (tag == message.tag) completion(a.sent);
        CHECK(!fi_trecv(b.ep, room, sizeof room, NULL, b.other, tag, 0, NULL));
        CHECK(completion(b.received).len == 60000 && !memcmp(room, large, 60000));
    }
}

static void a_receipt_completes_the_send_that_it_is_for(struct fi_info *info) {
    char name[ADDRESS];
    struct fid_ep *b2 = open_endpoint(&b, info, name);
    struct fi_msg_tagged first = {.addr = insert(&a, name), .context = &first};
    struct fi_msg_tagged later = {.addr = a.other, .context = &later};
    CHECK(!fi_tsendmsg(a.ep, &first, FI_MATCH_COMPLETE));
    for (int i = 0; i < 40; i++) {
        CHECK(!fi_tsendmsg(a.ep, &later, i < 30 ? FI_MATCH_COMPLETE : FI_DELIVERY_COMPLETE));
        CHECK(!fi_trecv(b.ep, NULL, 0, NULL, b.other, 0, 0, NULL) && completion(b.received).flags);
        CHECK(completion(a.sent).op_context == &later);
    }
    CHECK(!fi_close(&b2->fid) && failure(a.sent).op_context == &first);
}

static void endpoints_of_one_domain_keep_their_messages_apart(struct fi_info *info) {
    char names[2][ADDRESS];
    struct fid_ep *a2 = open_endpoint(&a, info, names[0]), *b2 = open_endpoint(&b, info, names[1]);
    fi_addr_t to_b2 = insert(&a, names[1]), from_a2 = insert(&b, names[0]);
    CHECK(!fi_tinject(a.ep, "1", 1, a.other, 6) && !fi_tinject(a2, "2", 1, a.other, 6));
    CHECK(!fi_tinject(a.ep, "3", 1, to_b2, 6) && !fi_tinject(a2, "4", 1, to_b2, 6));
    CHECK(!fi_trecv(b2, room, 1, NULL, from_a2, 6, 0, NULL) && completion(b.received).len);
    CHECK(!fi_trecv(b2, room + 1, 1, NULL, FI_ADDR_UNSPEC, 6, 0, NULL) && completion(b.received).len);
    CHECK(!fi_trecv(b.ep, room + 2, 1, NULL, from_a2, 6, 0, NULL) && completion(b.received).len);
    CHECK(!fi_trecv(b.ep, room + 3, 1, NULL, b.other, 6, 0, NULL) && completion(b.received).len);
    CHECK(!memcmp(room, "4321", 4));
    /* Closing drops an endpoint's receives and unmatched sends, and leaves no sender waiting. */
    CHECK(!fi_trecv(b2, room, 1, NULL, from_a2, 7, 0, NULL) && !fi_close(&b2->fid));
    CHECK(!fi_tsend(a2, large, sizeof large, NULL, a.other, 8, NULL) && !fi_close(&a2->fid));
    CHECK(!fi_tsend(a.ep, large, sizeof large, NULL, to_b2, 7, room) &&
          completion(a.sent).op_context == room);
    struct fi_msg_tagged delivered = {.addr = to_b2};
    CHECK(!fi_tsendmsg(a.ep, &delivered, FI_DELIVERY_COMPLETE) && failure(a.sent).err == FI_EHOSTUNREACH);
    CHECK(stays_empty(b.received));
}

static void a_claimed_message_is_kept_for_its_claimant_or_discarded(void) {
    struct fi_context claim;
    struct fi_msg_tagged peek = {.addr = b.other, .tag = 1, .context = &claim};
    struct fi_cq_err_entry miss = {.err_data = "not to be written", .err_data_size = 18};
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_PEEK) && fi_cq_readerr(b.received, &miss, 0) == 1);
    CHECK(miss.err == FI_ENOMSG && !miss.err_data_size);
    for (size_t i = 0; i < 3; i++) CHECK(!fi_tsend(a.ep, large, sizeof large - i, NULL, a.other, 1, NULL));
    catch_up();
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_CLAIM) && completion(b.received).len == sizeof large);
    CHECK(!fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.other, .tag = 1}, FI_PEEK | FI_DISCARD));
    CHECK(completion(b.received).len == sizeof large - 1);
    CHECK(!fi_trecv(b.ep, room, 5, NULL, b.other, 1, 0, NULL) &&
          failure(b.received).olen == sizeof large - 7);
    peek.msg_iov = &(struct iovec){room, sizeof room};
    peek.iov_count = 1;
    CHECK(!fi_trecvmsg(b.ep, &peek, FI_CLAIM) && completion(b.received).len == sizeof large);
    CHECK(!memcmp(room, large, sizeof large) && fi_trecvmsg(b.ep, &peek, FI_CLAIM) == -FI_EINVAL);
    for (int i = 0; i < 3; i++) completion(a.sent);
}

static void bad_arguments_are_refused(void) {
    struct fi_msg message = {.addr = a.other};
    CHECK(fi_sendmsg(a.ep, &message, FI_FENCE) == -FI_EBADFLAGS);
    CHECK(fi_sendmsg(a.ep, &message, FI_COMMIT_COMPLETE) == -FI_EBADFLAGS);
    CHECK(fi_send(a.ep, "", 0, NULL, 77, NULL) == -FI_EINVAL);
    struct iovec wrapping[] = {{large, SIZE_MAX}, {large, 2}};
    CHECK(fi_sendv(a.ep, wrapping, NULL, 2, a.other, NULL) == -FI_EMSGSIZE);
    CHECK(fi_writev(a.ep, wrapping, NULL, 2, a.other, 0, 0, NULL) == -FI_EMSGSIZE);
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
    CHECK(argc == 3);
    struct fi_info *info = info_for(FI_MSG | FI_TAGGED | FI_DIRECTED_RECV);
    open_both(info, argv);
    char names[2][300];
    fi_av_straddr(b.av, a.name, names[0], &(size_t){sizeof *names});
    fi_av_straddr(b.av, b.name, names[1], &(size_t){sizeof *names});
    if (!fork()) _Exit(0);
    wait(NULL);
    all_of_the_tag_and_the_data_arrive_and_only_the_tag_is_matched();
    a_short_send_is_delivered_only_once_its_payload_is();
    gathered_parts_arrive_as_one_message();
    multi_receive_buffers_fill_one_after_the_other();
    a_message_that_is_too_long_fills_its_buffer();
    only_a_long_send_or_one_that_asks_to_waits_for_its_receive();
    a_receipt_completes_the_send_that_it_is_for(info);
    endpoints_of_one_domain_keep_their_messages_apart(info);
    a_claimed_message_is_kept_for_its_claimant_or_discarded();
    bad_arguments_are_refused();
    what_was_injected_outlives_its_sender_whose_end_is_then_an_error();
    close_side(&b);
    fi_freeinfo(info);
    printf("%s and %s\n", names[0], names[1]);
}
