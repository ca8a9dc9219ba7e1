/* --zero-copy, as the rest of the host calls it. */
#pragma once

#include "adapter/adapter.h"

/* After the gates have revoked `key`, or with 0 a QP. Makes private what must be. */
void zero_copy_revoke(struct adapter *adapter, uint32_t key, bool a_copy_is_stopped);

/* Takes the descriptor of a peer's page file; and lets go of it. */
void zero_copy_meet(struct peer *peer, int fd);
void zero_copy_part(struct peer *peer);

/* gate_copy() for a peer's key that is shared: by memcpy, as far as its whole pages reach. */
int zero_copy(struct peer *peer, struct gate_copy *copy, const struct hca_copy *request);

/* Moves a filled region's whole pages onto the file, if they can go there. */
void zero_copy_share(struct adapter *adapter, struct hca_key *key);

/* Makes pages private that the program is about to unmap or move. No peer may be copying there. */
void zero_copy_withdraw(struct adapter *adapter, uintptr_t start, uintptr_t end,
                        bool as_one_mapping);
