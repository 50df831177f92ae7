/* Rank 0 times steady series of one-sided operations on rank 1, each with a flush, in one open epoch.
 *
 * Rank 1 waits in MPI meanwhile, or with the argument "computes" makes no MPI call at all. Each line of the
 * output is `what = seconds`, the median of a series. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, LONGEST_SERIES = 1 << 16 };
enum operation { PUT, GET, FETCH_AND_ADD };
static const double SERIES_TIME = 0.15; /* seconds */

static struct {
    _Atomic long over;
    char bytes[MIB];
} exposed;
static long own[MIB / sizeof(long)];
static MPI_Win window;

static void perform(enum operation operation, int size) {
    long one = 1;
    if (operation == PUT) MPI_Put(own, size, MPI_BYTE, 1, sizeof(long), size, MPI_BYTE, window);
    if (operation == GET) MPI_Get(own, size, MPI_BYTE, 1, sizeof(long), size, MPI_BYTE, window);
    if (operation == FETCH_AND_ADD) MPI_Fetch_and_op(&one, own, MPI_LONG, 1, sizeof(long), MPI_SUM, window);
    MPI_Win_flush(1, window);
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static double series(enum operation operation, int size) {
    static double times[LONGEST_SERIES];
    int count = 0;
    for (double now = MPI_Wtime(), end = now + SERIES_TIME; now < end && count < LONGEST_SERIES;) {
        double start = now;
        perform(operation, size);
        times[count++] = (now = MPI_Wtime()) - start;
    }
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

static void initiate(void) {
    series(PUT, 8); /* to warm up */
    printf("8 B put = %g\n", series(PUT, 8));
    printf("8 B get = %g\n", series(GET, 8));
    printf("fetch-and-add = %g\n", series(FETCH_AND_ADD, 8));
    printf("1 MiB put = %g\n", series(PUT, MIB));
    printf("1 MiB get = %g\n", series(GET, MIB));
    MPI_Put(&(long){1}, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
    MPI_Win_flush(1, window);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Info hints;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Info_create(&hints); /* with these, MPICH hands its atomics to libfabric */
    MPI_Info_set(hints, "disable_shm_accumulate", "true");
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    memset(own, 1, sizeof own);
    MPI_Win_create(&exposed, sizeof exposed, 1, hints, MPI_COMM_WORLD, &window);
    MPI_Info_free(&hints);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    if (!rank) initiate();
    while (rank && argc > 1 && !strcmp(argv[1], "computes") && !exposed.over) continue;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
