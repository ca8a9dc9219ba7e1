#include "card/mlx4/command.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"
#include "card/mlx4/srq.h"

#include <stdarg.h>
#include <stdio.h>

struct command_kind {
    enum opcode opcode;
    const char *name;
    command_handler *handle;
    enum phase earliest, latest;
    uint16_t in_size, out_size;    /* of its mailboxes */
    uint16_t variants_without_out; /* a bit for each opcode modifier */
    bool may_omit_out;             /* by giving the address 0 */
};

/* In place of a mailbox's size: that of a group's entry, which INIT_HCA sets. */
#define GROUP_ENTRY UINT16_MAX

#define COMMAND(name) CMD_##name, #name
#define ALWAYS        PHASE_RESET, PHASE_OPEN
#define RUNNING       PHASE_RUNNING, PHASE_OPEN
#define OPEN          PHASE_OPEN, PHASE_OPEN
#define IN(size)      .in_size = (size)
#define OUT(size)     .out_size = (size)
#define NO_MAILBOX    .in_size = 0
#define OLD_CONTEXT(size, variants)                                                                \
    OUT(size), .variants_without_out = (variants), .may_omit_out = true

static const struct command_kind kinds[] = {
    {COMMAND(QUERY_FW), firmware_query, ALWAYS, OUT(256)},
    {COMMAND(MAP_FA), firmware_map_area, PHASE_RESET, PHASE_RESET, IN(MAILBOX_SIZE)},
    {COMMAND(RUN_FW), firmware_run, PHASE_RESET, PHASE_RESET, NO_MAILBOX},
    {COMMAND(UNMAP_FA), firmware_unmap_area, PHASE_RESET, PHASE_ICM_READY, NO_MAILBOX},
    {COMMAND(NOP), firmware_do_nothing, ALWAYS, NO_MAILBOX},
    {COMMAND(MOD_STAT_CFG), firmware_configure, RUNNING, OUT(256), .variants_without_out = 0xfffb},
    {COMMAND(QUERY_DEV_CAP), firmware_query_capabilities, RUNNING, OUT(256)},
    {COMMAND(QUERY_ADAPTER), firmware_query_adapter, RUNNING, OUT(256)},
    {COMMAND(QUERY_PORT), port_query, RUNNING, OUT(256)},

    {COMMAND(SET_ICM_SIZE), icm_set_size, PHASE_RUNNING, PHASE_RUNNING, NO_MAILBOX},
    {COMMAND(MAP_ICM_AUX), icm_map_auxiliary, PHASE_ICM_SIZED, PHASE_ICM_READY, IN(MAILBOX_SIZE)},
    {COMMAND(UNMAP_ICM_AUX), icm_unmap_auxiliary, PHASE_ICM_SIZED, PHASE_ICM_READY, NO_MAILBOX},
    {COMMAND(MAP_ICM), icm_map, PHASE_ICM_READY, PHASE_OPEN, IN(MAILBOX_SIZE)},
    {COMMAND(UNMAP_ICM), icm_unmap, PHASE_ICM_READY, PHASE_OPEN, NO_MAILBOX},
    {COMMAND(INIT_HCA), firmware_open, PHASE_ICM_READY, PHASE_ICM_READY, IN(PROFILE_SIZE)},
    {COMMAND(QUERY_HCA), firmware_query_profile, RUNNING, OUT(PROFILE_SIZE)},
    {COMMAND(CLOSE_HCA), firmware_close, OPEN, NO_MAILBOX},
    {COMMAND(MAD_IFC), firmware_answer_mad, OPEN, IN(256), OUT(256)},
    {COMMAND(SET_NODE), firmware_set_node, OPEN, IN(SUBNET_TEXT_SIZE)},
    {COMMAND(CONFIG_DEV), firmware_configure_device, OPEN, IN(128)},

    {COMMAND(SW2HW_MPT), mpt_create, OPEN, IN(MPT_SIZE)},
    {COMMAND(QUERY_MPT), mpt_query, OPEN, OUT(MPT_SIZE)},
    {COMMAND(HW2SW_MPT), mpt_destroy, OPEN, OLD_CONTEXT(MPT_SIZE, 0xfffe)},
    {COMMAND(WRITE_MTT), icm_write_mtt, OPEN, IN(MAILBOX_SIZE)},
    {COMMAND(SYNC_TPT), mpt_synchronise, OPEN, NO_MAILBOX},

    {COMMAND(SW2HW_EQ), eq_create, OPEN, IN(EQ_CONTEXT_SIZE)},
    {COMMAND(QUERY_EQ), eq_query, OPEN, OUT(EQ_CONTEXT_SIZE)},
    {COMMAND(HW2SW_EQ), eq_destroy, OPEN, OLD_CONTEXT(EQ_CONTEXT_SIZE, 0xfffe)},
    {COMMAND(MAP_EQ), eq_map_events, OPEN, NO_MAILBOX},

    {COMMAND(SW2HW_CQ), cq_create, OPEN, IN(CQ_CONTEXT_SIZE)},
    {COMMAND(QUERY_CQ), cq_query, OPEN, OUT(CQ_CONTEXT_SIZE)},
    {COMMAND(MODIFY_CQ), cq_modify, OPEN, IN(CQ_CONTEXT_SIZE)},
    {COMMAND(HW2SW_CQ), cq_destroy, OPEN, OLD_CONTEXT(CQ_CONTEXT_SIZE, 0xfffe)},

    {COMMAND(SW2HW_SRQ), srq_create, OPEN, IN(SRQ_CONTEXT_SIZE)},
    {COMMAND(QUERY_SRQ), srq_query, OPEN, OUT(SRQ_CONTEXT_SIZE)},
    {COMMAND(ARM_SRQ), srq_arm, OPEN, NO_MAILBOX},
    {COMMAND(HW2SW_SRQ), srq_destroy, OPEN, OLD_CONTEXT(SRQ_CONTEXT_SIZE, 0xfffe)},

    {COMMAND(RST2INIT_QP), qp_create, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(INIT2INIT_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(INIT2RTR_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(RTR2RTS_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(RTS2RTS_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(RTS2SQD_QP), qp_modify, OPEN, NO_MAILBOX},
    {COMMAND(SQD2SQD_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(SQD2RTS_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(SQERR2RTS_QP), qp_modify, OPEN, IN(QP_MAILBOX_SIZE)},
    {COMMAND(2ERR_QP), qp_modify, OPEN, NO_MAILBOX},
    {COMMAND(2RST_QP), qp_destroy, OPEN, OLD_CONTEXT(QP_MAILBOX_SIZE, 0xfffc)},
    {COMMAND(QUERY_QP), qp_query, OPEN, OUT(QP_MAILBOX_SIZE)},
    {COMMAND(CONF_SPECIAL_QP), qp_place_special, OPEN, NO_MAILBOX},

    {COMMAND(MGID_HASH), steering_hash, OPEN, IN(sizeof(struct wire_gid))},
    {COMMAND(READ_MCG), steering_read, OPEN, OUT(GROUP_ENTRY)},
    {COMMAND(WRITE_MCG), steering_write, OPEN, IN(GROUP_ENTRY)},

    {COMMAND(INIT_PORT), port_open, OPEN, NO_MAILBOX},
    {COMMAND(CLOSE_PORT), port_close, OPEN, NO_MAILBOX},
    {COMMAND(SET_PORT), port_set, OPEN, IN(MAILBOX_SIZE)},
    {COMMAND(SET_MCAST_FLTR), port_set_multicast_filter, OPEN, NO_MAILBOX},
    {COMMAND(SET_VLAN_FLTR), port_set_vlan_filter, OPEN, IN(VLAN_FILTER_SIZE)},
    {COMMAND(DUMP_ETH_STATS), statistics_dump_port, OPEN, OUT(MAILBOX_SIZE)},
    {COMMAND(QUERY_IF_STAT), statistics_query_counter, OPEN, OUT(256)},
    {COMMAND(DIAG_RPRT), statistics_report_diagnostics, OPEN, OUT(DIAGNOSTICS_SIZE)},
};

static const char *const status_names[] = {
    [STATUS_INTERNAL_ERROR] = "internal error",
    [STATUS_BAD_OPCODE] = "bad opcode",
    [STATUS_BAD_PARAMETER] = "bad parameter",
    [STATUS_BAD_SYSTEM_STATE] = "bad system state",
    [STATUS_BAD_RESOURCE] = "bad resource",
    [STATUS_EXCEEDS_LIMIT] = "exceeds limit",
    [STATUS_BAD_RESOURCE_STATE] = "bad resource state",
    [STATUS_BAD_INDEX] = "bad index",
    [STATUS_ICM_ERROR] = "ICM error",
    [STATUS_BAD_QP_STATE] = "bad QP state",
    [STATUS_WINDOWS_BOUND] = "region has windows",
    [STATUS_BAD_PACKET] = "bad management packet",
    [STATUS_BAD_SIZE] = "bad size",
};

/* The commands that end each phase, to name when a command comes too early. */
static const char *const next_commands[] = {
    [PHASE_RESET] = "RUN_FW",
    [PHASE_RUNNING] = "SET_ICM_SIZE",
    [PHASE_ICM_SIZED] = "MAP_ICM_AUX",
    [PHASE_ICM_READY] = "INIT_HCA",
};

enum status command_accept(struct command *command, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command->words, sizeof(command->words), format, arguments);
    va_end(arguments);
    return STATUS_OK;
}

enum status command_refuse(struct command *command, enum status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command->words, sizeof(command->words), format, arguments);
    va_end(arguments);
    return status;
}

void command_add(struct command *command, const char *format, ...)
{
    size_t used = strlen(command->words);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command->words + used, sizeof(command->words) - used, format, arguments);
    va_end(arguments);
}

static const struct command_kind *find_kind(enum opcode opcode)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        if (kinds[i].opcode == opcode)
            return &kinds[i];
    }
    return NULL;
}

static enum status find_mailbox(struct card *card, struct command *command, uint64_t address,
                                uint32_t size, bool output, uint8_t **mailbox)
{
    if (!pci_is_bus_master(&card->chassis.function.config))
        return command_refuse(command, STATUS_INTERNAL_ERROR,
                              "bus mastering is off, so the mailbox is out of reach");
    *mailbox = dma_at(&card->chassis.function.dma, address, size, output);
    if (!*mailbox)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "the %s mailbox at %#" PRIx64 " is not in the guest's memory",
                              output ? "output" : "input", address);
    return STATUS_OK;
}

static uint32_t mailbox_size(const struct card *card, uint16_t size)
{
    return size == GROUP_ENTRY ? card->steering.entry_size : size;
}

static bool has_output(const struct command_kind *kind, const struct command *command)
{
    return kind->out_size && !(kind->variants_without_out >> command->variant & 1) &&
           (command->result || !kind->may_omit_out);
}

static enum status execute(struct card *card, const struct command_kind *kind,
                           struct command *command)
{
    enum phase phase = card->firmware.phase;
    uint32_t in_size = mailbox_size(card, kind->in_size);
    uint32_t out_size = mailbox_size(card, kind->out_size);
    uint8_t *in = NULL, *out = NULL;
    enum status status = STATUS_OK;

    if (phase < kind->earliest)
        return command_refuse(command, STATUS_BAD_SYSTEM_STATE, "%s must come first",
                              next_commands[phase]);
    if (phase > kind->latest)
        return command_refuse(command, STATUS_BAD_SYSTEM_STATE, "it is too late after %s",
                              next_commands[kind->latest]);
    if (kind->in_size)
        status = find_mailbox(card, command, command->parameter, in_size, false, &in);
    if (!status && has_output(kind, command))
        status = find_mailbox(card, command, command->result, out_size, true, &out);
    if (status)
        return status;
    if (in)
        memcpy(command->in, in, in_size);
    status = kind->handle(card, command);
    if (out && !status)
        memcpy(out, command->out, out_size);
    return status;
}

enum status command_execute(struct card *card, struct command *command)
{
    const struct command_kind *kind = find_kind(command->opcode);

    if (!kind) {
        log_error("command %#x fails with status 0x02 (bad opcode): this card does not have it",
                  command->opcode);
        return STATUS_BAD_OPCODE;
    }

    enum status status = execute(card, kind, command);

    if (status)
        log_error("command %s fails with status 0x%02x (%s): %s", kind->name, status,
                  status_names[status], command->words);
    else
        log_call("command %s: %s", kind->name, command->words);
    return status;
}
