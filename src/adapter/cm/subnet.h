/* What the connection manager asks of an InfiniBand subnet's administrator: paths and groups. */
#pragma once

#include "adapter/cm/id.h"
#include "adapter/shard.h"

/* For a new first shard. In a forked child, forgets what the parent has asked and joined. */
void cm_subnet_attach(struct shard *shard);

/* Asks for the id's path. The outcome comes as a notice, which the caller has reserved. */
int cm_subnet_resolve(struct cm_id *id, uint64_t patience);
void cm_subnet_cancel(struct cm_id *id);

/* Gives the id the path of a record, and tells the program. */
void cm_subnet_take_path(struct cm_id *id, const struct wire_path_record *record);

/* Likewise with a reserved notice. Returns 0 or a negative errno. */
int cm_subnet_join(struct cm_group *group, const struct cm_address *address, bool only_sends);

/* The port stays in the group while any process has joined it there. */
void cm_subnet_leave(struct cm_group *group);
