/* All-reduce and all-to-all at sizes from eager to rendezvous, with every element checked. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { LARGEST = 32768 };

static const int counts[] = {1, 100, 3000, LARGEST};
static int rank, ranks;

/* Differs with each argument, so that a misplaced or stale element shows. */
static uint64_t element(int from, int to, int index, int count)
{
    return ((((uint64_t)from * 251 + to) * 65537 + index) * 65537 + count) * 0x9e3779b97f4a7c15;
}

static long all_reduce(uint64_t *out, uint64_t *in, int count)
{
    long wrong = 0;

    for (int i = 0; i < count; i++)
        out[i] = element(rank, 0, i, count) >> 8;
    MPI_Allreduce(out, in, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        uint64_t sum = 0;

        for (int from = 0; from < ranks; from++)
            sum += element(from, 0, i, count) >> 8;
        wrong += in[i] != sum;
    }
    return wrong;
}

static long all_to_all(uint64_t *out, uint64_t *in, int count)
{
    long wrong = 0;

    for (int i = 0; i < ranks * count; i++)
        out[i] = element(rank, i / count, i % count, count);
    MPI_Alltoall(out, count, MPI_UINT64_T, in, count, MPI_UINT64_T, MPI_COMM_WORLD);
    for (int i = 0; i < ranks * count; i++)
        wrong += in[i] != element(i / count, rank, i % count, count);
    return wrong;
}

int main(int argc, char **argv)
{
    long wrong = 0, wrong_anywhere = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    size_t room = (size_t)ranks * LARGEST;
    uint64_t *buffers = calloc(2 * room, sizeof(*buffers));
    if (!buffers)
        return MPI_Abort(MPI_COMM_WORLD, 1);
    for (size_t i = 0; i < sizeof(counts) / sizeof(counts[0]); i++) {
        wrong += all_reduce(buffers, buffers + room, counts[i]);
        wrong += all_to_all(buffers, buffers + room, counts[i]);
    }
    MPI_Reduce(&wrong, &wrong_anywhere, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks, %ld wrong elements\n", ranks, wrong_anywhere);
    MPI_Finalize();
    free(buffers);
    return wrong != 0;
}
