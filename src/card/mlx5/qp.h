/* Queue pairs, and the receive queues that they share. */
#pragma once

#include "card/mlx5/events.h"
#include "mlx5/qp.h"

/* A receive that was taken from a queue. */
struct cx5_receive {
    struct hca_receive request;
    struct hca_sge sges[HCA_MAX_SGES];
};

/* An RMP, or an XRC SRQ. */
struct cx5_srq {
    struct cx5_object object;
    struct fw_work_queue shape;
    struct cx5_buffer buffer;
    struct cx5_cq *cq; /* only for XRC */
    uint16_t taken, next;
    bool is_broken;
};

/* The send entry that the engine last asked for. */
struct cx5_request {
    bool is_set;
    uint32_t index;
    uint16_t counter;
    const uint8_t *bytes;
    struct mlx5_flaw flaw;
    struct mlx5_send entry;
    struct hca_send send;
    struct hca_sge sges[MLX5_MAX_PIECES];
};

struct cx5_qp {
    struct cx5_object object;
    struct hca_qp_shared spare; /* holds its state if the adapter's tables are full */
    struct shard_qp engine;
    struct fw_qp shape;
    struct cx5_buffer buffer;
    struct cx5_cq *send_cq, *receive_cq; /* NULL for a queue that it lacks */
    struct cx5_srq *srq;
    struct list failed_node;

    /* The entries under way, each at the place of its first block, and in one piece. */
    uint8_t *copies;
    struct cx5_taken {
        uint16_t counter, blocks;
    } * taken;

    /* A reset clears these. */
    struct cx5_progress {
        uint32_t requests;
        uint16_t blocks_taken, blocks_posted, receives_taken;
        struct cx5_request request;
        struct cx5_receive receive; /* the one last taken */
    } now;
};

/* qp.c */

fw_handler cx5_create_qp, cx5_modify_qp;

/* Returns false if the UAR has no such QP. */
bool cx5_ring_qp(struct cx5 *card, uint32_t uar, uint32_t number);

/* Call when a QP may have entered ERR: it must then flush receives as they are posted. */
void cx5_watch(struct cx5_qp *qp);

/* Returns when to call again, or TIME_NEVER. */
uint64_t cx5_watch_failed_qps(struct cx5 *card, uint64_t now);

/* face.c */

extern const struct hca_face cx5_face;

/* receives.c */

fw_handler cx5_create_srq, cx5_arm_srq;

/*
 * These return 1 if they have taken a receive, 0 if there is none, or -1 after cx5_diagnose(). The
 * first is for a ring at the start of a buffer.
 */
int cx5_take_receive(struct cx5 *card, const struct cx5_buffer *buffer, uint32_t count,
                     uint32_t stride, uint16_t *taken, struct cx5_receive *receive);
int cx5_take_shared_receive(struct cx5_srq *srq, struct cx5_receive *receive);

/* packets.c */

link_send cx5_transmit;
void cx5_receive_packet(struct chassis *chassis, const struct wire_packet *packet,
                        const struct wire_path *path);

/* Takes in a frame if it is RoCE for this port; otherwise returns false. */
bool cx5_receive_roce(struct cx5 *card, const struct wire_frame *frame, const uint8_t *bytes,
                      uint32_t sender);
