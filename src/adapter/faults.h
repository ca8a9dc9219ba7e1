/* The fault rules that make a face's calls and requests fail. */
#pragma once

#include "adapter/adapter.h"
#include "debug/fault_rules.h"

/* Set once any rule makes calls fail, or has removed a device. */
extern atomic_bool faults_touch_calls;

/* Counts a call. Returns 0, or the negative errno that it is to fail with. Needs the lock. */
int faults_on_call(struct shard *shard, enum fault_verb verb, unsigned device, uint32_t qpn);

/*
 * For the send_at() of a QP with a face of its own: shows each request to the rules once, before it
 * starts, as one of QP `qpn`. Returns what the engine is to get instead.
 */
const struct hca_send *faults_on_request(struct hca_qp *qp, uint32_t index,
                                         const struct hca_send *send, uint32_t qpn);

/* Whether a card can carry out a rule. Its guest makes the calls and sends the CM's messages. */
bool fault_suits_card(const struct fault_rule *rule);
