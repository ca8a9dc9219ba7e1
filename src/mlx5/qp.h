/* A QP's context: what it is made with, and what each transition takes from it. */
#pragma once

#include "hca/qp.h"
#include "mlx5/queues.h"
#include "port/port.h"

enum {
    FW_QP_CONTEXT_AT = FW_BYTE(0xc0),
    FW_QP_CONTEXT_SIZE = FW_BYTE(0x740),
    FW_QP_PD = FW_FIELD(0x28, 24),
    FW_QP_SOURCE_PORT = FW_FIELD(0x1d0, 16),
    FW_QP_BLOCKS_TAKEN = FW_FIELD(0x5a0, 16),
    FW_QP_RECEIVES_TAKEN = FW_FIELD(0x5c0, 32),
};

enum fw_service_type {
    FW_RC = 0x0,
    FW_UC = 0x1,
    FW_UD = 0x2,
    FW_XRC = 0x3,
    FW_DC = 0x5,
    FW_QP0 = 0x7,
    FW_QP1 = 0x8,
    FW_KEY_CHANGER = 0xc, /* it sends nothing, and may change a key of any PD */
};

/* The receive queue comes first in its buffer. A queue that it lacks has no entries. */
struct fw_qp {
    struct fw_placement placement;
    enum fw_service_type service;
    uint32_t pd, uar, user_index, xrcd;
    uint32_t send_cq, receive_cq, srq;
    uint32_t send_blocks, receive_count, receive_stride;
    uint32_t source_qpn; /* of its datagrams, if not 0 */
    bool has_srq, blocks_loopback;
    bool may_register; /* it may give keys bus addresses */

    /* So many bytes of a READ or an atomic, or of a SEND, may go into the completion. */
    uint8_t scatters_results, scatters_messages;
};

/* For CREATE_QP. Returns false if it has refused the command. */
bool fw_qp_decode(struct fw_command *command, struct fw_qp *qp);

/* What hca_qp_modify() needs, and the context as it then is. */
struct fw_transition {
    enum hca_qp_state to;
    uint32_t mask;
    struct hca_qp_attributes attributes;
    uint8_t context[FW_QP_CONTEXT_SIZE];
};

/* `context` is as earlier commands have left it. Returns false if it has refused the command. */
bool fw_transition_decode(struct fw_command *command, struct fw_transition *transition,
                          const struct hca_qp *qp, const uint8_t *context, const struct port *port);

/* Accepts the command, once the transition is made. */
bool fw_transition_describe(struct fw_command *command, const struct hca_qp *qp, uint32_t mask);

/* For a QP that no command has made: the context's part that transitions would have set. */
void fw_qp_encode(uint8_t *context, enum fw_service_type service, const struct hca_qp *qp);

/* Brings a context's state and PSNs up to date. */
void fw_qp_report(uint8_t *context, const struct hca_qp *qp);
