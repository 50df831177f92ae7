/* MPI's one-sided operations, and the other transfers that a library builds on libfabric's. */
#include "common.h"

#include <poll.h>
#include <stdatomic.h>

#define PARTNER (rank ^ 1)

/* With these hints, MPICH hands accumulates to the provider. */
static MPI_Win window_of(void *memory, long length) {
    MPI_Info hints;
    MPI_Win window;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "disable_shm_accumulate", "true");
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    MPI_Win_create(memory, length, 1, hints, WORLD, &window);
    MPI_Info_free(&hints);
    return window;
}

static void many_in_an_epoch(int length) {
    enum { COUNT = 50 };
    char *exposed = malloc((size_t)COUNT * length), *own = malloc((size_t)COUNT * length);
    MPI_Win window = window_of(fill(exposed, COUNT * length, rank), COUNT * length);
    MPI_Win_fence(0, window);
    for (int at = 0; at < COUNT * length; at += length)
        MPI_Get(own + at, length, MPI_BYTE, PARTNER, at, length, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(holds(own, COUNT * length, PARTNER));
    fill(own, COUNT * length, size + rank);
    for (int at = 0; at < COUNT * length; at += length)
        MPI_Put(own + at, length, MPI_BYTE, PARTNER, at, length, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(holds(exposed, COUNT * length, size + PARTNER));
    MPI_Win_free(&window);
    free(exposed);
    free(own);
}

static void accumulates(int count) {
    int *sums = calloc(count, sizeof *sums), *terms = malloc(count * sizeof *terms);
    for (int i = 0; i < count; i++) terms[i] = i + rank;
    MPI_Win window = window_of(sums, count * (long)sizeof *sums);
    MPI_Win_fence(0, window);
    for (int target = 0; target < size; target++)
        for (int twice = 0; twice < 2; twice++)
            MPI_Accumulate(terms, count, MPI_INT, target, 0, count, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < count; i++) CHECK(sums[i] == size * (2 * i + size - 1));
    MPI_Win_free(&window);
    free(sums);
    free(terms);
}

/* The last rank makes no MPI call until rank 0 has counted that far in its memory. */
static void computing_target(int count) {
    static _Atomic long counter;
    MPI_Win window = window_of(&counter, sizeof counter);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    for (long i = 0, one = 1, before; !rank && i < count; i++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, size - 1, 0, MPI_SUM, window);
        MPI_Win_flush(size - 1, window);
        CHECK(before == i);
    }
    while (rank == size - 1 && counter < count) continue;
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

/* Each rank counts in its partner's memory, and puts and gets beside that, until rank 0's input ends. */
static void counting(int length) {
    enum { BATCH = 64 };
    char *exposed = calloc(1, sizeof(long) + length), *own = malloc(length);
    MPI_Win window = window_of(exposed, (long)sizeof(long) + length);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    long total = 0, one = 1, before[BATCH];
    for (int going = 1; going; total += BATCH) {
        for (int i = 0; i < BATCH; i++)
            MPI_Fetch_and_op(&one, before + i, MPI_LONG, PARTNER, 0, MPI_SUM, window);
        MPI_Put(fill(own, length, total), length, MPI_BYTE, PARTNER, sizeof(long), length, MPI_BYTE, window);
        MPI_Win_flush(PARTNER, window);
        for (int i = 0; i < BATCH; i++) CHECK(before[i] == total + i);
        MPI_Get(memset(own, 0, length), length, MPI_BYTE, PARTNER, sizeof(long), length, MPI_BYTE, window);
        MPI_Win_flush(PARTNER, window);
        CHECK(holds(own, length, total));
        if (!rank && !total) puts("streaming"), fflush(stdout);
        going = !poll(&(struct pollfd){.fd = 0, .events = POLLIN}, !rank, 0);
        MPI_Bcast(&going, 1, MPI_INT, 0, WORLD);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(!memcmp(exposed, &total, sizeof total));
    free(exposed);
    free(own);
}

static void partitioned(int length) {
    enum { PARTS = 4 };
    char *bytes = fill(malloc((size_t)PARTS * length), PARTS * length, rank);
    MPI_Request request;
    if (rank % 2)
        MPI_Precv_init(bytes, PARTS, length, MPI_BYTE, PARTNER, 0, WORLD, MPI_INFO_NULL, &request);
    else
        MPI_Psend_init(bytes, PARTS, length, MPI_BYTE, PARTNER, 0, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    if (rank % 2 == 0) MPI_Pready_range(0, PARTS - 1, request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(bytes, PARTS * length, rank & ~1));
    MPI_Request_free(&request);
    free(bytes);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"many_in_an_epoch", many_in_an_epoch}, {"accumulates", accumulates},
        {"computing_target", computing_target}, {"counting", counting},
        {"partitioned", partitioned},           {0}};
    return run_cases(argc, argv, CASES);
}
