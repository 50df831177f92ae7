/* Says when the first barrier is passed, and when every pair has talked. It ends with rank 0's input. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!rank) puts("started");
    for (int step = 1, heard; step < size; step++)
        MPI_Sendrecv(&rank, 1, MPI_INT, (rank + step) % size, 0, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank) puts("connected"), getchar();
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
