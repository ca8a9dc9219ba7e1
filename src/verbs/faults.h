/* Where fault rules reach the verbs face. */
#pragma once

#include "adapter/faults.h"
#include "verbs/context.h"

/* Counts a call of a verb. Yields 0, or the negative errno that a rule wants. Takes the lock. */
#define injected(verb, context, qpn)                                                               \
    (unlikely(atomic_load_explicit(&faults_touch_calls, memory_order_relaxed))                     \
         ? count_call(VERB_##verb, context_of(context)->device, qpn)                               \
         : 0)

/* These also set errno. */
RARE int count_call(enum fault_verb verb, const struct device *device, uint32_t qpn);

/* These join the fabric now if there may be fault rules, since those apply from the first call. */
int faults_on_listing(void);
int faults_on_open(const struct device *device);

/* Enters a CQ or SRQ in the adapter's tables, and takes it out. They take the lock. */
struct queue_gauges *queue_enrol(struct shard *shard, enum queue_kind kind,
                                 struct ibv_context *context, void *queue, uint32_t depth);
void queue_withdraw(struct shard *shard, struct queue_gauges *gauges);

/* For adapter_face.break_down. */
void faults_break_down(struct shard *shard, unsigned kind, unsigned device, uint32_t qpn);
