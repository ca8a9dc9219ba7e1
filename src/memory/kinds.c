#include "memory/kinds.h"

#include "memory/guarded.h"
#include "memory/pins.h"

static void *locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                    uint32_t *length, bool writing)
{
    (void)kind, (void)writing;
    return pin_locate(key->handle, position, length);
}

static bool copy(void *to, const void *from, size_t length)
{
    return !length || pins_copy(to, from, length, guarded_copy);
}

const struct hca_memory memory_kinds[HCA_MEMORY_KINDS] = {
    [MEMORY_ON_DEMAND] = {NULL, copy, guarded_is_writable},
    [MEMORY_MOVED] = {locate, NULL, NULL},
    [MEMORY_MOVED_GUARDED] = {locate, copy, guarded_is_writable},
};
