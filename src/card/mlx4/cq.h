/* Completion queues: their entries, arming and overflow. */
#pragma once

#include "card/mlx4/card.h"

#define CQ_CONTEXT_SIZE 64

/* A CQE. */
enum {
    CQE_QPN = 0,         /* with CQE_HAS_VLAN */
    CQE_IMMEDIATE = 4,   /* or the invalidated key, the RSS hash, or a P_Key index */
    CQE_SOURCE = 8,      /* a datagram's QP, with CQE_HAS_GRH and path bits */
    CQE_VLAN_TAG = 12,   /* or the service level */
    CQE_SOURCE_MAC = 14, /* or LID */
    CQE_IP_STATUS = 16,  /* on an Ethernet QP */
    CQE_LENGTH = 20,
    CQE_WQE_INDEX = 24,
    CQE_CHECKSUM = 26,
    CQE_SYNDROME = 27, /* with CQE_ERROR */
    CQE_OPCODE = 31,
};

#define CQE_HAS_VLAN (1U << 29)
#define CQE_HAS_GRH  (1U << 31)

/* A send's CQE repeats the opcode of its WQE. */
enum cqe_opcode {
    CQE_RECEIVED_WRITE = 0x00,
    CQE_RECEIVED = 0x01,
    CQE_RECEIVED_IMMEDIATE = 0x02,
    CQE_RECEIVED_INVALIDATE = 0x03,
    CQE_RESIZED = 0x16,
    CQE_ERROR = 0x1e,
    CQE_IS_SEND = 0x40,
};

command_handler cq_create, cq_query, cq_modify, cq_destroy;

void cq_doorbell(struct card *card, uint32_t uar, uint32_t request, uint32_t consumed);

/* Adds an entry, and raises the event if it is due. Returns false if the entry is lost. */
bool cq_add(struct card *card, uint32_t number, const uint8_t entry[RING_ENTRY_SIZE],
            bool solicited);
