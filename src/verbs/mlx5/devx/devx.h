/*
 * DEVX: a program gives the card's firmware commands itself. They pass through the interpreter that
 * the PCI function has (mlx5/command.h). Each handler here then calls the verbs that would have
 * made or changed such an object, so limits, faults and `softhca ps` treat it like any other.
 *
 * Invariants:
 *   - A command sees only objects of its own context, whether DEVX or a verb has made them.
 *   - A queue counts as a user of its two umems, which cannot be deregistered meanwhile.
 *   - The events of an object go to its subscribers, and never to ibv_get_async_event().
 *
 * A handler runs without a lock. The shard's covers the list of objects, and all subscriptions.
 */
#pragma once

#include "mlx5/qp.h"
#include "verbs/mlx5/inside.h"

enum devx_kind { DEVX_UMEM, DEVX_UAR, DEVX_KEY, DEVX_CQ, DEVX_RMP, DEVX_QP, DEVX_DCT };

/* This is also a struct mlx5dv_devx_obj. */
struct devx_object {
    struct ibv_context *context; /* first, where libmlx5's other calls look before they refuse */
    struct shard *shard;
    enum devx_kind kind;
    uint32_t number;
    struct list node; /* among the umems and UARs, if it is one */
    atomic_uint users;
    struct devx_object *umems[2];
    struct list subscriptions;
    uint32_t user_index;
    uint8_t *qp_context; /* as commands have left it */
    union {
        struct hca_key *pinned; /* a umem's; it belongs to no PD */
        struct mlx5dv_mkey *key;
        struct ibv_cq *cq;
        struct ibv_srq *srq;
        struct ibv_qp *qp;
    };
};

enum devx_entrance { DEVX_GENERAL, DEVX_CREATE, DEVX_MODIFY, DEVX_QUERY };

/* What a command's `device` is. */
struct devx_call {
    enum devx_entrance entrance;
    struct ibv_context *context;
    struct shard *shard;
    struct devx_object *object; /* that it makes, or is about; or NULL */
    struct ibv_qp *qp;          /* that it is about; or NULL */
};

static inline struct devx_call *devx_call_of(const struct fw_command *command)
{
    return command->device;
}

/* An EQ's number is that of its completion vector, plus this. */
enum { DEVX_FIRST_EQ = 1 };

/* objects.c */

/* Starts an object, and the adapter if need be. Returns 0 or a negative errno. */
int devx_object_start(struct devx_object *object, struct ibv_context *context);

/* Destroys what a command has made of it, and frees it. Returns 0, or a positive errno. */
int devx_object_destroy(struct devx_object *object);

/* Numbers a umem or a UAR, for commands to find. Both need the lock. */
void devx_list(struct devx_object *object, enum devx_kind kind);
void devx_unlist(struct devx_object *object);

/* These give NULL, or false, if they have refused the command. */
struct devx_object *devx_find(struct fw_command *command, enum devx_kind kind, uint32_t number);
struct ibv_pd *devx_find_pd(struct fw_command *command, uint32_t number);
struct ibv_cq *devx_find_cq(struct fw_command *command, uint32_t number);
struct ibv_srq *devx_find_srq(struct fw_command *command, uint32_t number);

/* Refuses the command, because a verb has failed with this errno. */
bool devx_refuse(struct fw_command *command, const char *verb, int error);

/* Accepts a command that has made its object. */
bool devx_accept(struct fw_command *command, const char *name, uint32_t number);

/* memory.c: finds a new queue's place, and makes the call's object a user of its umems. */
bool devx_place(struct fw_command *command, const struct fw_placement *placement,
                struct given_place *place);

/* events.c, with the lock: ends its subscriptions. */
void devx_unsubscribe(struct devx_object *object);

fw_handler devx_query_capabilities, devx_query_bonding;                    /* capabilities.c */
fw_handler devx_create_key;                                                /* keys.c */
fw_handler devx_create_cq, devx_create_rmp;                                /* queues.c */
fw_handler devx_create_qp, devx_create_dct, devx_modify_qp, devx_query_qp; /* qp.c */
