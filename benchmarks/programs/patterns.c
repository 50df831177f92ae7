/* Times the patterns that programs are made of, on two ranks, and checks what arrives. Rank 0 prints lines of
 * `what = seconds`. The arguments are the process ids of the two ranks' daemons. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WINDOW = 64, BULK_WINDOW = 16, MIB = 1 << 20, FACE = 4096, BURSTS = 41 };
static const double SECONDS = 0.4, COMPUTING = 0.005;

static int rank;
static int64_t outgoing[BULK_WINDOW * (MIB / 8)], incoming[BULK_WINDOW * (MIB / 8)];
static int64_t serial; /* both ranks count the messages, and each message ends with its number */

/* Both nodes are on one machine, so their clocks agree. */
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void require(int truth, const char *failure) {
    if (truth) return;
    fprintf(stderr, "%s\n", failure);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each pattern returns how many times it has done what is timed. */
static int hops(void) {
    for (int turn = 0; turn < 20; turn++) {
        int64_t number = ++serial;
        if (turn % 2 == rank)
            MPI_Send(&number, 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(&number, 8, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(number == serial, "a hop has brought the wrong number");
    }
    return 20;
}

/* Posts `count` receives and as many sends, or only one kind, and waits for them all. */
static void transfer(int count, int size, int receives, int sends) {
    MPI_Request requests[2 * WINDOW];
    MPI_Status statuses[2 * WINDOW];
    int posted = 0;
    long words = size / 8;
    for (long i = 0; i < count && receives; i++)
        MPI_Irecv(incoming + i * words, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[posted++]);
    for (long i = 0; i < count && sends; i++) {
        outgoing[(i + 1) * words - 1] = serial + i;
        MPI_Isend(outgoing + i * words, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[posted++]);
    }
    MPI_Waitall(posted, requests, statuses);
    for (long i = 0; i < count && receives; i++)
        require(incoming[(i + 1) * words - 1] == serial + i, "a message has brought the wrong number");
    serial += count;
}

/* A window of messages from rank 0, and an answer. */
static int stream(int count, int size) {
    transfer(count, size, rank, !rank);
    transfer(1, 8, !rank, rank);
    return count;
}

static int small_stream(void) { return stream(WINDOW, 8); }

static int bulk_stream(void) { return stream(BULK_WINDOW, MIB); }

/* On a ring of two ranks, both of a rank's faces lie towards the other. */
static int halos(void) {
    for (int i = 0; i < 10; i++) transfer(2, FACE, 1, 1);
    return 10;
}

/* The mean time. Rank 0 orders ever longer runs, so that the orders cost nothing. */
static double repeat(int (*pattern)(void), double seconds) {
    double began = now();
    for (long done = 0, runs = 0;;) {
        long more = now() - began < seconds ? runs / 4 + 1 : 0;
        MPI_Bcast(&more, 1, MPI_LONG, 0, MPI_COMM_WORLD);
        if (!more) return (now() - began) / (double)done;
        for (runs += more; more--;) done += pattern();
    }
}

static void show(const char *what, double value) {
    if (!rank) printf("%s = %g\n", what, value);
}

static void measure(const char *what, int (*pattern)(void)) {
    repeat(pattern, SECONDS / 4);
    show(what, repeat(pattern, SECONDS));
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

/* Rank 1 sends `count` messages and then computes, outside MPI. Returns the last one's median delay. */
static double delay_of_last(int count) {
    double delays[BURSTS];
    for (int burst = 0; burst < BURSTS; burst++) {
        double sent = 0;
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; i < count; i++)
            if (rank) {
                sent = now();
                MPI_Send(&sent, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
            } else {
                MPI_Recv(&sent, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            }
        delays[burst] = now() - sent;
        while (rank && now() < sent + COMPUTING) continue;
    }
    qsort(delays, BURSTS, sizeof *delays, ascending);
    return delays[BURSTS / 2];
}

static double cpu_seconds(const char *pid) {
    clockid_t clock;
    struct timespec time;
    require(!clock_getcpuclockid(atoi(pid), &clock) && !clock_gettime(clock, &time), "the daemon has gone");
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc == 3, "usage: patterns PID PID");
    for (size_t i = 0; i < sizeof outgoing / sizeof *outgoing; i++) outgoing[i] = incoming[i] = -1;

    repeat(hops, SECONDS / 4);
    double began = now(), used = cpu_seconds(argv[1 + rank]), busier;
    show("8 B hop", repeat(hops, SECONDS));
    double share = (cpu_seconds(argv[1 + rank]) - used) / (now() - began);
    MPI_Allreduce(&share, &busier, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    show("the busier daemon during the hops", busier);

    measure("8 B in a stream", small_stream);
    measure("1 MiB in a stream", bulk_stream);
    measure("halo exchange of two 4 KiB faces", halos);
    show("delay of the second send before computing", delay_of_last(2));
    show("delay of the tenth send before computing", delay_of_last(10));
    return MPI_Finalize();
}
