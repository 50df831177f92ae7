/* Programs that hang, or end badly. */
#include "common.h"

#include <unistd.h>

static void announce(void) {
    MPI_Barrier(WORLD);
    if (!rank) puts("waiting"), fflush(stdout);
}

/* Ranks 0 and 1 receive first, and 2 and 3 send first, synchronously, on another communicator. Rank 4 probes
 * for the wrong tag, and rank 5 waits for them all. */
static void deadlock(int tag) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    int value = 0;
    if (rank == 5) MPI_Send(&value, 1, MPI_INT, 4, tag + 3, WORLD);
    announce();
    if (rank < 2) MPI_Recv(&value, 1, MPI_INT, rank ^ 1, tag, WORLD, MPI_STATUS_IGNORE);
    if (rank == 4) MPI_Probe(5, tag + 2, WORLD, MPI_STATUS_IGNORE);
    if (rank == 5) MPI_Barrier(WORLD);
    MPI_Ssend(&value, 1, MPI_INT, rank ^ 1, tag + 1, other);
}

/* Rank 0 waits for the last, which works for that many seconds. */
static void imbalance(int seconds) {
    announce();
    for (double end = MPI_Wtime() + seconds; rank == size - 1 && MPI_Wtime() < end;) continue;
    MPI_Bcast(&seconds, 1, MPI_INT, size - 1, WORLD);
}

/* Rank 0 waits for anyone. The others send to it, once the file $GO exists, and have then finished. */
static void reporting(int tag) {
    announce();
    if (rank) {
        while (access(getenv("GO"), F_OK)) usleep(1000);
        MPI_Send(&rank, 1, MPI_INT, 0, tag, WORLD);
    } else {
        MPI_Recv(&tag, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, MPI_STATUS_IGNORE);
    }
    exit(MPI_Finalize()); /* with no barrier, whose receives would fail */
}

/* Each rank probes for the next. */
static void probing(int tag) {
    announce();
    MPI_Probe((rank + 1) % size, tag, WORLD, MPI_STATUS_IGNORE);
}

static void aborting(int code) {
    if (rank == size - 1) MPI_Abort(WORLD, code);
}

static void leaving(int status) {
    if (rank == size - 1) _Exit(status);
    MPI_Recv(&status, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
}

static void spawning(int count) {
    MPI_Comm children;
    MPI_Comm_spawn("true", MPI_ARGV_NULL, count, MPI_INFO_NULL, 0, WORLD, &children, MPI_ERRCODES_IGNORE);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"deadlock", deadlock}, {"imbalance", imbalance}, {"aborting", aborting}, {"leaving", leaving},
        {"spawning", spawning}, {"reporting", reporting}, {"probing", probing},   {0}};
    return run_cases(argc, argv, CASES);
}
