/* A QP's change of state in words, for a card's log. */
#pragma once

#include "hca/qp.h"

/* Its state, and the attributes in `mask` as they now are. Returns `text`. */
const char *describe_change(const struct hca_qp_shared *qp, uint32_t mask, char *text, size_t size);
