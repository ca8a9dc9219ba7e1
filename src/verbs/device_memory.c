/* Device memory: ordinary memory that the program reaches only by copying, or through a region. */
#include "verbs/limits.h"
#include "verbs/memory.h"
#include "verbs/verb.h"

#include <stdlib.h>

#define COPY_UNIT         4 /* ConnectX copies whole words, and refuses anything else */
#define MAX_LOG_ALIGNMENT 12

struct device_memory {
    struct ibv_dm ibv;
    uint8_t *bytes;
    size_t length;
    atomic_uint users; /* an original counts those of its views too */
    struct share share;
};

static atomic_size_t bytes_in_use[MAX_DEVICES];

static struct share *share_of(struct ibv_dm *dm)
{
    return &container_of(dm, struct device_memory, ibv)->share;
}

static struct device_memory *memory_of(struct ibv_dm *dm)
{
    return container_of(share_of(dm)->original, struct device_memory, share);
}

void *device_memory_bytes(struct ibv_dm *dm, size_t *length)
{
    *length = memory_of(dm)->length;
    return memory_of(dm)->bytes;
}

static atomic_size_t *usage_of(struct ibv_context *context)
{
    return &bytes_in_use[context_of(context)->device->port.index];
}

static int check_copy(struct ibv_dm *dm, uint64_t offset, size_t length)
{
    if (!range_fits(offset, length, memory_of(dm)->length))
        return fail_with(EFAULT);
    return offset % COPY_UNIT || length % COPY_UNIT ? fail_with(EINVAL) : 0;
}

static int copy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *from, size_t length)
{
    int error = check_copy(dm, offset, length);

    if (!error && length)
        memcpy(memory_of(dm)->bytes + offset, from, length);
    return error;
}

static int copy_from_dm(void *to, struct ibv_dm *dm, uint64_t offset, size_t length)
{
    int error = check_copy(dm, offset, length);

    if (!error && length)
        memcpy(to, memory_of(dm)->bytes + offset, length);
    return error;
}

static void free_share(struct share *share)
{
    free(container_of(share, struct device_memory, share));
}

static struct ibv_dm *describe(struct device_memory *memory, struct ibv_context *context,
                               uint32_t handle)
{
    memory->ibv.context = context;
    memory->ibv.memcpy_to_dm = copy_to_dm;
    memory->ibv.memcpy_from_dm = copy_from_dm;
    memory->ibv.comp_mask = IBV_DM_MASK_HANDLE;
    *dm_handle_of(&memory->ibv) = handle;
    memory->share.free = free_share;
    return &memory->ibv;
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
    static atomic_uint handles;
    size_t length = attr->length;

    if (profile_require(FEATURE_DEVICE_MEMORY, "device memory"))
        return fail_null(EOPNOTSUPP);
    if (attr->comp_mask || !length || length > LIMIT_DEVICE_MEMORY ||
        attr->log_align_req > MAX_LOG_ALIGNMENT)
        return fail_null(EINVAL);

    bool has_room = atomic_fetch_add(usage_of(context), length) + length <= LIMIT_DEVICE_MEMORY;
    struct device_memory *memory = has_room ? calloc(1, sizeof(*memory)) : NULL;
    if (!memory || posix_memalign((void **)&memory->bytes, 1U << MAX_LOG_ALIGNMENT, length)) {
        *usage_of(context) -= length;
        free(memory);
        return fail_null(ENOMEM);
    }
    memset(memory->bytes, 0, length);
    memory->length = length;
    describe(memory, context, ++handles);
    share_offer(&memory->share, context, *dm_handle_of(&memory->ibv));
    return &memory->ibv;
}

EXPORT struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t handle)
{
    struct device_memory *view = calloc(1, sizeof(*view));

    if (!view)
        return NULL;
    describe(view, context, handle);

    int error = share_import(&view->share, context, handle);

    if (error)
        free(view);
    return error ? fail_null(-error) : &view->ibv;
}

EXPORT void ibv_unimport_dm(struct ibv_dm *dm)
{
    share_give_up(share_of(dm));
}

static int free_dm(struct ibv_dm *dm)
{
    struct device_memory *memory = memory_of(dm);

    if (share_check(share_of(dm)))
        return fail_with(ENOENT);
    if (memory->users)
        return fail_with(EBUSY);
    *usage_of(dm->context) -= memory->length;
    free(memory->bytes);
    memory->bytes = NULL;
    memory->length = 0;
    share_destroyed(share_of(dm));
    return 0;
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
                                size_t length, unsigned flags)
{
    struct device_memory *memory = memory_of(dm);

    if (pd->context != dm->context || !range_fits(offset, length, memory->length) ||
        share_check(share_of(dm)) || !(flags & IBV_ACCESS_ZERO_BASED) ||
        flags & IBV_ACCESS_ON_DEMAND)
        return fail_null(EINVAL);
    return memory_register(
        pd, (struct extent){(uintptr_t)memory->bytes + offset, length, 0, flags, SOURCE_DEVICE},
        &memory->users);
}

void device_memory_install_ops(struct verbs_context *verbs)
{
    verbs->alloc_dm = alloc_dm;
    verbs->free_dm = free_dm;
    verbs->reg_dm_mr = reg_dm_mr;
}
