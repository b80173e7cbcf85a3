/* Times MPI_Ssend to a rank that has posted its receives and waits in a barrier. It shows whether a
 * preloaded library lets MPI's own traffic move.
 *
 *   mpicc -O2 beside_a_barrier.c -o beside && mpirun -np 2 env LD_PRELOAD=libucc_mpi.so ./beside
 */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { MESSAGES = 2000, ROUNDS = 5 };

int main(int argc, char **argv)
{
    static MPI_Request requests[MESSAGES];
    static double numbers[MESSAGES];
    double least = 1;
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < ROUNDS; round++) {
        for (int index = 0; index < MESSAGES && rank == 0; index++)
            MPI_Irecv(numbers + index, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, requests + index);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1) {
            /* A wait may change its ways once it is long. */
            usleep(50000);
            const double start = MPI_Wtime();
            for (int index = 0; index < MESSAGES; index++)
                MPI_Ssend(numbers, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
            const double mean = (MPI_Wtime() - start) / MESSAGES;
            least = mean < least ? mean : least;
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int index = 0; index < MESSAGES && rank == 0; index++)
            MPI_Wait(requests + index, MPI_STATUS_IGNORE);
    }
    if (rank == 1)
        printf("MPI_Ssend takes %.2f us\n", least * 1e6);
    return MPI_Finalize();
}
