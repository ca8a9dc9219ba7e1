/* A memory key's context. */
#pragma once

#include "hca/published.h"
#include "mlx5/command.h"

enum {
    FW_KEY_IS_FREE = FW_FIELD(0x01, 1),
    FW_KEY_MAY_CHANGE = FW_FIELD(0x10, 1),
    FW_KEY_MAY_ATOMIC = FW_FIELD(0x11, 1),
    FW_KEY_MAY_WRITE = FW_FIELD(0x12, 1),
    FW_KEY_MAY_READ = FW_FIELD(0x13, 1),
    FW_KEY_MAY_WRITE_LOCALLY = FW_FIELD(0x14, 1),
    FW_KEY_MAY_READ_LOCALLY = FW_FIELD(0x15, 1),
    FW_KEY_MODE = FW_FIELD(0x16, 2),
    FW_KEY_QPN = FW_FIELD(0x20, 24), /* all ones unless it is bound to one */
    FW_KEY_TAG = FW_FIELD(0x38, 8),
    FW_KEY_IS_ENDLESS = FW_FIELD(0x60, 1),
    FW_KEY_PEER_MAY_FREE = FW_FIELD(0x67, 1),
    FW_KEY_PD = FW_FIELD(0x68, 24),
    FW_KEY_START = FW_FIELD(0x80, 64),
    FW_KEY_LENGTH = FW_FIELD(0xc0, 64),
    FW_KEY_LOG_PAGE_SIZE = FW_FIELD(0x1db, 5),
};

enum { FW_KEY_UNITS_GIVEN = FW_FIELD(0x300, 32) }; /* in CREATE_MKEY: of the list at its end */

enum fw_key_mode { FW_BUS_ADDRESSES, FW_PAGES, FW_PIECES, FW_PIECES_OF_ONE_SIZE };

/* Its rights, as the engine has them. */
static inline unsigned fw_key_access(const uint8_t *context)
{
    return (fw_get(context, FW_KEY_MAY_WRITE_LOCALLY) ? HCA_LOCAL_WRITE : 0) |
           (fw_get(context, FW_KEY_MAY_WRITE) ? HCA_REMOTE_WRITE : 0) |
           (fw_get(context, FW_KEY_MAY_READ) ? HCA_REMOTE_READ : 0) |
           (fw_get(context, FW_KEY_MAY_ATOMIC) ? HCA_REMOTE_ATOMIC : 0);
}
