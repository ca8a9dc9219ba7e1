/*
 * The engine calls its face and its link through pointers. For a small request those calls, and the
 * records that they pass, cost as much as the work. So the face and the link that programs mostly
 * have give their functions these names too. The linker can then inline them, and fold constants.
 *
 * Nothing but speed depends on this. Where nobody defines a name, it is NULL.
 *
 * A record whose address is taken stays in memory on every path, so the other paths pass a copy.
 */
#pragma once

#include "hca/qp.h"

#ifndef HCA_USUAL
#define HCA_USUAL __attribute__((weak, visibility("hidden")))
#endif

HCA_USUAL const struct hca_send *hca_usual_send_at(struct hca_qp *qp, uint32_t index);
HCA_USUAL const struct hca_receive *hca_usual_claim_receive(struct hca_qp *qp, uint32_t srq_number);
HCA_USUAL void hca_usual_complete(struct hca_qp *qp, const struct hca_completion *completion);

/* For a link that `is_usual`: transmits a connected QP's packet, or does nothing and is false. */
HCA_USUAL bool hca_usual_transmit(struct hca_qp *qp, const struct wire_packet *packet,
                                  const void *payload);
