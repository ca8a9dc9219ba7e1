/*
 * This folder is the face that a program sees: the ABI of libibverbs, and the commands that
 * librdmacm writes to its device (rdma_cm_*.c). It checks each call as Linux and a card would, and
 * owns the send, receive and completion queues, which the engine reaches through face.c. There is a
 * file for each kind of object. This header has the objects that the queues refer to.
 *
 * Invariants:
 *   - Each object embeds the structure of verbs.h that the program holds: see context_of().
 *   - Functions here return 0 or a negative errno. Only an entry point turns that into its verb's
 *     own convention (base/export.h).
 *   - A queue's slot is free only once its completion, or a later send's, has been polled.
 *   - A domain, CQ or SRQ counts its users, and destroying one that has any fails with EBUSY.
 *   - A forked child cannot use its parent's queues: verb_enter() refuses with EIO.
 *
 * A queue is on a shard (grouping.h), whose lock covers it. A verb enters that shard, or all of
 * them if it makes, changes or destroys a QP or a key (verb.h). The lock of an ibv_wr_* batch, or
 * of an ibv_start_poll() batch, is taken before a shard's. The locks of channel.c, async.c,
 * sharing.c and strict.c are taken after it. It is never held while we wait for the program to
 * acknowledge an event, or call a parent domain's allocator.
 */
#pragma once

#include "adapter/adapter.h"
#include "adapter/listings.h"
#include "base/export.h"
#include "base/later_verbs.h"
#include "verbs/async.h"
#include "verbs/handle.h"
#include "verbs/sharing.h"

/* Vendor libraries read their own fields past the public structures, and must find zeroes. */
#define VENDOR_ROOM 4096

struct context {
    const struct device *device;
    uint32_t number; /* unique in the process */
    struct family family;
    bool is_imported;
    struct async_queue async;
    struct list keys;        /* its regions and windows, under all locks */
    struct shard *key_shard; /* where those are; NULL before the first */
    atomic_uint users;       /* its CQs and domains, which all other objects refer to */
    struct listing listing;
    /* Later releases of verbs.h grow this at the front, and `verbs.sz` tells them how far. */
    struct verbs_context verbs;
    char vendor_room[VENDOR_ROOM];
};

/* A protection domain, or a parent domain over one. It is in no shard, so a child may use it. */
struct pd {
    struct ibv_pd ibv;
    struct handle handle;
    uint32_t number;    /* a parent domain has its protection domain's */
    atomic_uint users;  /* whoever is created on it counts itself here */
    unsigned removals;  /* of its device, when it was made */
    struct share share; /* unless it is a parent domain */
    bool is_parent;
    struct ibv_parent_domain_init_attr parent; /* what comp_mask leaves out is NULL */
    struct listing listing;
};

struct ah {
    struct ibv_ah ibv;
    struct wire_path path;
    uint64_t vector[]; /* only with --mlx5: the path in the card's format */
};

#define XRCD_NUMBER_BIT (1U << 31) /* set in the number of every XRC domain, and of no PD */

struct xrcd {
    struct ibv_xrcd ibv;
    uint32_t number; /* the same for one file on one device in every process */
    atomic_uint users;
};

static inline struct context *context_of(struct ibv_context *context)
{
    return container_of(context, struct context, verbs.context);
}

static inline struct pd *pd_of(struct ibv_pd *pd)
{
    return container_of(pd, struct pd, ibv);
}

/* Linux answers every command to a removed device with EIO. */
static inline int context_check(struct ibv_context *context)
{
    return context_of(context)->device->port.is_removed ? -EIO : 0;
}

/* What was made before a removal stays dead when the device returns. */
static inline int pd_check_device(struct ibv_pd *pd)
{
    return pd_of(pd)->removals == context_of(pd->context)->device->port.removals ? 0 : -EIO;
}

static inline int pd_check(struct ibv_pd *pd)
{
    return handle_check(pd_of(pd)->handle, pd, "PD");
}

/* NULL if the context has none. */
struct ibv_pd *pd_with_number(struct ibv_context *context, uint32_t number);

static inline struct ah *ah_of(struct ibv_ah *ah)
{
    return container_of(ah, struct ah, ibv);
}

static inline struct xrcd *xrcd_of(struct ibv_xrcd *xrcd)
{
    return container_of(xrcd, struct xrcd, ibv);
}

/* Enters the first shard, and returns it. Starts the adapter if need be. NULL with errno. */
struct shard *verbs_shard_open(void);

/* Resets the QPs that a closing context leaves behind, so that their peers get no more answers. */
void qp_stop_all(struct context *context);

/* Each fills in the operations on its kind of object. */
void cq_install_ops(struct verbs_context *verbs);
void qp_install_ops(struct verbs_context *verbs);
void srq_install_ops(struct verbs_context *verbs);
void device_memory_install_ops(struct verbs_context *verbs);
void domain_install_ops(struct verbs_context *verbs);
void memory_install_ops(struct verbs_context *verbs);
void query_install_ops(struct verbs_context *verbs);
void xrcd_install_ops(struct verbs_context *verbs);

/* Returns 0, or -EINVAL for a wrong port, an unused GID index, or on RoCE a missing GRH. */
int path_from_ah_attr(const struct device *device, const struct ibv_ah_attr *attr,
                      struct wire_path *path);
void path_to_ah_attr(const struct wire_path *path, struct ibv_ah_attr *attr);

/* Between IBV_ACCESS_* and enum hca_access. Other bits are dropped. */
unsigned access_from_ibv(unsigned flags);
unsigned access_to_ibv(unsigned access);
