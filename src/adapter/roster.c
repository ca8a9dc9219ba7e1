/*
 * The entries are the data of the fabric's claims file, which is sparse: first the first entry of
 * every row, then the second, and so on. Each names the *life* of its writer, a random number that
 * the writer claims. So an entry never passes to a later process with the same member number.
 */
#include "adapter/roster.h"

#include "adapter/adapter.h"
#include "base/descriptor.h"
#include "base/file_growth.h"

#include <errno.h>
#include <unistd.h>

/* Cells below this guard an entry while it is being taken. The others are lives. */
#define FIRST_LIFE (1ULL << (CLAIM_CELL_BITS - 1))

struct entry {
    uint64_t life; /* 0 if it is free */
    uint32_t value;
    uint32_t is_followed; /* by another entry. Anybody may set this, and nobody clears it */
};

static uint64_t life_of(struct shard *shard)
{
    return FIRST_LIFE + hash_numbers(&adapter_of(shard)->tables->cookie, 1) % FIRST_LIFE;
}

static uint64_t index_of(uint32_t row, int place)
{
    return (uint64_t)place * ROSTER_ROWS + row;
}

/* The callers hold the lock, where libc's pread() and pwrite() could cancel the thread. */
static struct entry load(struct shard *shard, uint64_t index)
{
    struct entry entry = {0};
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (pread(shard->fabric.claims, &entry, sizeof(entry), (off_t)(index * sizeof(entry))) < 0)
        entry = (struct entry){0};
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return entry;
}

/* Writes the bytes of an entry from `start` up to `end`. */
static int store(struct shard *shard, uint64_t index, struct entry entry, size_t start, size_t end)
{
    if (!descriptor_is_kept(shard->fabric.claims))
        return -EBADF;

    int saved_errno = errno, cancel_state, error = 0;
    bool growth = file_growth_begin();

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (pwrite(shard->fabric.claims, (const char *)&entry + start, end - start,
               (off_t)(index * sizeof(entry) + start)) < 0)
        error = -errno;
    pthread_setcancelstate(cancel_state, NULL);
    file_growth_end(growth);
    errno = saved_errno;
    return error;
}

/* The other member that an entry belongs to, or -ENOENT. */
static int writer_of(struct shard *shard, const struct entry *entry)
{
    if (entry->life < FIRST_LIFE || entry->life == life_of(shard))
        return -ENOENT;
    return fabric_owner(&shard->fabric, CLAIM_ROSTER, entry->life, entry->life);
}

/* Returns -EADDRINUSE if the entry is in use, or somebody is taking it at this moment. */
static int take(struct shard *shard, uint64_t index, uint32_t value)
{
    struct entry ours = {.life = life_of(shard), .value = value};
    int error = fabric_claim(&shard->fabric, CLAIM_ROSTER, index, index);

    if (error)
        return error;

    struct entry found = load(shard, index);

    error = found.life == ours.life || writer_of(shard, &found) >= 0
                ? -EADDRINUSE
                : store(shard, index, ours, 0, offsetof(struct entry, is_followed));
    fabric_release(&shard->fabric, CLAIM_ROSTER, index, index);
    return error;
}

int roster_add(struct shard *shard, uint32_t row, uint32_t value)
{
    int error = fabric_claim(&shard->fabric, CLAIM_ROSTER, life_of(shard), life_of(shard));

    for (int place = 0; !error; place++) {
        error = take(shard, index_of(row, place), value);
        if (!error)
            return place;
        if (error == -EADDRINUSE)
            error = store(shard, index_of(row, place), (struct entry){.is_followed = true},
                          offsetof(struct entry, is_followed), sizeof(struct entry));
    }
    log_error("cannot write to the fabric %s: %s", shard->fabric.path, strerror(-error));
    return error;
}

void roster_remove(struct shard *shard, uint32_t row, int place)
{
    store(shard, index_of(row, place), (struct entry){0}, 0, offsetof(struct entry, value));
}

bool roster_next(struct shard *shard, struct roster_walk *walk)
{
    while (walk->next_place >= 0) {
        struct entry entry = load(shard, index_of(walk->row, walk->next_place));

        walk->next_place = entry.is_followed ? walk->next_place + 1 : -1;
        walk->value = entry.value;
        walk->member = writer_of(shard, &entry);
        if (walk->member >= 0)
            return true;
    }
    return false;
}
