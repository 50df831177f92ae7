/* Programs that are right, or that handle their errors, at the edges of a job's life. */
#include "common.h"

#include <signal.h>
#include <unistd.h>

/* It stands in for the C library's, and so shows a library that sleeps in MPI_Init or MPI_Finalize. */
unsigned sleep(unsigned seconds) {
    printf("slept for %u s\n", seconds);
    return 0;
}

static void truncated_ssend(int count) {
    int *numbers = calloc(count, sizeof *numbers);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank)
        CHECK(MPI_Recv(numbers, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    else
        CHECK(MPI_Ssend(numbers, count, MPI_INT, 1, 1, WORLD) == MPI_SUCCESS);
    free(numbers);
}

/* The receive begins only once the sender is on its way out, which the file $GO says. */
static void freed_send(int length) {
    char *bytes = fill(malloc(length), length, rank);
    MPI_Request request;
    if (!rank) {
        MPI_Isend(bytes, length, MPI_BYTE, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
        puts("waiting"), fflush(stdout);
    } else {
        while (access(getenv("GO"), F_OK)) usleep(1000);
        MPI_Recv(bytes, length, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(bytes, length, 0));
    }
    exit(MPI_Finalize());
}

/* Rank 2 is killed with a message of rank 0's unreceived. Rank 0 is told, and goes on with rank 1. */
static void surviving(int tag) {
    int number = 0;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) {
        MPI_Send(&number, 1, MPI_INT, 2, tag, WORLD);
        CHECK(MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        CHECK(MPI_Send(&number, 1, MPI_INT, 2, tag, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Recv(&number, 1, MPI_INT, 2, tag, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        CHECK(MPI_Probe(2, tag, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        CHECK(MPI_Send(&number, 1, MPI_INT, 1, tag, WORLD) == MPI_SUCCESS);
        CHECK(MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        printf("rank %d has survived\n", number), fflush(stdout);
    } else if (rank == 1) {
        MPI_Recv(&number, 1, MPI_INT, 0, tag, WORLD, MPI_STATUS_IGNORE);
        usleep(300000); /* time for rank 0 to check for dead ranks again, which must fail no receive */
        MPI_Send(&rank, 1, MPI_INT, 0, tag, WORLD);
    } else {
        MPI_Probe(0, tag, WORLD, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }
    _exit(0);
}

int main(int argc, char **argv) {
    static const struct test_case CASES[] = {
        {"truncated_ssend", truncated_ssend}, {"freed_send", freed_send}, {"surviving", surviving}, {0}};
    return run_cases(argc, argv, CASES);
}
