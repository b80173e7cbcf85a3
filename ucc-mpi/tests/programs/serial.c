/* With STUB, an MPI of one process that has no profiling interface. Without, a program on it. */
#ifdef STUB
int MPI_Init(int *count, char ***arguments) { return 0; }
int MPI_Barrier(int comm) { return comm; }
#else
int MPI_Init(int *count, char ***arguments), MPI_Barrier(int comm);
int main(void) { return MPI_Init(0, 0) || MPI_Barrier(7) != 7; }
#endif
