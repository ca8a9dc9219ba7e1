/* Memory windows. */
#pragma once

#include "conform/work.h"

/* Skips the check if the device has no window of the type. */
struct ibv_mw *make_window(enum ibv_mw_type type);
/* Posts a signaled bind with wr_id 1. Returns the errno, and sets `*rkey` to the new key. */
int try_bind(struct end *end, struct ibv_mw *window, struct ibv_mw_bind_info info, uint32_t *rkey);
/* Binds, waits for success, and returns the new key. */
uint32_t bind_window(struct end *end, struct ibv_mw *window, struct ibv_mw_bind_info info);
/* A signaled LOCAL_INV or SEND_WITH_INV, with wr_id 1. */
struct ibv_send_wr *invalidation(struct end *end, enum ibv_wr_opcode opcode, uint32_t rkey);
