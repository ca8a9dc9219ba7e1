/*
 * The way out for the connection manager's datagrams. Those that find a member's ring full wait
 * here, in order, so that a burst of connects is not paid for in timeouts.
 */
#pragma once

#include "adapter/shard.h"

/* Sends to a member, or with -1 to the network. Returns 0, or -EHOSTUNREACH as host_send_gsi(). */
int cm_outbox_send(struct shard *shard, int member, const struct wire_path *path,
                   const uint8_t *bytes, size_t size);

/* Sends what now has room. Returns when to try again, or TIME_NEVER. */
uint64_t cm_outbox_advance(struct shard *shard, uint64_t now);

/* Drops what waits for one member, or for all. */
void cm_outbox_forget(int member);
void cm_outbox_clear(void);
