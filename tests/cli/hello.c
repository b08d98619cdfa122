/* An MPI program that knows nothing of rankmap, and uses CUDA's device 0. */
#include <mpi.h>
#include <stdio.h>

int cuInit(unsigned), cuDeviceGetCount(int *), cuDeviceGetPCIBusId(char *, int, int);

int main(int argc, char **argv) {
    int rank, size, count;
    char bus[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (cuInit(0) || cuDeviceGetCount(&count) || cuDeviceGetPCIBusId(bus, sizeof bus, 0)) return 1;
    printf("rank %d of %d sees %d: %s\n", rank, size, count, bus);
    return MPI_Finalize();
}
