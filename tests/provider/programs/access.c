/* Reads, writes and atomics from `a` on the memory of `b`, which never polls for them. */
#include "sides.h"

#include <complex.h>

enum { KEY = 7, READ_ONLY_KEY = 8, GUARD = 64 };

static struct {
    char before[GUARD];
    _Alignas(16) char bytes[sizeof large];
    char after[GUARD];
} window;

static struct fid_mr *expose(size_t size, uint64_t access, uint64_t key) {
    struct fid_mr *region;
    CHECK(!fi_mr_reg(b.domain, window.bytes, size, access, 0, key, 0, &region, NULL));
    return region;
}

static bool is_zero(const void *memory, size_t size) {
    return !*(const char *)memory && !memcmp(memory, (const char *)memory + 1, size - 1);
}

static void completion_means_that_the_bytes_are_there(void) {
    const size_t SIZES[] = {0, 1, 1024, 16384, 16385, 65537, sizeof large - 3};
    for (size_t i = 0; i < sizeof SIZES / sizeof *SIZES; i++) {
        size_t size = SIZES[i];
        memset(&window, 0, sizeof window);
        CHECK(!fi_write(a.ep, large, size, NULL, a.other, 3, KEY, large));
        struct fi_cq_tagged_entry entry = completion(a.sent);
        CHECK(entry.op_context == large && entry.flags == (FI_RMA | FI_WRITE));
        CHECK(!memcmp(window.bytes + 3, large, size) && is_zero(&window, GUARD + 3));
        CHECK(is_zero(window.bytes + 3 + size, sizeof large - 3 - size + GUARD));
        memset(room, 0, sizeof room);
        CHECK(!fi_read(a.ep, room, size, NULL, a.other, 3, KEY, NULL));
        CHECK(completion(a.sent).flags == (FI_RMA | FI_READ) && !memcmp(room, large, size) && !room[size]);
    }
}

static void parts_are_gathered_and_scattered(void) {
    for (size_t size = 10; size < sizeof large; size *= 300) {
        struct iovec from[] = {{large + 1, 3}, {NULL, 0}, {large + 4, size - 3}};
        struct iovec to[] = {{room + size, 5}, {room, size - 5}};
        CHECK(!fi_writev(a.ep, from, NULL, 3, a.other, 0, KEY, NULL) && completion(a.sent).flags);
        CHECK(!fi_readv(a.ep, to, NULL, 2, a.other, 0, KEY, NULL) && completion(a.sent).flags);
        CHECK(!memcmp(room + size, large + 1, 5) && !memcmp(room, large + 6, size - 5));
    }
}

static void a_bad_key_range_or_right_is_an_error_and_touches_nothing(void) {
    struct fid_mr *read_only = expose(sizeof large, FI_REMOTE_READ, READ_ONLY_KEY), *twin;
    CHECK(fi_mr_reg(b.domain, room, 1, FI_REMOTE_READ, 0, KEY, 0, &twin, NULL) == -FI_ENOKEY);
    memset(&window, 0, sizeof window);
    memset(room, 0, sizeof room);
    for (size_t size = 8; size <= 800000; size *= 100000) {
        const struct {
            uint64_t address, key;
            int error;
        } CASES[] = {{0, 99, FI_ENOKEY},
                     {sizeof large - size + 1, KEY, FI_EACCES},
                     {UINT64_MAX - 3, KEY, FI_EACCES},
                     {0, READ_ONLY_KEY, FI_EACCES}};
        for (int i = 0; i < 4; i++) {
            uint64_t address = CASES[i].address, key = CASES[i].key;
            CHECK(!fi_write(a.ep, large + 100, size, NULL, a.other, address, key, large));
            struct fi_cq_err_entry entry = failure(a.sent);
            CHECK(entry.err == CASES[i].error && entry.op_context == large);
            if (size == 8) {
                CHECK(!fi_atomic(a.ep, large + 100, 1, NULL, a.other, address, key, FI_UINT64, FI_SUM, NULL));
                CHECK(failure(a.sent).err == CASES[i].error);
            }
            if (key == READ_ONLY_KEY) continue;
            CHECK(!fi_read(a.ep, room, size, NULL, a.other, address, key, NULL));
            CHECK(failure(a.sent).err == CASES[i].error);
        }
    }
    CHECK(!fi_close(&read_only->fid) && !fi_read(a.ep, room, 1, NULL, a.other, 0, READ_ONLY_KEY, NULL));
    char cause[200];
    struct fi_cq_err_entry entry = {.err_data = cause, .err_data_size = sizeof cause};
    CHECK(fi_cq_sread(a.sent, &entry, 1, NULL, PATIENCE) == -FI_EAVAIL &&
          fi_cq_readerr(a.sent, &entry, 0) == 1);
    CHECK(entry.err_data == cause && strstr(cause, "under that key"));
    CHECK(is_zero(&window, sizeof window) && is_zero(room, sizeof room));
}

/* The operation may have been in time or not, but it ends, and the memory is the program's again. */
static void a_region_may_close_under_a_transfer(void) {
    for (int round = 0; round < 16; round++) {
        struct fid_mr *region;
        char *memory = calloc(1, sizeof large);
        CHECK(!fi_mr_reg(b.domain, memory, sizeof large, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 9, 0, &region,
                         NULL));
        CHECK(!(round % 2 ? fi_read(a.ep, room, sizeof large, NULL, a.other, 0, 9, NULL)
                          : fi_write(a.ep, large, sizeof large, NULL, a.other, 0, 9, NULL)));
        struct fi_cq_err_entry entry = {0};
        for (int polls = 0; polls < round * round; polls++) fi_cq_read(b.received, &entry, 0), usleep(10);
        CHECK(!fi_close(&region->fid));
        free(memory);
        if (fi_cq_sread(a.sent, &entry, 1, NULL, PATIENCE) != 1)
            CHECK(fi_cq_readerr(a.sent, &entry, 0) == 1 && entry.err == FI_ENOKEY);
    }
}

/* The new value, from the old one, the operand and the value to compare. */
#define EXPECT(type, datatype, op, old, operand, compare, new)                                               \
    do {                                                                                                     \
        type values[] = {old, operand, compare, new}, fetched = 0, left;                                     \
        for (uint64_t address = 0; address < 2; address++) { /* aligned, and not */                          \
            memcpy(window.bytes + address, values, sizeof left);                                             \
            apply(datatype, op, values + 1, values + 2, &fetched, address);                                  \
            memcpy(&left, window.bytes + address, sizeof left);                                              \
            CHECK(fetched == values[0] && left == values[3]);                                                \
        }                                                                                                    \
    } while (0)

static void apply(enum fi_datatype datatype, enum fi_op op, void *operand, void *compare, void *result,
                  uint64_t address) {
    CHECK(!(op >= FI_CSWAP ? fi_compare_atomic(a.ep, operand, 1, NULL, compare, NULL, result, NULL, a.other,
                                               address, KEY, datatype, op, NULL)
                           : fi_fetch_atomic(a.ep, operand, 1, NULL, result, NULL, a.other, address, KEY,
                                             datatype, op, NULL)));
    CHECK(completion(a.sent).flags == (FI_ATOMIC | FI_READ));
}

static void atomics_compute_as_the_manual_says(void) {
    EXPECT(int8_t, FI_INT8, FI_MIN, 3, -4, 0, -4);
    EXPECT(uint8_t, FI_UINT8, FI_MAX, 3, 252, 0, 252);
    EXPECT(int16_t, FI_INT16, FI_PROD, -300, 7, 0, -2100);
    EXPECT(uint16_t, FI_UINT16, FI_PROD, 65535, 65535, 0, 1);
    EXPECT(int32_t, FI_INT32, FI_SUM, INT32_MAX, 1, 0, INT32_MIN);
    EXPECT(uint32_t, FI_UINT32, FI_BXOR, 6, 3, 0, 5);
    EXPECT(uint32_t, FI_UINT32, FI_BOR, 6, 3, 0, 7);
    EXPECT(uint32_t, FI_UINT32, FI_BAND, 6, 3, 0, 2);
    EXPECT(int64_t, FI_INT64, FI_LXOR, 6, 3, 0, 0);
    EXPECT(int64_t, FI_INT64, FI_LOR, 0, 3, 0, 1);
    EXPECT(int64_t, FI_INT64, FI_LAND, 6, 0, 0, 0);
    EXPECT(uint64_t, FI_UINT64, FI_ATOMIC_READ, 6, 3, 0, 6);
    EXPECT(uint64_t, FI_UINT64, FI_ATOMIC_WRITE, 6, 3, 0, 3);
    EXPECT(uint64_t, FI_UINT64, FI_MSWAP, 0xF0, 0x0F, 0x3C, 0xCC);
    EXPECT(uint64_t, FI_UINT64, FI_CSWAP, 6, 3, 6, 3);
    EXPECT(uint64_t, FI_UINT64, FI_CSWAP, 6, 3, 5, 6);
    EXPECT(float, FI_FLOAT, FI_CSWAP_NE, 6, 3, 5, 3);
    EXPECT(float, FI_FLOAT, FI_CSWAP_LT, 6, 3, 6, 6);
    EXPECT(double, FI_DOUBLE, FI_CSWAP_LE, 6, 3, 5, 3);
    EXPECT(double, FI_DOUBLE, FI_CSWAP_GT, 6, 3, 7, 3);
    EXPECT(long double, FI_LONG_DOUBLE, FI_CSWAP_GE, 6, 3, 5, 6);
    EXPECT(float complex, FI_FLOAT_COMPLEX, FI_PROD, 1 + 2 * I, 3 * I, 0, -6 + 3 * I);
    EXPECT(double complex, FI_DOUBLE_COMPLEX, FI_SUM, 1 + 2 * I, 3 * I, 0, 1 + 5 * I);
    size_t most;
    CHECK(fi_atomicvalid(a.ep, FI_DOUBLE, FI_BOR, &most) == -FI_EOPNOTSUPP);
    CHECK(!fi_atomicvalid(a.ep, FI_DOUBLE, FI_SUM, &most));
    CHECK(fi_atomic(a.ep, large, most + 1, NULL, a.other, 0, KEY, FI_DOUBLE, FI_SUM, NULL) == -FI_EMSGSIZE);
}

static void a_flood_is_counted_at_both_ends_and_keeps_its_order(struct fid_mr *region) {
    enum { COUNT = 10000 };
    struct fid_cntr *written, *served;
    struct fi_cntr_attr attr = {.wait_obj = FI_WAIT_UNSPEC};
    CHECK(!fi_cntr_open(a.domain, &attr, &written, NULL) && !fi_cntr_open(b.domain, &attr, &served, NULL));
    CHECK(!fi_ep_bind(a.ep, &written->fid, FI_WRITE) && !fi_mr_bind(region, &served->fid, FI_REMOTE_WRITE));
    uint64_t *words = memset(window.bytes, 0, 16);
    for (uint64_t i = 1; i <= COUNT; i++) {
        while (fi_inject_atomic(a.ep, &i, 1, a.other, 0, KEY, FI_UINT64, FI_SUM) == -FI_EAGAIN) continue;
        while (fi_inject_write(a.ep, &i, 8, a.other, 8, KEY) == -FI_EAGAIN) continue;
    }
    CHECK(!fi_cntr_wait(written, 2 * COUNT, PATIENCE) && fi_cntr_read(served) == 2 * COUNT);
    CHECK(words[0] == COUNT * (COUNT + 1) / 2 && words[1] == COUNT);
    CHECK(!fi_close(&region->fid) && !fi_close(&served->fid) && !fi_close(&a.ep->fid) &&
          !fi_close(&written->fid));
}

static void a_write_with_data_completes_at_its_target(void) {
    for (size_t size = 8; size <= 800000; size *= 100000) {
        CHECK(!fi_writedata(a.ep, large + 5, size, NULL, 1234, a.other, 0, KEY, NULL));
        struct fi_cq_tagged_entry entry = completion(b.received);
        CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 1234);
        CHECK(entry.len == size && !memcmp(window.bytes, large + 5, size) && completion(a.sent).flags);
    }
}

static void an_endpoint_reaches_its_own_memory(void) {
    CHECK(!fi_write(b.ep, large + 1, sizeof large - 1, NULL, insert(&b, b.name), 0, KEY, NULL));
    CHECK(completion(b.sent).flags && !memcmp(window.bytes, large + 1, sizeof large - 1));
}

static void a_target_counts_fetches_as_reads_and_reads_whose_region_closes_at_once(struct fi_info *info) {
    char name[ADDRESS];
    struct fid_cntr *reads, *writes;
    struct fi_cntr_attr attr = {0};
    struct fid_ep *ep = open_endpoint(&b, info, name);
    CHECK(!fi_cntr_open(b.domain, &attr, &reads, NULL) && !fi_cntr_open(b.domain, &attr, &writes, NULL));
    CHECK(!fi_ep_bind(ep, &reads->fid, FI_REMOTE_READ) && !fi_ep_bind(ep, &writes->fid, FI_REMOTE_WRITE));
    fi_addr_t to = insert(&a, name);
    CHECK(!fi_atomic(a.ep, large, 1, NULL, to, 0, KEY, FI_UINT8, FI_SUM, NULL) && completion(a.sent).flags);
    for (int i = 0; i < 2; i++) {
        CHECK(!fi_fetch_atomic(a.ep, large, 1, NULL, room, NULL, to, 0, KEY, FI_UINT8, FI_SUM, NULL));
        completion(a.sent);
    }
    CHECK(fi_cntr_read(reads) == 2 && fi_cntr_read(writes) == 1);
    for (uint64_t count = 3; count < 100; count++) {
        struct fid_mr *region = expose(sizeof large, FI_REMOTE_READ, READ_ONLY_KEY);
        CHECK(!fi_read(a.ep, room, 100000, NULL, to, 0, READ_ONLY_KEY, NULL) && completion(a.sent).flags);
        CHECK(!fi_close(&region->fid) && fi_cntr_read(reads) == count);
    }
    CHECK(!fi_close(&ep->fid) && !fi_close(&reads->fid) && !fi_close(&writes->fid));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    struct fi_info *info = info_for(FI_RMA | FI_ATOMIC | FI_RMA_EVENT);
    open_both(info, argv);
    struct fid_mr *region = expose(sizeof large, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    for (int route = 0; route < 2; route++) { /* the second time, the pair has a direct ring or link */
        completion_means_that_the_bytes_are_there();
        parts_are_gathered_and_scattered();
        a_bad_key_range_or_right_is_an_error_and_touches_nothing();
        atomics_compute_as_the_manual_says();
        a_write_with_data_completes_at_its_target();
        a_region_may_close_under_a_transfer();
    }
    an_endpoint_reaches_its_own_memory();
    a_target_counts_fetches_as_reads_and_reads_whose_region_closes_at_once(info);
    a_flood_is_counted_at_both_ends_and_keeps_its_order(region);
    a.ep = open_endpoint(&a, info, a.name);
    close_side(&a);
    close_side(&b);
    fi_freeinfo(info);
}
