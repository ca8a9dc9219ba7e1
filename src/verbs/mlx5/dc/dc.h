/*
 * Dynamic connections. An *initiator* names a *target* in each request. A card connects the two
 * for as long as it needs to. Here each pair that has talked keeps a hidden RC connection, whose
 * ends are *channels*. The QP that the program holds is a UD QP of the engine, which only
 * exchanges the *notices* that open and close channels.
 *
 * Invariants:
 *   - An initiator's outstanding requests are all on one channel, so they keep their order.
 *   - The engine's callbacks only take note. Channels are made, changed and destroyed by the
 *     service (service.c), or by a verb.
 *   - The shard's lock covers everything.
 */
#pragma once

#include "verbs/mlx5/inside.h"

enum notice_kind { NOTICE_OPEN = 1, NOTICE_OPENED, NOTICE_WRONG_KEY, NOTICE_CLOSE };

struct dc_address {
    struct wire_path path;
    uint64_t key;
    uint32_t qpn; /* of the QP that the program holds; 0 for no address */
};

struct notice {
    struct dc_address peer; /* to whom it goes, or from whom it came */
    uint8_t kind;
    uint16_t mtu;
    uint32_t initiator_qpn, target_qpn; /* of the channels */
    uint32_t psn;                       /* the first; it also tells one opening from the next */
};

struct channel_end {
    struct shard_qp engine;
    struct dc *dc;
    struct list node;
    struct notice opening;

    /* The rest are an initiator's. */
    uint32_t given;  /* requests so far */
    uint32_t offset; /* from their indices to those in the send queue */
    struct hca_send send;
};

/* How far a send queue has got: see struct hca_requester. */
struct request_marks {
    uint32_t oldest, current, fresh;
};

enum { MAX_NOTICES = 32 };

struct dc {
    struct qp *qp;
    struct shard_service service;
    bool is_target;
    bool is_running;         /* a post may fire timers, and so come to dc_run() again */
    uint64_t key;            /* a target's */
    struct ibv_qp_attr attr; /* as the program has set them */
    struct list channels;    /* an initiator's latest is last */
    unsigned channel_count;

    /* See notices.c. */
    struct notice notices[MAX_NOTICES];
    unsigned notice_count;
    struct hca_key *inbox_key;
    struct hca_sge inbox_sge;
    struct hca_receive inbox_receive;
    uint8_t inbox[WIRE_GRH_SIZE + WIRE_MAX_MTU];

    /* The rest are an initiator's. */
    struct dc_address *addresses; /* one for each send slot */
    uint32_t oldest, next;        /* the first request not completed, and not given to a channel */
    struct channel_end *current;
    bool has_failed;
    uint64_t asks_at, asking_gap, gives_up_at; /* while the current channel is being opened */
};

static inline struct channel_end *channel_end_of(struct hca_qp *engine)
{
    return container_of(engine, struct channel_end, engine.hca);
}

static inline struct dc_address *dc_address_at(const struct dc *dc, uint32_t index)
{
    return &dc->addresses[index & dc->qp->sends.mask];
}

static inline enum hca_qp_state dc_state(const struct dc *dc)
{
    return hca_qp_state(&dc->qp->engine.hca);
}

/* qp.c: needs no lock. NULL with errno on failure. */
struct ibv_qp *dc_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                         const struct mlx5dv_dc_init_attr *attr);

/* At a reset, at its destruction, and after that without the lock. */
void dc_empty(struct dc *dc);
void dc_stop(struct dc *dc);
void dc_free(struct dc *dc);

/* service.c */
void dc_start_service(struct dc *dc);
void dc_wake(struct dc *dc); /* has the service run soon */

/* Does what has been noted, and returns when it is next needed. */
uint64_t dc_run(struct dc *dc, uint64_t now);

/* notices.c */

#define DC_QKEY 0x0dc0dc

extern const struct hca_face notices_face;

/* Returns 0 or -ENOMEM. */
int notices_start(struct dc *dc);

/* It may be lost. */
void notice_send(struct dc *dc, const struct notice *notice, enum notice_kind kind);

/* channels.c */

/* A new channel in INIT, or NULL. */
struct channel_end *channel_end_create(struct dc *dc, const struct hca_face *face);

/* Takes it to RTR, and an initiator's to RTS, by what `opening` says. */
void channel_end_connect(struct channel_end *end);
void channel_end_destroy(struct channel_end *end);

/* The QP that the program holds, if this is its engine or one of its channels; or NULL. */
struct qp *dc_owner_of(const struct hca_qp *engine);

/* Completes a request or a receive as the program's QP. */
void dc_complete(struct dc *dc, const struct hca_completion *completion);

/* initiator.c and target.c. Closing drops all channels, with no completions. */
extern const struct hca_face initiator_face, target_face;

uint64_t initiator_run(struct dc *dc, uint64_t now);
void initiator_hear(struct dc *dc, const struct notice *notice);
void initiator_close(struct dc *dc);
struct request_marks dc_marks(const struct dc *dc);
void target_hear(struct dc *dc, const struct notice *notice);
void target_close(struct dc *dc);
