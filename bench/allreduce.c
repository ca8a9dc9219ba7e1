/*
 * allreduce BYTES COUNT
 * The mean time of an MPI_Allreduce of doubles, in microseconds. Run it with mpirun.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int elements = argc == 3 ? (int)(strtol(argv[1], NULL, 10) / (long)sizeof(double)) : 0;
    int count = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0, rank, ranks;
    double *terms = elements > 0 && count > 0 ? calloc(elements, 2 * sizeof(double)) : NULL;
    double start = 0;

    if (!terms) {
        fputs("usage: allreduce BYTES COUNT\n", stderr);
        return EXIT_FAILURE;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    double *sums = terms + elements;

    for (int i = 0; i < elements; i++)
        terms[i] = 1;
    for (int i = -count / 10; i < count; i++) {
        if (i == 0)
            start = MPI_Wtime(); /* the rounds before were a warm-up */
        MPI_Allreduce(terms, sums, elements, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }

    double microseconds = (MPI_Wtime() - start) * 1e6 / count;

    if (sums[elements - 1] != ranks)
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    if (rank == 0)
        printf("%f\n", microseconds);
    MPI_Finalize();
    free(terms);
    return EXIT_SUCCESS;
}
