#include "mlx5/command.h"

#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    OPCODE = FW_FIELD(0x00, 16),
    VARIANT = FW_FIELD(0x30, 16),
    STATUS = FW_FIELD(0x00, 8),
    PADDED_SIZE = FW_BYTE(0x8080), /* that of the capabilities, which are the largest */
};

static const struct kind {
    const char *name;
    uint16_t opcode, in_size;
} kinds[] = {
#define X(name, opcode, size) {#name, opcode, size},
    FW_COMMANDS(X)
#undef X
};

static const char *const status_names[] = {
    [FW_INTERNAL_ERROR] = "internal error",
    [FW_BAD_OPCODE] = "bad opcode",
    [FW_BAD_PARAMETER] = "bad parameter",
    [FW_BAD_SYSTEM_STATE] = "bad system state",
    [FW_BAD_RESOURCE] = "bad resource",
    [FW_EXCEEDS_LIMIT] = "exceeds limit",
    [FW_BAD_RESOURCE_STATE] = "bad resource state",
    [FW_BAD_INDEX] = "bad index",
    [FW_NO_RESOURCES] = "no resources",
    [FW_BAD_QP_STATE] = "bad QP state",
    [FW_BAD_PACKET] = "bad management packet",
    [FW_BAD_SIZE] = "bad size",
    [FW_BAD_INPUT_LENGTH] = "bad input length",
    [FW_BAD_OUTPUT_LENGTH] = "bad output length",
};

bool fw_command_start(struct fw_command *command, void *device, size_t in_size, size_t out_size)
{
    *command = (struct fw_command){.device = device, .in_size = in_size, .out_size = out_size};
    if (MIN(in_size, out_size) < FW_LEAST_SIZE || MAX(in_size, out_size) > FW_MAX_SIZE)
        return false;
    command->in = calloc(1, MAX(in_size, PADDED_SIZE));
    command->out = calloc(1, MAX(out_size, PADDED_SIZE));
    if (command->in && command->out)
        return true;
    fw_command_end(command);
    return false;
}

void fw_command_end(struct fw_command *command)
{
    free(command->in);
    free(command->out);
}

bool fw_accept(struct fw_command *command, const char *format, ...)
{
    size_t used = strlen(command->words);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command->words + used, sizeof(command->words) - used, format, arguments);
    va_end(arguments);
    return true;
}

bool fw_refuse(struct fw_command *command, enum fw_status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(command->words, sizeof(command->words), format, arguments);
    va_end(arguments);
    command->status = status;
    return false;
}

bool fw_check_list(struct fw_command *command, size_t start, uint64_t count, size_t stride)
{
    size_t room = command->in_size > start ? (command->in_size - start) / stride : 0;

    return count <= room ||
           fw_refuse(command, FW_BAD_INPUT_LENGTH, "its list needs %llu entries, and has %zu",
                     (unsigned long long)count, room);
}

static const struct kind *find_kind(enum fw_opcode opcode)
{
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].opcode == opcode)
            return &kinds[i];
    return NULL;
}

static bool carry_out(struct fw_command *command, const struct kind *kind,
                      const struct fw_service *service, fw_handler *admit)
{
    while (service->handle && service->opcode != command->opcode)
        service++;
    if (!kind || !service->handle)
        return fw_refuse(command, FW_BAD_OPCODE, "this card does not have it");
    if (command->in_size < kind->in_size)
        return fw_refuse(command, FW_BAD_INPUT_LENGTH, "its input has %zu bytes, and needs %u",
                         command->in_size, kind->in_size);
    command->detail = service->detail;
    return admit(command) && service->handle(command);
}

void fw_interpret(struct fw_command *command, const struct fw_service *services, fw_handler *admit)
{
    command->opcode = fw_get(command->in, OPCODE);
    command->variant = fw_get(command->in, VARIANT);

    const struct kind *kind = find_kind(command->opcode);
    char number[sizeof("0xffff")];

    snprintf(number, sizeof(number), "%#x", (uint16_t)command->opcode);
    if (carry_out(command, kind, services, admit)) {
        log_call("command %s: %s", kind->name, command->words);
        return;
    }
    memset(command->out, 0, command->out_size);
    fw_put(command->out, STATUS, command->status);
    log_error("command %s fails with status 0x%02x (%s): %s", kind ? kind->name : number,
              command->status, status_names[command->status], command->words);
}
