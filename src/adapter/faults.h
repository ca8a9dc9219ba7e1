/*
 * Faults in a process, as its face and the command see them.
 *
 * `softhca fault` appends its rule to a file in the fabric, and knocks at each member: it connects
 * and says nothing. Whoever has taken rules from that file keeps a shared lock on it, so rules that
 * nobody holds are from a time gone by.
 */
#pragma once

#include "adapter/shard.h"
#include "debug/fault_rules.h"

/* Set once any rule makes calls fail. */
extern atomic_bool faults_touch_calls;

/* Counts a call. Returns 0, or the negative errno that it is to fail with. Needs the lock. */
int faults_on_call(struct shard *shard, enum fault_verb verb, unsigned device, uint32_t qpn);

/* Whether a host that started now might find rules. Needs no lock. */
bool faults_may_be_waiting(const struct settings *settings);

/* Opens and holds the fabric's file of rules, emptied if they were stale. Returns it or -errno. */
int faults_open_file(const struct fabric *fabric, bool may_create);
