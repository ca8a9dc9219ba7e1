/* Firmware commands, and the interface of their handlers. */
#pragma once

#include "base/util.h"

#define MAILBOX_SIZE 4096

struct card;

enum opcode {
    CMD_QUERY_DEV_CAP = 0x03,
    CMD_QUERY_FW = 0x04,
    CMD_QUERY_ADAPTER = 0x06,
    CMD_INIT_HCA = 0x07,
    CMD_CLOSE_HCA = 0x08,
    CMD_INIT_PORT = 0x09,
    CMD_CLOSE_PORT = 0x0a,
    CMD_QUERY_HCA = 0x0b,
    CMD_SET_PORT = 0x0c,
    CMD_SW2HW_MPT = 0x0d,
    CMD_QUERY_MPT = 0x0e,
    CMD_HW2SW_MPT = 0x0f,
    CMD_WRITE_MTT = 0x11,
    CMD_MAP_EQ = 0x12,
    CMD_SW2HW_EQ = 0x13,
    CMD_HW2SW_EQ = 0x14,
    CMD_QUERY_EQ = 0x15,
    CMD_SW2HW_CQ = 0x16,
    CMD_HW2SW_CQ = 0x17,
    CMD_QUERY_CQ = 0x18,
    CMD_RST2INIT_QP = 0x19,
    CMD_INIT2RTR_QP = 0x1a,
    CMD_RTR2RTS_QP = 0x1b,
    CMD_RTS2RTS_QP = 0x1c,
    CMD_SQERR2RTS_QP = 0x1d,
    CMD_2ERR_QP = 0x1e,
    CMD_RTS2SQD_QP = 0x1f,
    CMD_SQD2RTS_QP = 0x20,
    CMD_2RST_QP = 0x21,
    CMD_QUERY_QP = 0x22,
    CMD_CONF_SPECIAL_QP = 0x23,
    CMD_MAD_IFC = 0x24,
    CMD_READ_MCG = 0x25,
    CMD_WRITE_MCG = 0x26,
    CMD_MGID_HASH = 0x27,
    CMD_MODIFY_CQ = 0x2c,
    CMD_INIT2INIT_QP = 0x2d,
    CMD_SYNC_TPT = 0x2f,
    CMD_DIAG_RPRT = 0x30,
    CMD_NOP = 0x31,
    CMD_MOD_STAT_CFG = 0x34,
    CMD_SW2HW_SRQ = 0x35,
    CMD_HW2SW_SRQ = 0x36,
    CMD_QUERY_SRQ = 0x37,
    CMD_SQD2SQD_QP = 0x38,
    CMD_CONFIG_DEV = 0x3a,
    CMD_ARM_SRQ = 0x40,
    CMD_QUERY_PORT = 0x43,
    CMD_SET_VLAN_FLTR = 0x47,
    CMD_SET_MCAST_FLTR = 0x48,
    CMD_DUMP_ETH_STATS = 0x49,
    CMD_QUERY_IF_STAT = 0x54,
    CMD_SET_NODE = 0x5a,
    CMD_RUN_FW = 0xff6,
    CMD_UNMAP_ICM = 0xff9,
    CMD_MAP_ICM = 0xffa,
    CMD_UNMAP_ICM_AUX = 0xffb,
    CMD_MAP_ICM_AUX = 0xffc,
    CMD_SET_ICM_SIZE = 0xffd,
    CMD_UNMAP_FA = 0xffe,
    CMD_MAP_FA = 0xfff,
};

enum status {
    STATUS_OK = 0x00,
    STATUS_INTERNAL_ERROR = 0x01,
    STATUS_BAD_OPCODE = 0x02,
    STATUS_BAD_PARAMETER = 0x03,
    STATUS_BAD_SYSTEM_STATE = 0x04,
    STATUS_BAD_RESOURCE = 0x05,
    STATUS_EXCEEDS_LIMIT = 0x08,
    STATUS_BAD_RESOURCE_STATE = 0x09,
    STATUS_BAD_INDEX = 0x0a,
    STATUS_ICM_ERROR = 0x0c,
    STATUS_BAD_QP_STATE = 0x10,
    STATUS_WINDOWS_BOUND = 0x21,
    STATUS_BAD_PACKET = 0x30,
    STATUS_BAD_SIZE = 0x40,
};

struct command {
    enum opcode opcode;
    uint8_t variant;    /* the opcode modifier */
    uint32_t modifier;  /* the input modifier: mostly an object's number */
    uint64_t parameter; /* the input parameter, where it is not a mailbox */
    uint64_t result;    /* the output parameter, likewise */
    uint8_t in[MAILBOX_SIZE], out[MAILBOX_SIZE]; /* copies; `out` starts as zeroes */
    char words[400];                             /* the log's line about it */
};

/*
 * Carries out a command, and returns the result of command_accept() or command_refuse(). It must
 * change nothing if it refuses.
 */
typedef enum status command_handler(struct card *card, struct command *command);

enum status command_accept(struct command *command, const char *format, ...) PRINTF_LIKE(2, 3);
enum status command_refuse(struct command *command, enum status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Adds to the log's line about a command that was accepted. */
void command_add(struct command *command, const char *format, ...) PRINTF_LIKE(2, 3);

/* Carries out a command whose first five fields are set, and logs the outcome. */
enum status command_execute(struct card *card, struct command *command);
