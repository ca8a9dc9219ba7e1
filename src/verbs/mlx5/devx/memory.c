/* Umems, in which a program puts its queues, and UARs, in which it rings for them. */
#include "verbs/mlx5/devx/devx.h"

#include "memory/kinds.h"
#include "memory/pins.h"
#include "verbs/pages.h"

#include <stdlib.h>
#include <unistd.h>

#define DEDICATED_UAR (1U << 31) /* a type that older headers lack */

/* The context follows the handle, where libmlx5's other calls look before they refuse. */
struct umem {
    struct mlx5dv_devx_umem handle;
    struct devx_object object;
    struct pin pin;
    uintptr_t start;
    size_t size;
};

struct uar {
    struct mlx5dv_devx_uar handle;
    struct devx_object object;
};

/* A reset clears a QP's record, so even that must be writable. */
static int check_memory(uintptr_t start, size_t size)
{
    if (!size || !range_fits(start, size, UINTPTR_MAX))
        return refuse(EINVAL, "a umem of %zu bytes is out of range", size);
    if (pages_fault_in(start, size, true))
        return refuse(EFAULT, "not all %zu bytes at %p are mapped and writable", size,
                      (void *)start);
    return memlock_take(start, size, 0);
}

/* Only a key can have a pin, which tells when the program takes the memory away. */
static int pin_memory(struct umem *umem)
{
    struct shard *shard = umem->object.shard;

    shard_enter_all(shard);

    struct hca_key *key = umem->object.pinned = shard_key_create(shard, HCA_KEY_REGION);

    if (!key) {
        memlock_release(umem->start, umem->size, 0);
        return verb_leave(shard, -ENOMEM);
    }
    key->base = umem->start;
    key->length = umem->size;
    shard_region_publish(shard, key, &umem->pin, true);
    devx_list(&umem->object, DEVX_UMEM);
    return verb_leave(shard, 0);
}

EXPORT struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg(struct ibv_context *ctx, void *addr,
                                                     size_t size, uint32_t access)
{
    struct umem *umem = calloc(1, sizeof(*umem));

    (void)access; /* it would matter to keys on a umem, which are not modelled */
    if (!umem)
        return NULL;
    umem->start = (uintptr_t)addr;
    umem->size = size;

    int error = devx_object_start(&umem->object, ctx) ?: check_memory(umem->start, size) ?: pin_memory(umem);

    if (error) {
        free(umem);
        return fail_null(-error);
    }
    umem->handle.umem_id = umem->object.number;
    log_call("mlx5dv_devx_umem_reg: umem %#x: %zu bytes at %p", umem->object.number, size, addr);
    return strict_made("umem", &umem->handle);
}

/* As struct mlx5dv_devx_umem_in starts, which older headers lack. */
struct umem_request {
    void *address;
    size_t size;
    uint32_t access;
    uint64_t page_sizes, comp_mask;
};

EXPORT struct mlx5dv_devx_umem *
register_by_request(struct ibv_context *context,
                    const struct umem_request *request) __asm__("mlx5dv_devx_umem_reg_ex");

struct mlx5dv_devx_umem *register_by_request(struct ibv_context *context,
                                             const struct umem_request *request)
{
    if (request->comp_mask)
        return fail_null(-refuse(EOPNOTSUPP, "a umem cannot be a dmabuf"));
    if (!(request->page_sizes & (2ULL * getpagesize() - 1)))
        return fail_null(-refuse(EINVAL, "pgsz_bitmap has no size up to that of a page"));
    return mlx5dv_devx_umem_reg(context, request->address, request->size, request->access);
}

EXPORT int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem *handle)
{
    struct umem *umem = container_of(handle, struct umem, handle);
    struct shard *shard = umem->object.shard;

    if (umem->object.users)
        return verb_result(refuse(EBUSY, "a queue still lies in umem %#x", umem->object.number));
    if (verb_enter_all(shard))
        return 0; /* it stays in the list that a forked child has copied */
    hca_key_withdraw(&shard->hca, umem->object.pinned);
    pin_end(&umem->pin);
    shard_key_destroy(shard, umem->object.pinned);
    devx_unlist(&umem->object);
    shard_leave(shard);
    strict_gone(handle);
    memlock_release(umem->start, umem->size, 0);
    free(umem);
    return 0;
}

/* NULL if it has refused the command. */
static void *find_bytes(struct fw_command *command, struct devx_object *object, uint64_t offset,
                        uint64_t size, unsigned alignment, const char *what)
{
    const struct umem *umem = container_of(object, struct umem, object);

    if (!range_fits(offset, size, umem->size))
        fw_refuse(command, FW_BAD_PARAMETER,
                  "%s takes %llu bytes from offset %llu, and umem %#x has %zu", what,
                  (unsigned long long)size, (unsigned long long)offset, object->number, umem->size);
    else if ((umem->start + offset) % alignment)
        fw_refuse(command, FW_BAD_PARAMETER, "%s is not aligned to %u bytes", what, alignment);
    else if (memory_kinds[__atomic_load_n(&object->pinned->memory, __ATOMIC_RELAXED)].locate)
        fw_refuse(command, FW_BAD_RESOURCE_STATE, "umem %#x was unmapped, freed or protected",
                  object->number);
    else
        return (void *)(umem->start + offset);
    return NULL;
}

bool devx_place(struct fw_command *command, const struct fw_placement *placement,
                struct given_place *place)
{
    struct devx_object *object = devx_call_of(command)->object;
    struct devx_object *entries = devx_find(command, DEVX_UMEM, placement->umem);
    struct devx_object *record =
        entries ? devx_find(command, DEVX_UMEM, placement->record_umem) : NULL;

    if (!record)
        return false;
    *place = (struct given_place){.bytes_key = entries->pinned, .record_key = record->pinned};
    if (!(place->bytes = find_bytes(command, entries, placement->offset, placement->size,
                                    MLX5_BLOCK, "its queue")) ||
        !(place->record =
              find_bytes(command, record, placement->record, MLX5_RECORD_WORDS * sizeof(uint32_t),
                         sizeof(uint32_t), "its doorbell record")))
        return false;
    object->umems[0] = entries;
    object->umems[1] = record;
    entries->users++;
    record->users++;
    return true;
}

/* The types differ in how the page is cached. Nobody reads it: the records tell all. */
EXPORT struct mlx5dv_devx_uar *mlx5dv_devx_alloc_uar(struct ibv_context *context, uint32_t flags)
{
    struct uar *uar = calloc(1, sizeof(*uar));
    int error = uar ? devx_object_start(&uar->object, context) : -ENOMEM;
    uint8_t *page = NULL;

    if (!error && flags > MLX5DV_UAR_ALLOC_TYPE_NC && flags != DEDICATED_UAR)
        error = refuse(EOPNOTSUPP, "there is no type of UAR %#x", flags);
    if (!error && !(page = aligned_alloc(getpagesize(), getpagesize())))
        error = -ENOMEM;
    if (error) {
        free(uar);
        return fail_null(-error);
    }
    shard_enter(uar->object.shard);
    devx_list(&uar->object, DEVX_UAR);
    shard_leave(uar->object.shard);
    uar->handle = (struct mlx5dv_devx_uar){
        .reg_addr = page + BLUEFLAME_AT, .base_addr = page, .page_id = uar->object.number};
    return strict_made("UAR", &uar->handle);
}

EXPORT void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar *handle)
{
    struct uar *uar = container_of(handle, struct uar, handle);

    if (verb_enter_all(uar->object.shard))
        return; /* as a umem does */
    devx_unlist(&uar->object);
    shard_leave(uar->object.shard);
    strict_gone(handle);
    free(handle->base_addr);
    free(uar);
}
