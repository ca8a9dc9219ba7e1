/* Memory regions and windows. */
#include "verbs/memory.h"

#include "memory/disk_mappings.h"
#include "memory/kinds.h"
#include "memory/pins.h"
#include "verbs/limits.h"
#include "verbs/pages.h"
#include "verbs/verb.h"

#include <stdlib.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define KNOWN_FLAGS ((IBV_ACCESS_HUGETLB << 1) - 1)

#define FLUSH_FLAGS (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT)

/* An entry of the adapter's key table. */
struct held_key {
    struct shard *shard;
    struct hca_key *entry;
    struct handle handle;
    struct list node; /* in its context, unless the shard is inherited */
    struct pin *pin;  /* while it has one */
};

struct region {
    struct ibv_mr ibv;
    struct held_key key;
    struct extent extent;
    atomic_uint *holder;
    struct pin pin;
    struct share share; /* a view has only this and `ibv` */
};

struct window {
    struct ibv_mw ibv;
    struct held_key key;
};

static struct quota {
    atomic_uint count;
} regions, windows;

static const struct {
    unsigned ibv, hca;
} rights[] = {
    {IBV_ACCESS_LOCAL_WRITE, HCA_LOCAL_WRITE},
    {IBV_ACCESS_REMOTE_WRITE, HCA_REMOTE_WRITE},
    {IBV_ACCESS_REMOTE_READ, HCA_REMOTE_READ},
    {IBV_ACCESS_REMOTE_ATOMIC, HCA_REMOTE_ATOMIC},
    {IBV_ACCESS_MW_BIND, HCA_MAY_BIND},
    {IBV_ACCESS_ZERO_BASED, HCA_ZERO_BASED},
    {IBV_ACCESS_FLUSH_GLOBAL, HCA_FLUSH_GLOBAL},
    {IBV_ACCESS_FLUSH_PERSISTENT, HCA_FLUSH_PERSISTENT},
};

unsigned access_from_ibv(unsigned flags)
{
    unsigned access = 0;

    for (size_t i = 0; i < ARRAY_SIZE(rights); i++)
        access |= flags & rights[i].ibv ? rights[i].hca : 0;
    return access;
}

unsigned access_to_ibv(unsigned access)
{
    unsigned flags = 0;

    for (size_t i = 0; i < ARRAY_SIZE(rights); i++)
        flags |= access & rights[i].hca ? rights[i].ibv : 0;
    return flags;
}

/* A forked child starts the list afresh, since its parent's keys are not in the child's table. */
static struct list *keys_of(struct context *context, struct shard *shard)
{
    if (context->key_shard != shard) {
        context->key_shard = shard;
        list_init(&context->keys);
    }
    return &context->keys;
}

/* Takes a key for an object of a PD. Returns true with the lock held, or false with errno. */
static bool take_key(struct held_key *key, struct ibv_pd *pd, enum hca_key_kind kind)
{
    struct quota *quota = kind == HCA_KEY_REGION ? &regions : &windows;

    if (pd_check(pd) || pd_check_device(pd))
        return fail_null(pd_check(pd) ? EINVAL : EIO);
    key->shard = verb_open_all();
    if (!key->shard)
        return false;
    key->entry = quota->count < (quota == &regions ? profile()->mrs : LIMIT_MWS)
                     ? shard_key_create(key->shard, kind)
                     : NULL;
    if (!key->entry) {
        shard_leave(key->shard);
        errno = ENOMEM;
        return false;
    }
    key->entry->pd = pd_of(pd)->number;
    key->handle = (struct handle){pd->context, key->entry->key};
    list_append(keys_of(context_of(pd->context), key->shard), &key->node);
    quota->count++;
    pd_of(pd)->users++;
    return true;
}

static void withdraw(struct held_key *key)
{
    strict_key_ends(key->entry);
    hca_key_withdraw(&key->shard->hca, key->entry);
    if (key->pin)
        pin_end(key->pin);
    key->pin = NULL;
}

/* Returns 0, or -EBUSY for a region that has windows. */
static int drop_key(struct held_key *key, struct ibv_pd *pd, struct quota *quota)
{
    if (!key->shard->is_inherited) {
        shard_enter_all(key->shard);
        shard_take_in(key->shard);
        if (key->entry->windows)
            return verb_leave(key->shard, refuse(EBUSY, "a window is bound to the region"));
        withdraw(key);
        shard_key_destroy(key->shard, key->entry);
        list_remove(&key->node);
        shard_leave(key->shard);
    }
    quota->count--;
    pd_of(pd)->users--;
    return 0;
}

void memory_withdraw_all(struct context *context)
{
    struct shard *shard = context->key_shard;

    if (!shard || shard->is_inherited)
        return;
    shard_enter_all(shard);
    /* Windows first: they use their regions' pins. */
    list_for_each (node, &context->keys)
        if (!container_of(node, struct held_key, node)->pin)
            withdraw(container_of(node, struct held_key, node));
    list_for_each (node, &context->keys)
        withdraw(container_of(node, struct held_key, node));
    shard_leave(shard);
}

static int check_flags(unsigned flags)
{
    if (flags & ~(KNOWN_FLAGS | FLUSH_FLAGS | IBV_ACCESS_OPTIONAL_RANGE))
        return refuse(EINVAL, "unknown access flags in %#x", flags);
    if (flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
        !(flags & IBV_ACCESS_LOCAL_WRITE))
        return refuse(EINVAL, "remote write or atomic access needs local write too");
    if (flags & IBV_ACCESS_ON_DEMAND && profile_require(FEATURE_ON_DEMAND, "on-demand paging"))
        return -EOPNOTSUPP;
    if (flags & IBV_ACCESS_FLUSH_PERSISTENT)
        return refuse(EOPNOTSUPP, "no registered memory is persistent");
    return flags & FLUSH_FLAGS ? profile_require(FEATURE_FLUSH, "FLUSH") : 0;
}

/* Checks an extent, and faults its pages in unless they come on demand. */
static int prepare(const struct extent *extent)
{
    bool on_demand = extent->flags & IBV_ACCESS_ON_DEMAND;
    bool writing = extent->flags & MEMORY_WRITING_FLAGS;
    int error = check_flags(extent->flags);

    if (error)
        return error;
    if (on_demand && !extent->start && !extent->iova && extent->length == SIZE_MAX)
        return 0; /* an implicit region: the whole address space */
    if (extent->source != SOURCE_PROGRAM)
        return 0; /* its range is checked already, and may be empty */
    if (!extent->length) {
        /*
         * Linux's ib_umem_get() refuses a region of no pages. It counts one page for an empty
         * region that starts inside a page.
         */
        if (on_demand || extent->start % getpagesize() == 0 ||
            profile()->lacks & FEATURE_EMPTY_REGIONS)
            return refuse(EINVAL, "the region is empty");
    } else if (extent->length > LIMIT_MR_SIZE ||
               !range_fits(extent->start, extent->length, UINTPTR_MAX) ||
               !range_fits(extent->iova, extent->length - 1, UINT64_MAX)) {
        return refuse(EINVAL, "a region of %zu bytes is out of range", extent->length);
    }
    /* Hardware translates whole pages. */
    if (!(extent->flags & IBV_ACCESS_ZERO_BASED) && (extent->start - extent->iova) % getpagesize())
        return refuse(EINVAL, "an iova must have the same offset in its page as the address");
    if (!on_demand && pages_fault_in(extent->start, MAX(extent->length, 1), writing))
        return refuse(EFAULT, "not all %zu bytes at %p are mapped and %s", extent->length,
                      (void *)extent->start, writing ? "writable" : "readable");
    if (!on_demand && writing && disk_mappings_overlap(extent->start, extent->length))
        return refuse(EFAULT, "a shared mapping of a file on disk cannot be pinned for writing");
    return 0;
}

static enum memory_kind kind_of(const struct extent *extent)
{
    if (extent->source == SOURCE_NOTHING)
        return MEMORY_NULL;
    if ((extent->flags & IBV_ACCESS_ON_DEMAND) || extent->source == SOURCE_FILE)
        return MEMORY_ON_DEMAND;
    return is_strict() ? MEMORY_WATCHED : MEMORY_PLAIN;
}

static void publish(struct region *region)
{
    const struct extent *extent = &region->extent;
    struct hca_key *entry = region->key.entry;

    entry->memory = kind_of(extent);
    entry->is_on_demand = extent->flags & IBV_ACCESS_ON_DEMAND;
    entry->access = access_from_ibv(extent->flags & ~IBV_ACCESS_ZERO_BASED);
    entry->pd = pd_of(region->ibv.pd)->number;
    entry->iova = extent->flags & IBV_ACCESS_ZERO_BASED ? 0 : extent->iova;
    entry->length = extent->length;
    entry->base = extent->start;
    entry->local_flip = is_strict() ? 0x55 : 0;
    region->ibv.lkey = entry->key ^ entry->local_flip;
    region->key.pin = entry->is_on_demand || extent->source ? NULL : &region->pin;
    shard_region_publish(region->key.shard, entry, region->key.pin,
                         extent->flags & MEMORY_WRITING_FLAGS);
    region->ibv.addr = extent->source ? NULL : (void *)extent->start;
    region->ibv.length = extent->length;
    log_call("ibv_reg_mr: MR %#x: %zu bytes at %p, access %#x", entry->key, extent->length,
             (void *)extent->start, extent->flags);
}

static struct region *region_of_share(struct share *share)
{
    return container_of(share, struct region, share);
}

static void free_region(struct share *share)
{
    free(region_of_share(share));
}

struct ibv_mr *memory_register(struct ibv_pd *pd, struct extent extent, atomic_uint *holder)
{
    int error = injected(reg_mr, pd->context, 0) ?: prepare(&extent);

    if (error ||
        (!extent.source && (error = memlock_take(extent.start, extent.length, extent.flags))))
        return fail_null(-error);

    struct region *region = calloc(1, sizeof(*region));
    if (!region || !take_key(&region->key, pd, HCA_KEY_REGION)) {
        if (!extent.source)
            memlock_release(extent.start, extent.length, extent.flags);
        free(region);
        return NULL;
    }
    uint32_t key = region->key.entry->key;
    region->ibv =
        (struct ibv_mr){.context = pd->context, .pd = pd, .handle = key, .lkey = key, .rkey = key};
    region->extent = extent;
    region->holder = holder;
    if (holder)
        ++*holder;
    publish(region);
    shard_leave(region->key.shard);
    region->share.free = free_region;
    share_offer(&region->share, pd->context, key);
    return strict_made("region", &region->ibv);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                       uint64_t iova, unsigned flags)
{
    return memory_register(
        pd, (struct extent){(uintptr_t)address, length, iova, flags, SOURCE_PROGRAM}, NULL);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length,
                                      uint64_t iova, int flags)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, flags);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int flags)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, flags);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *given)
{
    struct share *share = &container_of(given, struct region, ibv)->share;
    struct region *region = region_of_share(share->original);
    struct ibv_mr *mr = &region->ibv;
    int error = share_check(share) ?: handle_check(region->key.handle, mr, "region");

    if (error || (error = injected(dereg_mr, mr->context, 0)) ||
        (error = drop_key(&region->key, mr->pd, &regions)))
        return fail_with(-error);
    strict_gone(mr);
    if (region->extent.source == SOURCE_PROGRAM)
        memlock_release(region->extent.start, region->extent.length, region->extent.flags);
    else if (region->extent.source == SOURCE_DMABUF || region->extent.source == SOURCE_FILE)
        dmabuf_unmap(&region->extent);
    log_call("ibv_dereg_mr: MR %#x: deregistered", mr->lkey);
    if (region->holder)
        --*region->holder;
    share_destroyed(share);
    return 0;
}

static struct ibv_mr *alloc_null_mr(struct ibv_pd *pd)
{
    struct extent extent = {
        .length = SIZE_MAX, .flags = IBV_ACCESS_LOCAL_WRITE, .source = SOURCE_NOTHING};

    if (profile_require(FEATURE_NULL_REGIONS, "null regions"))
        return fail_null(EOPNOTSUPP);
    return memory_register(pd, extent, NULL);
}

EXPORT struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t handle)
{
    struct region *view = calloc(1, sizeof(*view));

    if (!view)
        return NULL;
    view->share.free = free_region;

    int error = share_import(&view->share, pd->context, handle);

    if (error) {
        free(view);
        return fail_null(-error);
    }
    view->ibv = region_of_share(view->share.original)->ibv;
    view->ibv.context = pd->context;
    view->ibv.pd = pd;
    view->ibv.addr = NULL;
    log_call("ibv_import_mr: MR %#x", handle);
    return &view->ibv;
}

EXPORT void ibv_unimport_mr(struct ibv_mr *mr)
{
    share_give_up(&container_of(mr, struct region, ibv)->share);
}

/* The region keeps its keys. On failure it is as it was. */
static int register_again(struct region *region, struct ibv_pd *pd, const struct extent *extent)
{
    struct shard *shard = region->key.shard;

    if (region->extent.source)
        return -EOPNOTSUPP;
    if (shard->is_inherited || pd->context != region->ibv.context)
        return -EINVAL;

    int error = prepare(extent);
    if (error)
        return error;
    shard_enter_all(shard);
    shard_take_in(shard);
    if (region->key.entry->windows)
        return verb_leave(shard, refuse(EBUSY, "a window is bound to the region"));
    if (memlock_take(extent->start, extent->length, extent->flags))
        return verb_leave(shard, -ENOMEM);
    memlock_release(region->extent.start, region->extent.length, region->extent.flags);
    withdraw(&region->key);
    pd_of(pd)->users++;
    pd_of(region->ibv.pd)->users--;
    region->ibv.pd = pd;
    region->extent = *extent;
    publish(region);
    shard_leave(shard);
    return 0;
}

EXPORT int ibv_rereg_mr(struct ibv_mr *mr, int changes, struct ibv_pd *pd, void *address,
                        size_t length, int flags)
{
    struct region *region = container_of(mr, struct region, ibv);
    struct extent extent = region->extent;
    bool moves = changes & IBV_REREG_MR_CHANGE_TRANSLATION;

    if (!(changes & IBV_REREG_MR_CHANGE_PD))
        pd = mr->pd;
    if (region->share.original != &region->share || !changes ||
        changes & ~IBV_REREG_MR_FLAGS_SUPPORTED || !pd || (moves && (!address || !length)) ||
        (flags && !(changes & IBV_REREG_MR_CHANGE_ACCESS))) {
        errno = EINVAL;
        return IBV_REREG_MR_ERR_INPUT;
    }
    if (moves)
        extent = (struct extent){(uintptr_t)address, length, (uintptr_t)address, extent.flags,
                                 extent.source};
    if (changes & IBV_REREG_MR_CHANGE_ACCESS)
        extent.flags = flags;

    int error = handle_check(region->key.handle, mr, "region") ?: pd_check(pd) ?: pd_check_device(pd) ?: register_again(region, pd, &extent);
    if (error)
        errno = -error;
    return error ? IBV_REREG_MR_ERR_CMD : 0;
}

/* Where the bytes of an SGE are, if it lies in an on-demand region that grants the right. */
static int locate_on_demand(struct ibv_pd *pd, const struct ibv_sge *sge, unsigned right,
                            uintptr_t *start)
{
    struct hca_key_use use = {
        .key = sge->lkey, .pd = pd_of(pd)->number, .address = sge->addr, .length = sge->length};
    struct hca_diagnosis why;
    struct shard *shard = verbs_shard_open();
    int error = 0;

    if (!shard)
        return -errno;

    const struct hca_key *entry = hca_key_check(&shard->hca.keys, &use, &why);
    if (!entry)
        error = -EFAULT;
    else if (!entry->is_on_demand)
        error = -EINVAL;
    else if (right & ~entry->access)
        error = -EPERM;
    else
        *start = hca_key_position(entry, sge->addr);
    shard_leave(shard);
    return error;
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                     struct ibv_sge *sges, uint32_t count)
{
    bool writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    bool faults = writing || advice == IBV_ADVISE_MR_ADVICE_PREFETCH;

    if (profile_require(FEATURE_ON_DEMAND, "on-demand paging") ||
        (!faults && advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT))
        return fail_with(EOPNOTSUPP);
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH || !count)
        return fail_with(EINVAL);
    for (uint32_t i = 0; i < count; i++) {
        uintptr_t start = 0;
        int error = locate_on_demand(pd, &sges[i], writing ? HCA_LOCAL_WRITE : 0, &start);

        if (error)
            return fail_with(-error);
        /*
         * Without IBV_ADVISE_MR_FLAG_FLUSH the advice is only a hint, and a failure is not
         * reported.
         */
        if (faults && pages_fault_in(start, sges[i].length, writing) && flags)
            return fail_with(EFAULT);
    }
    return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    if (injected(alloc_mw, pd->context, 0))
        return NULL;
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return fail_null(EINVAL);

    struct window *window = calloc(1, sizeof(*window));
    if (!window ||
        !take_key(&window->key, pd, type == IBV_MW_TYPE_1 ? HCA_KEY_WINDOW_1 : HCA_KEY_WINDOW_2)) {
        free(window);
        return NULL;
    }
    uint32_t key = window->key.entry->key;
    window->ibv =
        (struct ibv_mw){.context = pd->context, .pd = pd, .rkey = key, .handle = key, .type = type};
    adapter_unite(window->key.shard->adapter); /* work requests change its key */
    shard_leave(window->key.shard);
    log_call("ibv_alloc_mw: window %#x", key);
    return strict_made("window", &window->ibv);
}

static int dealloc_mw(struct ibv_mw *mw)
{
    struct window *window = container_of(mw, struct window, ibv);
    int error =
        handle_check(window->key.handle, mw, "window") ?: drop_key(&window->key, mw->pd, &windows);

    if (error)
        return fail_with(-error);
    log_call("ibv_dealloc_mw: window %#x", mw->rkey);
    strict_gone(mw);
    free(window);
    return 0;
}

void memory_install_ops(struct verbs_context *verbs)
{
    verbs->alloc_null_mr = alloc_null_mr;
    verbs->advise_mr = advise_mr;
    verbs->context.ops.alloc_mw = alloc_mw;
    verbs->context.ops.dealloc_mw = dealloc_mw;
}
