! The midpoint rule for pi, with the strips' heights gathered from all ranks.
program pi
    implicit none
    include 'mpif.h'
    integer, parameter :: each = 50000
    integer :: rank, ranks, error, i
    double precision :: own(each), width
    double precision, allocatable :: heights(:)

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    allocate(heights(each * ranks))
    width = 1d0 / (each * ranks)
    own = [(4 / (1 + ((rank * each + i - 0.5d0) * width)**2), i = 1, each)]
    call MPI_Gather(own, each, MPI_DOUBLE_PRECISION, heights, each, MPI_DOUBLE_PRECISION, 0, MPI_COMM_WORLD, error)
    if (rank == 0) print '(a, f10.8, a, i0, a)', 'pi is ', sum(heights) * width, ' on ', ranks, ' ranks'
    call MPI_Finalize(error)
end program
