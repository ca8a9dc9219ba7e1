/*
 * Each entry names the *life* of its writer, a random number that the writer claims. So an entry
 * never passes to a later process with the same member number.
 */
#include "fabric/roster.h"

#include "base/descriptor.h"
#include "base/file_growth.h"
#include "base/log.h"
#include "base/random.h"

#include <errno.h>
#include <unistd.h>

/* Cells below this guard an entry while it is being taken. The others are lives. */
#define FIRST_LIFE (1ULL << (CLAIM_CELL_BITS - 1))

uint64_t roster_life(uint64_t random)
{
    return FIRST_LIFE + random % FIRST_LIFE;
}

struct roster_key roster_key_of(const struct wire_gid *gid)
{
    uint64_t hash = hash_bytes(gid, sizeof(*gid));

    return (struct roster_key){ROSTER_FIRST_GROUP_ROW +
                                   (hash >> 32) % (ROSTER_FIRST_XRC_ROW - ROSTER_FIRST_GROUP_ROW),
                               hash};
}

static uint64_t index_of(uint32_t row, int place)
{
    return (uint64_t)place * ROSTER_ROWS + row;
}

/* The callers hold the lock, where libc's pread() and pwrite() could cancel the thread. */
static struct roster_entry load(const struct fabric *fabric, uint64_t index)
{
    struct roster_entry entry = {0};
    int saved_errno = errno, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (pread(fabric->claims, &entry, sizeof(entry), (off_t)(index * sizeof(entry))) < 0)
        entry = (struct roster_entry){0};
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return entry;
}

/* Writes the bytes of an entry from `start` up to `end`. */
static int store(const struct fabric *fabric, uint64_t index, struct roster_entry entry,
                 size_t start, size_t end)
{
    if (!descriptor_is_kept(fabric->claims))
        return -EBADF;

    int saved_errno = errno, cancel_state, error = 0;
    bool growth = file_growth_begin();

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (pwrite(fabric->claims, (const char *)&entry + start, end - start,
               (off_t)(index * sizeof(entry) + start)) < 0)
        error = -errno;
    pthread_setcancelstate(cancel_state, NULL);
    file_growth_end(growth);
    errno = saved_errno;
    return error;
}

/* The living member that an entry belongs to, or -ENOENT. */
static int writer_of(const struct fabric *fabric, const struct roster_entry *entry)
{
    if (entry->life < FIRST_LIFE)
        return -ENOENT;
    list_for_each (node, &fabric->members)
        if (container_of(node, struct member, node)->life == entry->life)
            return container_of(node, struct member, node)->number;
    return fabric_owner(fabric, CLAIM_ROSTER, entry->life, entry->life);
}

/* Returns -EADDRINUSE if the entry is in use, or somebody is taking it at this moment. */
static int take(const struct member *member, uint64_t index, uint32_t value)
{
    struct roster_entry ours = {.life = member->life, .value = value};
    int error = member_claim(member, CLAIM_ROSTER, index);

    if (error)
        return error;

    struct roster_entry found = load(member->fabric, index);

    error = writer_of(member->fabric, &found) >= 0
                ? -EADDRINUSE
                : store(member->fabric, index, ours, 0, offsetof(struct roster_entry, is_followed));
    member_release(member, CLAIM_ROSTER, index);
    return error;
}

int roster_add(const struct member *member, uint32_t row, uint32_t value)
{
    int error = member_claim(member, CLAIM_ROSTER, member->life);

    for (int place = 0; !error; place++) {
        error = take(member, index_of(row, place), value);
        if (!error)
            return place;
        if (error == -EADDRINUSE)
            error = store(member->fabric, index_of(row, place),
                          (struct roster_entry){.is_followed = true},
                          offsetof(struct roster_entry, is_followed), sizeof(struct roster_entry));
    }
    log_error("cannot write to the fabric %s: %s", member->fabric->path, strerror(-error));
    return error;
}

void roster_remove(const struct member *member, uint32_t row, int place)
{
    store(member->fabric, index_of(row, place), (struct roster_entry){0}, 0,
          offsetof(struct roster_entry, value));
}

bool roster_next(const struct fabric *fabric, const struct member *self, struct roster_walk *walk)
{
    while (walk->next_place >= 0) {
        struct roster_entry entry = load(fabric, index_of(walk->row, walk->next_place));

        walk->next_place = entry.is_followed ? walk->next_place + 1 : -1;
        walk->value = entry.value;
        walk->member = writer_of(fabric, &entry);
        if (walk->member >= 0 && (!self || walk->member != self->number))
            return true;
    }
    return false;
}
