/* Each rank passes a number to the next. Build it with `mpicc examples/ring.c -o ring`. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, heard;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 7, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 7,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    printf("rank %d of %d heard from %d\n", rank, size, heard);
    return MPI_Finalize();
}
