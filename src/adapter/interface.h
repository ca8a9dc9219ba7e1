/* Keeps the first device in step with the host's interface, and raises the events for that. */
#pragma once

#include "adapter/shard.h"

/* Has the progress thread hear of changes from now on. Returns 0 or a negative errno. */
int interface_watch(struct shard *shard);

/* Raises the event for a port's new state. `is_news_to_all` if every member does the same. */
void host_announce_port(struct shard *shard, const struct device *device, bool is_news_to_all);

/* Looks at the interface at once. */
void host_follow_interface(struct shard *shard);
