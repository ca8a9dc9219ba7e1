/* Queue pairs. qp.c has the commands that change them, and face.c connects them to the engine. */
#pragma once

#include "card/mlx4/request.h"
#include "card/mlx4/srq.h"
#include "ethernet/offload.h"

/* A QP command's mailbox is a mask of optional parameters, and then the context. */
enum {
    QP_MAILBOX_SIZE = 256,
    QP_CONTEXT_AT = 8,
    QP_CONTEXT_SIZE = QP_MAILBOX_SIZE - QP_CONTEXT_AT
};

struct qp {
    struct hca_qp_shared spare; /* holds its state if the adapter's tables are full */
    struct shard_qp engine;
    struct card *card;
    uint32_t number;
    uint8_t context[QP_CONTEXT_SIZE]; /* as the commands so far have left it */

    /* Read from the context. */
    enum service service;
    uint32_t uar, send_cq, receive_cq, srq;
    uint64_t record; /* the bus address of the count of receives posted */
    uint32_t message_limit;
    uint16_t entropy;
    uint8_t mac_index, counter;
    bool has_srq, may_register, keeps_vlan;
    bool spreads; /* an RSS QP: it has no queues, and passes frames to other QPs */
    struct rss rss;

    struct send_queue sends;
    struct request request; /* the one that the engine last asked for */
    uint32_t request_index;
    bool has_request;

    struct guest_ring receives;
    uint16_t receives_taken;
    struct receive receive; /* the one last taken */

    struct list failed_node, paused_node;
};

extern const struct hca_face qp_face;

command_handler qp_create, qp_modify, qp_query, qp_destroy, qp_place_special;

/*
 * The low bits of a QP's number index the table. The driver picks the rest, which must match too.
 */
struct qp *qp_find(const struct card *card, uint32_t number);
void qp_free(void *object);

void qp_doorbell(struct card *card, uint32_t uar, uint32_t number);

/* Gives the engine a packet that had `size` bytes on the wire. */
void qp_receive(struct qp *qp, const struct wire_packet *packet, const struct wire_path *path,
                size_t size);

/* Whether its own receive queue holds a WQE. */
bool qp_has_receives(const struct qp *qp);

/* Takes the next receive into `qp->receive`. Returns false if there is none. */
bool qp_take_receive(struct qp *qp);

/* Call when a QP may have entered ERR: it must then flush receives as they are posted. */
void qp_watch(struct qp *qp);

/* Completes the receive last taken. It adds the QP's number and the WQE's index to `entry`. */
void qp_complete_receive(struct qp *qp, uint8_t entry[RING_ENTRY_SIZE], bool solicited);

/* Fails the receive last taken, with the diagnosis that chassis_diagnose() was given. */
void qp_fail_receive(struct qp *qp, enum hca_status status);

static inline struct qp *qp_of(struct hca_qp *engine)
{
    return container_of(engine, struct qp, engine.hca);
}
