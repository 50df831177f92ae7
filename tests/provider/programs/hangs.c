/* Jobs of four ranks for `fabricctl why` to explain. The tests find a line by the comment at its end. */
#include "common.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static double one = 1, sum;

static void announce(void) {
    MPI_Barrier(WORLD);
    puts("waiting");
    fflush(stdout);
}

static __attribute__((noinline)) void add_up(void) {
    CHECK(!MPI_Allreduce(&one, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD)); /* sum */
}

static void missing_send(int source) {
    announce();
    if (!rank) CHECK(!MPI_Recv(&sum, 1, MPI_DOUBLE, source, 42, WORLD, MPI_STATUS_IGNORE)); /* receive */
    add_up();
}

static void stray_barrier(int culprit) {
    announce();
    if (rank == culprit) CHECK(!MPI_Barrier(WORLD)); /* barrier */
    add_up();
}

/* All wait at one line, but one has come by another way, with another communicator. */
static __attribute__((noinline)) void meet(MPI_Comm communicator) {
    CHECK(!MPI_Barrier(communicator)); /* meet */
}

static void wrapper(int culprit) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    announce();
    if (rank == culprit) {
        meet(other); /* astray */
        puts("astray");
    } else {
        meet(WORLD); /* together */
        puts("together"), fflush(stdout);
    }
}

static void endless_loop(int culprit) {
    announce();
    for (volatile double x = 1; rank == culprit && x > 0;) continue;
    add_up();
}

static void checkpoint(int writer) {
    static char block[1 << 14];
    FILE *file = tmpfile();
    announce();
    while (rank == writer) CHECK(pwrite(fileno(file), block, sizeof block, 0) > 0 && !usleep(10000));
    add_up();
}

static volatile sig_atomic_t woken;
static void wake(int number) { woken = number; }

/* The rank sleeps until the test sends it a signal. Nothing else may cut a sleep short. */
static void sleeping(int sleeper) {
    signal(SIGUSR1, wake);
    announce();
    while (rank == sleeper && !woken) CHECK(!usleep(500000) || woken);
    add_up();
}

static void reading(int reader) {
    int ends[2];
    CHECK(!pipe(ends));
    announce();
    if (rank == reader || reader < 0) CHECK(read(ends[0], &sum, 1) == 1);
    add_up();
}

/* As if it had passed MPI_Finalize without the others. */
static void early_end(int culprit) {
    announce();
    if (rank == culprit) exit(MPI_Finalize()); /* finalize */
    add_up();
}

/* A healthy loop that leaves no trace in the stack, nor on the fabric if the ranks share memory. */
static void healthy(int unused) {
    (void)unused;
    announce();
    for (;;) MPI_Barrier(WORLD);
}

static void testing(int tag) {
    MPI_Request request;
    MPI_Irecv(&sum, 1, MPI_DOUBLE, 1, tag, WORLD, &request);
    announce();
    for (int done = rank; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE); /* test */
    add_up();
}

/* Ranks 0 and 2 have receives from each other pending, but rank 0 waits for its neighbour, which computes. */
static void posted_ahead(int tag) {
    MPI_Request request;
    if (!rank) MPI_Irecv(&sum, 1, MPI_DOUBLE, 2, tag, WORLD, &request);
    announce();
    while (rank == 1) MPI_Wtime();
    CHECK(!MPI_Recv(&one, 1, MPI_DOUBLE, !rank, tag + 1, WORLD, MPI_STATUS_IGNORE));
}

static void *listen_for(void *tag) {
    CHECK(!MPI_Recv(&sum, 1, MPI_DOUBLE, 1, *(int *)tag, WORLD, MPI_STATUS_IGNORE)); /* listen */
    return NULL;
}

static void threaded(int tag) {
    pthread_t thread;
    announce();
    if (!rank) CHECK(!pthread_create(&thread, NULL, listen_for, &tag) && !pthread_join(thread, NULL));
    add_up();
}

/* Rank 0's receive returns once the test has sent rank 1 a signal. */
static void send_at_signal(int tag) {
    signal(SIGUSR1, wake);
    announce();
    while (rank == 1 && !woken) usleep(10000);
    if (rank == 1) CHECK(!MPI_Send(&one, 1, MPI_DOUBLE, 0, tag, WORLD));
}

/* Both of rank 0's threads wait at one line, and then only one of them. */
static void released(int tag) {
    pthread_t thread;
    int never = tag + 1;
    send_at_signal(tag);
    if (!rank) {
        CHECK(!pthread_create(&thread, NULL, listen_for, &never));
        listen_for(&tag);
        puts("released"), fflush(stdout);
        sleep(100);
    }
    add_up();
}

static int main_thread_sleeps(void) {
    char state = 0;
    FILE *stat = fopen("/proc/self/stat", "r");
    CHECK(stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && !fclose(stat));
    return state == 'S';
}

/* Unmaps the program's code, as the kernel does when memory is short. None of that code may run again, so
 * this waits until the main thread sleeps, and ends in a tail call. */
static void *evict_code(void *unused) {
    extern char __executable_start[], etext[];
    (void)unused;
    while (!main_thread_sleeps()) usleep(1000);
    puts("released"), fflush(stdout);
    return (void *)syscall(SYS_madvise, __executable_start, etext - __executable_start, MADV_DONTNEED);
}

static void evicted(int tag) {
    pthread_t thread;
    send_at_signal(tag);
    if (!rank) {
        listen_for(&tag);
        CHECK(!pthread_create(&thread, NULL, evict_code, NULL) && !pause());
    }
    add_up();
}

/* Writes to the page that its call returns to, as a breakpoint or a hook does. The byte has already run. */
static __attribute__((aligned(4096))) void patched(int tag) {
    volatile char *first = (volatile char *)patched, patch = (char)~*first;
    void *page = (void *)((uintptr_t)first & -(uintptr_t)getpagesize());
    CHECK(!mprotect(page, 1, PROT_READ | PROT_WRITE | PROT_EXEC));
    *first = patch;
    CHECK(!mprotect(page, 1, PROT_READ | PROT_EXEC));
    send_at_signal(tag);
    if (!rank) CHECK(!MPI_Recv(&sum, 1, MPI_DOUBLE, 1, tag, WORLD, MPI_STATUS_IGNORE)); /* patched */
    add_up();
    CHECK(*first == patch);
}

static void window(int culprit) {
    MPI_Win win;
    MPI_Win_create(&sum, sizeof sum, 1, MPI_INFO_NULL, WORLD, &win);
    announce();
    if (rank != culprit) CHECK(!MPI_Win_fence(0, win)); /* fence */
    add_up();
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {{"missing_send", missing_send},
                                             {"stray_barrier", stray_barrier},
                                             {"wrapper", wrapper},
                                             {"endless_loop", endless_loop},
                                             {"checkpoint", checkpoint},
                                             {"sleeping", sleeping},
                                             {"reading", reading},
                                             {"early_end", early_end},
                                             {"healthy", healthy},
                                             {"testing", testing},
                                             {"posted_ahead", posted_ahead},
                                             {"threaded", threaded},
                                             {"released", released},
                                             {"evicted", evicted},
                                             {"patched", patched},
                                             {"window", window},
                                             {0}};
    return run_cases(argc, argv, CASES);
}
