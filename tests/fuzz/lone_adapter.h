/*
 * A process's real adapter with two devices, alone in a fabric of its own and off the network. Its
 * thread is locked out, and its clock is ours.
 */
#pragma once

#include "adapter/adapter.h"

struct shard *lone_adapter_start(const char *link_layer);

/* Delivers what has been sent, and fires the timers. Returns the next deadline. */
uint64_t lone_adapter_settle(void);

/* Only makes the fabric and sets the variables, for a target that goes through the verbs. */
void lone_fabric_start(const char *link_layer);
