/*
 * This folder is the firmware of an mlx5 card, as far as both faces have it: the interpreter of
 * commands, their contexts, and what entries mean to the engine. A face brings the objects. The
 * facts are those of Linux's mlx5_ifc.h and of its drivers.
 *
 * Invariants:
 *   - A command is a private copy, padded with zeroes, so each fixed field lies within it. Only a
 *     list at its end needs a check against `in_size` or `out_size`.
 *   - A command that is refused changes nothing, and the log says why.
 *
 * It has no state, and so no lock.
 */
#pragma once

#include "base/bytes.h"
#include "mlx5/fields.h"
#include "mlx5/opcodes.h"

enum {
    FW_LEAST_SIZE = 8,
    FW_MAX_SIZE = 16 << 20,
    FW_LIST_AT = FW_BYTE(0x880),    /* in a command that makes an object: its pages */
    FW_NUMBER = FW_FIELD(0x48, 24), /* of the object that a command is about, or has made */
};

enum fw_status {
    FW_OK = 0x00,
    FW_INTERNAL_ERROR = 0x01,
    FW_BAD_OPCODE = 0x02,
    FW_BAD_PARAMETER = 0x03,
    FW_BAD_SYSTEM_STATE = 0x04,
    FW_BAD_RESOURCE = 0x05,
    FW_EXCEEDS_LIMIT = 0x08,
    FW_BAD_RESOURCE_STATE = 0x09,
    FW_BAD_INDEX = 0x0a,
    FW_NO_RESOURCES = 0x0f,
    FW_BAD_QP_STATE = 0x10,
    FW_BAD_PACKET = 0x30,
    FW_BAD_SIZE = 0x40,
    FW_BAD_INPUT_LENGTH = 0x50,
    FW_BAD_OUTPUT_LENGTH = 0x51,
};

struct fw_command {
    void *device; /* the face's */
    uint8_t *in, *out;
    size_t in_size, out_size;
    bool is_devx; /* a program's, so its queues lie in umems and not on lists of pages */

    /* The interpreter sets these. */
    enum fw_opcode opcode;
    uint16_t variant; /* op_mod */
    unsigned detail;  /* of its service */
    enum fw_status status;
    char words[400]; /* the log's line about it */
};

/* Carries out a command, and returns the result of fw_accept() or fw_refuse(). */
typedef bool fw_handler(struct fw_command *command);

/* A face's list of these ends with one that has no handler. */
struct fw_service {
    enum fw_opcode opcode;
    unsigned detail; /* for a handler that serves several commands */
    fw_handler *handle;
};

/* Gives it zeroed buffers. Returns false if a size is out of range, or memory is short. */
bool fw_command_start(struct fw_command *command, void *device, size_t in_size, size_t out_size);
void fw_command_end(struct fw_command *command);

/* Carries out what is in `in`, fills `out`, and logs the outcome. `admit` may refuse first. */
void fw_interpret(struct fw_command *command, const struct fw_service *services, fw_handler *admit);

/* These return true, and false. Accepting twice adds to the log's line. */
bool fw_accept(struct fw_command *command, const char *format, ...) PRINTF_LIKE(2, 3);
bool fw_refuse(struct fw_command *command, enum fw_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Refuses it for a bad parameter, unless `defect` is NULL. */
static inline bool fw_check(struct fw_command *command, const char *defect)
{
    return !defect || fw_refuse(command, FW_BAD_PARAMETER, "%s", defect);
}

/* Refuses it unless its input reaches to the end of a list. */
bool fw_check_list(struct fw_command *command, size_t start, uint64_t count, size_t stride);

static inline uint32_t fw_number(const struct fw_command *command)
{
    return fw_get(command->in, FW_NUMBER);
}
