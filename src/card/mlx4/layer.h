/*
 * What depends on the port's link layer. A card has one for its whole life, and nothing else in
 * this folder asks which.
 */
#pragma once

#include "card/mlx4/command.h"
#include "hca/work.h"
#include "link/link.h"

#define FLOW_LABEL_MASK 0xfffff

/* Offsets in the path of a QP's context. */
enum {
    PATH_FLAGS = 24,
    PATH_PKEY_INDEX = 27,
    PATH_COUNTER = 28,
    PATH_SOURCE = 29, /* the index of a MAC; or path bits, with PATH_HAS_GRH */
    PATH_REMOTE_LID = 30,
    PATH_TIMEOUT = 32,
    PATH_GID_INDEX = 33,
    PATH_HOP_LIMIT = 35,
    PATH_FLOW = 36,
    PATH_REMOTE_GID = 40,
    PATH_SCHEDULE = 56,
    PATH_VLAN_INDEX = 57,
    PATH_REMOTE_MAC = 62,
    PATH_END = 68,
    CONTEXT_ROCE_MODE = 11,
};

/* Offsets in the address vector of a datagram's WQE. */
enum {
    ADDRESS_PORT = 0, /* with flags */
    ADDRESS_SOURCE = 5,
    ADDRESS_REMOTE_LID = 6,
    ADDRESS_GID_INDEX = 9,
    ADDRESS_HOP_LIMIT = 11,
    ADDRESS_FLOW = 12,
    ADDRESS_REMOTE_GID = 16,
    ADDRESS_QPN = 33,
    ADDRESS_QKEY = 36,
    ADDRESS_VLAN = 40,
    ADDRESS_REMOTE_MAC = 42,
};

struct qp;
struct wqe;

struct layer {
    uint16_t pci_class;
    bool has_offloads; /* those of Ethernet, and RoCE itself */

    command_handler *query_port, *set_port, *answer_mad;

    /* NULL if only the driver can ask for it. */
    void (*publish_description)(struct link *link, const char *text);

    /*
     * Complete a path that has the fields of a GRH, from a QP's context or from an address vector.
     * They return a defect, or NULL.
     */
    const char *(*read_path)(const struct card *card, const uint8_t *context,
                             struct wire_path *path);
    const char *(*read_address)(const struct qp *qp, const uint8_t *address,
                                struct wire_path *path);

    /* Says in a receive's CQE where the message came from. */
    void (*describe_source)(const struct qp *qp, const struct hca_completion *completion,
                            uint8_t *entry);

    /* Sends what a WQE of an MLX QP holds, headers and all. On failure chassis_diagnose() says why.
     */
    enum hca_status (*send_built)(struct qp *qp, struct wqe *wqe);
};

extern const struct layer ethernet_layer, infiniband_layer;
