! Rank 3 waits for a message that nobody sends, in a routine whose name looks like one of MPI's.
subroutine mpi_halo(x)
  include 'mpif.h'
  double precision :: x
  integer :: error
  call MPI_Recv(x, 1, MPI_DOUBLE_PRECISION, 2, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! receive
  x = x + error
end

program hangs
  include 'mpif.h'
  integer :: error, rank
  double precision :: x = 1, y
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  print '(a)', 'waiting'
  flush(6)
  if (rank == 3) call mpi_halo(x)
  call MPI_Allreduce(x, y, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error) ! sum
  call MPI_Finalize(error)
end
