/*
 * ibv_import_*. Contexts that were imported from each other are a *family*, and know the same PDs,
 * regions and device memory. Importing one of those makes a *view* of the *original*. Either can
 * destroy the object, and each is freed when the program has given it up and nothing refers to it.
 *
 * A family lies in one process, since the objects do. These functions take a lock of their own.
 */
#pragma once

#include "base/list.h"

#include <infiniband/verbs.h>
#include <stdatomic.h>

struct context;

/* A context's part in its family. */
struct family {
    struct list node;
    uint32_t number;
    uint64_t file;  /* what its cmd_fd is open on */
    unsigned forks; /* that led to the process which opened it */
    bool is_closed;
};

struct share {
    /* The owner sets these. The function also tells the kinds apart. */
    void (*free)(struct share *share);
    const atomic_uint *users; /* of a view that others may still refer to; or NULL */

    struct list node, views;
    struct share *original; /* itself, unless it is a view */
    uint32_t family, handle;
    bool is_given_up, is_destroyed;
};

/* Offers an original for importing. */
void share_offer(struct share *share, struct ibv_context *context, uint32_t handle);

/* The original of a kind that has this handle, or NULL. */
struct share *share_find(void (*kind)(struct share *share), struct ibv_context *context,
                         uint32_t handle);

/* Makes `view` one of the object that has this handle. Returns 0, -ENOENT or -EOPNOTSUPP. */
int share_import(struct share *view, struct ibv_context *context, uint32_t handle);

/* Returns 0, or -ENOENT if the object has been destroyed through another of its shares. */
int share_check(const struct share *share);

/* Of the original and all its views. */
unsigned share_count_users(const struct share *share);

/* These may free it. The second is for the share through which the object has been destroyed. */
void share_give_up(struct share *share);
void share_destroyed(struct share *share);

/* Enters a new context, in a family of its own or in that of the context that `cmd_fd` is of. */
void family_start(struct context *context);
int family_join(struct context *context, int cmd_fd);

/* As in Linux, objects last until the whole family is closed. `end` gets each context that is over.
 */
void family_leave(struct context *context, void (*end)(struct context *context));
