/* Listing, opening and closing devices. */
#include "base/descriptor.h"
#include "verbs/context.h"
#include "verbs/faults.h"
#include "verbs/limits.h"
#include "verbs/memory.h"
#include "verbs/raw.h"
#include "verbs/strict.h"
#include "verbs/verb.h"

#include <dlfcn.h>
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct listed_device {
    const struct device *device;
    struct ibv_device ibv;
    char vendor_room[VENDOR_ROOM];
};

/* They last as long as the process, so a context may outlive the list that it came from. */
static struct listed_device listed[MAX_DEVICES];

static const struct device *device_of(struct ibv_device *device)
{
    return container_of(device, struct listed_device, ibv)->device;
}

static void describe_devices(void)
{
    unsigned count;
    const struct device *devices = process_devices(&count);

    for (unsigned i = 0; i < count; i++) {
        struct ibv_device *ibv = &listed[i].ibv;

        listed[i].device = &devices[i];
        ibv->node_type = IBV_NODE_CA;
        ibv->transport_type = IBV_TRANSPORT_IB;
        snprintf(ibv->name, sizeof(ibv->name), "%s", devices[i].name);
        snprintf(ibv->dev_name, sizeof(ibv->dev_name), "uverbs%u", i);
        snprintf(ibv->dev_path, sizeof(ibv->dev_path), "/sys/class/infiniband_verbs/uverbs%u", i);
        snprintf(ibv->ibdev_path, sizeof(ibv->ibdev_path), "/sys/class/infiniband/%s",
                 devices[i].name);
    }
}

EXPORT struct ibv_device **ibv_get_device_list(int *num_devices)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    unsigned count;

    if (num_devices)
        *num_devices = 0;
    if (!process_devices(&count) || faults_on_listing())
        return NULL;
    pthread_once(&once, describe_devices);

    struct ibv_device **list = calloc(count + 1, sizeof(*list));
    if (!list)
        return NULL;

    int present = 0;

    for (unsigned i = 0; i < count; i++)
        if (!listed[i].device->port.is_removed)
            list[present++] = &listed[i].ibv;
    if (num_devices)
        *num_devices = present;
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

EXPORT __be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(device_of(device)->guid);
}

/* The index by which RDMA netlink knows it. */
EXPORT int ibv_get_device_index(struct ibv_device *device)
{
    return device_of(device)->port.index;
}

/*
 * A verb that is newer than this library runs in the stock libibverbs, which finds the device's
 * operations through `priv`. A context that the stock library has only initialised refuses every
 * verb, so our contexts use the `priv` of such a one. Returns NULL if that library is not loaded.
 */
static struct verbs_ex_private *refusing_operations(void)
{
    static struct listed_device unused; /* the stock library counts references in it */
    static struct ibv_context *_Atomic stock;
    enum { WORDS = 1024 };

    if (stock)
        return verbs_get_ctx(stock)->priv;

    void **(*initialise)(struct ibv_device *, int, size_t, void *, uint32_t) =
        dlsym(RTLD_DEFAULT, "_verbs_init_and_alloc_context");
    if (!initialise) {
        dlerror();
        return NULL;
    }
    /* The offset of the ibv_context differs by release. Its first field is the device. */
    void **words = initialise(&unused.ibv, -1, WORDS * sizeof(*words), NULL, 0);
    for (unsigned i = 0; words && i < WORDS; i++) {
        if (words[i] == &unused.ibv) {
            stock = (struct ibv_context *)&words[i];
            return verbs_get_ctx(stock)->priv;
        }
    }
    return NULL;
}

static void install_ops(struct verbs_context *verbs)
{
    verbs->sz = sizeof(*verbs);
    verbs->priv = refusing_operations();
    verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    cq_install_ops(verbs);
    qp_install_ops(verbs);
    srq_install_ops(verbs);
    device_memory_install_ops(verbs);
    domain_install_ops(verbs);
    memory_install_ops(verbs);
    query_install_ops(verbs);
    raw_install_ops(verbs);
    xrcd_install_ops(verbs);
    mlx5_install_ops(verbs);
    strict_install_ops(verbs);
}

static int start_context(struct context *context)
{
    static atomic_uint openings;

    context->number = ++openings;
    context->verbs.context.num_comp_vectors = LIMIT_COMP_VECTORS;
    pthread_mutex_init(&context->verbs.context.mutex, NULL);
    install_ops(&context->verbs);
    return async_open(context);
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    /*
     * With --net, and on InfiniBand, the adapter starts now. The port's events need its thread, and
     * a UDP port that is in use is then reported at once.
     */
    if ((*process_settings()->net || device_of(device)->port.subnet) && !verb_shard())
        return NULL;

    struct context *context =
        faults_on_open(device_of(device)) ? NULL : calloc(1, sizeof(*context));

    if (!context)
        return NULL;

    struct ibv_context *ibv = &context->verbs.context;

    context->device = device_of(device);
    ibv->device = device;
    log_call("ibv_open_device: %s", device->name);

    /* No command goes through it. It is a file of its own so that ibv_import_device() knows it. */
    ibv->cmd_fd = descriptor_expose(memfd_create("softhca-context", MFD_CLOEXEC), context);

    int error = ibv->cmd_fd < 0 ? -errno : start_context(context);

    if (error) {
        descriptor_close_exposed(ibv->cmd_fd, context);
        free(context);
        return fail_null(-error);
    }
    family_start(context);
    listing_show(&context->listing, &(struct listed_object){.kind = LISTED_CONTEXT,
                                                            .port = context->device->port.index});
    return ibv;
}

/*
 * As with libibverbs, the memory of objects that the program did not destroy is leaked. They refer
 * to their context, so it stays too.
 */
static void end_context(struct context *context)
{
    if (!context->users) {
        free(context);
        return;
    }
    qp_stop_all(context);
    memory_withdraw_all(context);
}

/* The context owns the descriptor from now on, unless this fails. */
EXPORT struct ibv_context *ibv_import_device(int cmd_fd)
{
    if (!process_settings() || profile_require(FEATURE_IMPORTING, "way to import a context"))
        return fail_null(EOPNOTSUPP);

    struct context *context = calloc(1, sizeof(*context));
    int error = context ? family_join(context, cmd_fd) : -ENOMEM;

    if (error) {
        free(context);
        return fail_null(-error);
    }
    if ((error = start_context(context))) {
        family_leave(context, end_context);
        return fail_null(-error);
    }
    context->verbs.context.cmd_fd = cmd_fd;
    context->is_imported = true;
    log_call("ibv_import_device: %s", context->device->name);
    return &context->verbs.context;
}

EXPORT int ibv_close_device(struct ibv_context *ibv)
{
    struct context *context = context_of(ibv);

    log_call("ibv_close_device: %s", ibv->device->name);
    listing_hide(&context->listing);
    async_close(context);
    if (!context->is_imported)
        descriptor_close_exposed(ibv->cmd_fd, context);
    else if (descriptor_identity(ibv->cmd_fd) == context->family.file)
        close(ibv->cmd_fd);
    family_leave(context, end_context);
    return 0;
}

/* A region follows its process's own copy of a page, so a fork needs no preparation. */
EXPORT int ibv_fork_init(void)
{
    return 0;
}

EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

EXPORT int ibv_dontfork_range(void *base, size_t size)
{
    (void)base, (void)size;
    return 0;
}

EXPORT int ibv_dofork_range(void *base, size_t size)
{
    (void)base, (void)size;
    return 0;
}
