/* The host's side of registered memory. */
#pragma once

#include "adapter/adapter.h"

void regions_init(struct adapter *adapter);

/* For struct hca_face. */
void *region_translate(struct hca *hca, const struct hca_key *key, uint64_t position,
                       uint32_t *length, bool writing);
bool region_copy_guarded(struct hca *hca, void *to, const void *from, size_t length);
bool region_is_writable(struct hca *hca, void *address, size_t length);
