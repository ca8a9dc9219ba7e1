/*
 * mpi_reused_blocks [WAY], of two ranks: sends from and into blocks that are given up and then had
 * again at the same address, in every way but WAY. A registration cache that misses this, or a
 * region that loses pages which the cache still counts on, shows as wrong data.
 */
#include "base/util.h"

#include <dlfcn.h>
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HEAP_BLOCK = 512 << 10, MAPPED_BLOCK = 2 << 20, ROUNDS = 4, TRANSFERS_PER_ROUND = 8 };

static int rank;
static unsigned transfers, wrong;
static double longest_renewal;

/* A pointer to malloc() itself would pass UCX's relocation hooks by. */
static void *allocate(size_t size)
{
    return malloc(size);
}

static void release(void *block, size_t size)
{
    (void)size;
    free(block);
}

static void *map_at(void *address, size_t size)
{
    void *block = mmap(address, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);

    return block == MAP_FAILED ? NULL : block;
}

static void *map(size_t size)
{
    return map_at(NULL, size);
}

static void unmap(void *block, size_t size)
{
    munmap(block, size);
}

static void *freed(void *block, size_t size)
{
    free(block);
    return malloc(size);
}

static void *trimmed(void *block, size_t size)
{
    free(block);
    malloc_trim(0);
    return malloc(size);
}

static void *reallocated(void *block, size_t size)
{
    return realloc(realloc(block, size / 4 * 3), size);
}

static void *unmapped(void *block, size_t size)
{
    return munmap(block, size) ? NULL : map_at(block, size);
}

static void *dropped(void *block, size_t size)
{
    return madvise(block, size, MADV_DONTNEED) ? NULL : block;
}

static const struct way {
    const char *name;
    size_t size;
    void *(*get)(size_t), *(*renew)(void *, size_t);
    void (*put)(void *, size_t);
} ways[] = {
    {"freed on the heap", HEAP_BLOCK, allocate, freed, release},
    {"trimmed", HEAP_BLOCK, allocate, trimmed, release},
    {"reallocated on the heap", HEAP_BLOCK, allocate, reallocated, release},
    {"freed", MAPPED_BLOCK, allocate, freed, release},
    {"reallocated", MAPPED_BLOCK, allocate, reallocated, release},
    {"unmapped", MAPPED_BLOCK, map, unmapped, unmap},
    {"dropped", MAPPED_BLOCK, map, dropped, unmap},
};

/* The ranks take turns to send, and no two messages in a row are alike. */
static void transfer(const struct way *way, uint8_t *block)
{
    uint8_t value = ++transfers % 255 + 1;
    bool sends = (int)(transfers % 2) == rank;

    memset(block, sends ? value : 0, way->size);
    if (sends)
        MPI_Send(block, (int)way->size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(block, (int)way->size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (block[0] != value || memcmp(block, block + 1, way->size - 1) != 0) {
        printf("rank %d: wrong data in transfer %u, %s\n", rank, transfers, way->name);
        wrong++;
    }
}

/* Returns whether a block came back at the address of the one before. */
static bool go(const struct way *way)
{
    void *block = way->get(way->size);
    bool has_come_back = false;

    for (int round = 0; block && round < ROUNDS; round++) {
        for (int i = 0; i < TRANSFERS_PER_ROUND; i++)
            transfer(way, block);

        uintptr_t old = (uintptr_t)block;
        double start = MPI_Wtime();

        block = way->renew(block, way->size);

        double time = MPI_Wtime() - start;

        longest_renewal = MAX(longest_renewal, time);
        has_come_back |= (uintptr_t)block == old;
    }
    if (!block)
        MPI_Abort(MPI_COMM_WORLD, 1);
    way->put(block, way->size);
    return has_come_back;
}

/*
 * With relocation hooks, UCX 1.18 deadlocks if it first looks up mremap() while it installs them,
 * with any adapter or none. This call fails, but has it do the lookup now.
 */
static void have_ucx_find_mremap(void)
{
    void *(*remap)(void *, size_t, size_t, int, void *) =
        dlsym(RTLD_DEFAULT, "ucm_orig_mremap_dlsym");

    if (remap)
        remap(NULL, 0, 0, 0, NULL);
}

int main(int argc, char **argv)
{
    unsigned reusing = 0;

    /* Or glibc would raise it to the size of the first mapped block that is freed. */
    mallopt(M_MMAP_THRESHOLD, MAPPED_BLOCK / 2);
    have_ucx_find_mremap();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t i = 0; i < ARRAY_SIZE(ways); i++)
        if (argc < 2 || strcmp(argv[1], ways[i].name) != 0)
            reusing += go(&ways[i]);
    printf("rank %d: %u transfers, %u wrong, %u ways reused an address, longest %.3f s\n", rank,
           transfers, wrong, reusing, longest_renewal);
    MPI_Finalize();
    return wrong != 0;
}
