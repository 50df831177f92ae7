/* Long reads and writes that are aborted midway leave nothing on the heap, at either end. */
#include "sides.h"

#include <time.h>

enum { KEY = 7, UNKNOWN_KEY = 8, WARM_UP = 8, ROUNDS = 100 };
enum { SLACK = ROUNDS * 128 }; /* bytes. A receive or a message that is left behind takes twice that */

size_t __sanitizer_get_current_allocated_bytes(void);

static char window[8 << 20], copy[sizeof window];
static struct fi_info *info_of_a, *info_of_b;

/* A second endpoint, under the same name each time, so that the number of endpoints does not grow. */
static struct fid_ep *reopen(struct side *side, struct fi_info *info) {
    char name[ADDRESS];
    struct fid_ep *ep = open_endpoint(side, info, name);
    memcpy(info->src_addr, name, ADDRESS);
    return ep;
}

static void round_trip(void) {
    CHECK(!fi_read(a.ep, room, 1, NULL, a.other, 0, KEY, NULL) && completion(a.sent).flags);
}

static void close_the_initiator_of_a_write(uint64_t key) {
    struct fid_ep *ep = reopen(&a, info_of_a);
    CHECK(!fi_write(ep, copy, sizeof copy, NULL, a.other, 0, key, NULL) && !fi_close(&ep->fid));
    /* The write may have completed before the endpoint closed. */
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_read(a.sent, &entry, 1) == -FI_EAVAIL) CHECK(fi_cq_readerr(a.sent, &entry, 0) == 1);
}

static void abort_a_granted_write(void) { close_the_initiator_of_a_write(KEY); }
static void abort_a_refused_write(void) { close_the_initiator_of_a_write(UNKNOWN_KEY); }

/* Once the first bytes have come, the rest may follow although the target has refused the read. */
static void abort_a_read_at_its_target(void) {
    struct fid_ep *ep = reopen(&b, info_of_b);
    fi_addr_t target = insert(&a, info_of_b->src_addr);
    struct fi_cq_err_entry entry = {0};
    window[0] = 1;
    copy[0] = 0;
    CHECK(!fi_read(a.ep, copy, sizeof copy, NULL, target, 0, KEY, NULL));
    while (!*(volatile char *)copy) CHECK(fi_cq_read(a.sent, NULL, 0) != -FI_EAVAIL);
    CHECK(!fi_close(&ep->fid));
    if (fi_cq_sread(a.sent, &entry, 1, NULL, PATIENCE) != 1) CHECK(fi_cq_readerr(a.sent, &entry, 0) == 1);
    CHECK(!fi_av_remove(a.av, &target, 1, 0));
}

static void repeat(void (*abort_one)(void), int rounds) {
    while (rounds--) abort_one(), round_trip();
}

static bool leaves_nothing(void (*abort_one)(void)) {
    repeat(abort_one, WARM_UP);
    size_t before = __sanitizer_get_current_allocated_bytes();
    repeat(abort_one, ROUNDS);
    for (time_t end = time(NULL) + PATIENCE / 1000; time(NULL) < end; round_trip())
        if (__sanitizer_get_current_allocated_bytes() < before + SLACK) return true;
    fprintf(stderr, "the heap has grown by %zu bytes\n", __sanitizer_get_current_allocated_bytes() - before);
    return false;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct fid_mr *region;
    info_of_a = info_for(FI_RMA);
    info_of_b = info_for(FI_RMA);
    open_both(info_of_a, argv);
    CHECK(!fi_mr_reg(b.domain, window, sizeof window, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &region,
                     NULL));
    round_trip();
    CHECK(leaves_nothing(abort_a_granted_write));
    CHECK(leaves_nothing(abort_a_refused_write));
    CHECK(leaves_nothing(abort_a_read_at_its_target));
    CHECK(!fi_close(&region->fid));
    close_side(&a);
    close_side(&b);
    fi_freeinfo(info_of_a);
    fi_freeinfo(info_of_b);
}
