! Six collectives, by the binding that MODULE names, or else by mpif.h.
program sums
#ifdef MODULE
  use MODULE
#else
  include 'mpif.h'
#endif
  integer :: rank, ranks, error, total, below
  double precision :: least(2)
  real :: most(2)
  logical :: is_true

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  total = rank + 1
  least = [-dble(rank), dble(rank)]
  most = [real(min(rank, 1)), real(-rank)]
  is_true = rank == 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, least, 1, MPI_2DOUBLE_PRECISION, MPI_MINLOC, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, most, 1, MPI_2REAL, MPI_MAXLOC, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, is_true, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  call MPI_Scan(rank, below, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (2 * total /= ranks * (ranks + 1) .or. 2 * below /= rank * (rank + 1)) error stop 'wrong sum'
  if (nint(least(2)) /= ranks - 1 .or. nint(most(2)) /= 1 - ranks .or. .not. is_true) error stop 'wrong place or truth'
  call MPI_Finalize(error)
  print '(a, i0, a)', 'expect: rank ', rank, ': libucc_mpi.so served 6 calls, and passed 0 on to MPI'
end program
