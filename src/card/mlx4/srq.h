/*
 * Shared receive queues, whose WQEs form a linked list. The format of a receive WQE is here too,
 * and a QP's own receive queue uses the same one.
 */
#pragma once

#include "card/mlx4/card.h"

#define SRQ_CONTEXT_SIZE 64

/* A copy of a receive WQE. */
struct receive {
    struct hca_receive request;
    struct hca_sge sges[HCA_MAX_SGES];
};

/* Reads the data segments in `size` bytes, at most MAX_RECEIVE_WQE_SIZE. */
void receive_read(struct receive *receive, const uint8_t *segments, uint32_t size);

/* Returns how many WQEs the driver has posted beyond `taken`, by its doorbell record. */
uint16_t receive_count(struct card *card, uint64_t record, uint16_t taken);

command_handler srq_create, srq_query, srq_arm, srq_destroy;

/* Takes the next WQE. Returns false if there is none. */
bool srq_claim(struct card *card, uint32_t number, struct receive *receive);

/* A data segment: a length, a key and an address. */
enum { SEGMENT_SIZE = 16 };

static inline struct hca_sge segment_read(const uint8_t *segment)
{
    return (struct hca_sge){
        .length = load_be32(segment) & INT32_MAX,
        .key = load_be32(segment + 4),
        .address = load_be64(segment + 8),
    };
}
