/* pair.py's measurements, as an MPI program. Rank 0 reads lines of `size window seconds`, and answers each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BATCHES = 1 << 20, WIDEST = 256 };

static int rank;

/* Round trips if `window` is 0, and otherwise that many messages and an acknowledgement. Returns how many
 * messages count. */
static int batch(char *buffer, int size, int window) {
    MPI_Request requests[WIDEST];
    MPI_Status statuses[WIDEST];
    for (int turn = 0; turn < 20 && !window; turn++)
        if (turn % 2 == rank)
            MPI_Send(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (!window) return 20;
    for (long i = 0; i < window; i++)
        if (rank)
            MPI_Irecv(buffer + i * size, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Isend(buffer + i * size, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Waitall(window, requests, statuses);
    if (rank)
        MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    else
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return window;
}

/* Rank 0 orders the batches in ever longer runs, until the time is up. Returns how many there were. */
static int measure(char *buffer, int size, int window, double seconds, double *times) {
    double began = MPI_Wtime();
    for (int count = 0;;) {
        int more = MPI_Wtime() - began < seconds && count < MOST_BATCHES / 2 ? count / 4 + 1 : 0;
        MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD);
        if (!more) return count;
        while (more--) {
            double start = MPI_Wtime();
            int messages = batch(buffer, size, window);
            times[count++] = (MPI_Wtime() - start) / messages;
        }
    }
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

int main(int argc, char **argv) {
    static double times[MOST_BATCHES];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!rank) puts("ready");
    for (;;) {
        char line[100];
        double order[3] = {0}, sum = 0;
        if (!rank && fgets(line, sizeof line, stdin)) sscanf(line, "%lf %lf %lf", order, order + 1, order + 2);
        MPI_Bcast(order, 3, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (!order[2]) return MPI_Finalize();
        size_t size = (size_t)order[0], window = (size_t)order[1];
        char *buffer = memset(malloc(size * (window + 1)), 1, size * (window + 1));
        measure(buffer, (int)size, (int)window, order[2] / 4, times); /* to warm up */
        int count = measure(buffer, (int)size, (int)window, order[2], times);
        qsort(times, count, sizeof *times, ascending);
        for (int i = 0; i < count; i++) sum += times[i];
        if (!rank) printf("{\"median\": %g, \"mean\": %g}\n", times[count / 2], sum / count);
        free(buffer);
    }
}
