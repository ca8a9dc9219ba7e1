/* The commands by which a driver starts and stops the card. */
#include "card/mlx5/keys.h"

enum { INTERFACE = FW_FIELD(0x50, 16), CURRENT_INTERFACE = 1 };

static bool check_function(struct fw_command *command)
{
    return fw_check(command,
                    fw_get(command->in, FW_FIELD(0x40, 32)) ? "there is no other function" : NULL);
}

bool cx5_enable(struct fw_command *command)
{
    struct cx5 *card = command->device;

    if (!check_function(command))
        return false;
    /* A driver that was never unloaded may have gone, as with kexec. Its memory is not ours. */
    cx5_close(card);
    card->pages.count = 0;
    card->phase = CX5_ENABLED;
    return fw_accept(command, "firmware %u.%u.%u", cx5_firmware_version[0], cx5_firmware_version[1],
                     cx5_firmware_version[2]);
}

bool cx5_disable(struct fw_command *command)
{
    struct cx5 *card = command->device;

    if (!check_function(command))
        return false;
    if (card->phase == CX5_OPEN)
        return fw_refuse(command, FW_BAD_SYSTEM_STATE, "TEARDOWN_HCA must come first");
    card->phase = CX5_DISABLED;
    return fw_accept(command, "it still holds %u pages", card->pages.count);
}

bool cx5_open(struct fw_command *command)
{
    struct cx5 *card = command->device;

    if (card->phase == CX5_OPEN)
        return fw_refuse(command, FW_BAD_SYSTEM_STATE, "the card is open already");
    if (!cx5_check_pages(command))
        return false;
    card->phase = CX5_OPEN;
    card->chassis.is_open = true;
    cx5_open_keys(card);
    return fw_accept(command, "the port is %s",
                     chassis_is_infiniband(&card->chassis) ? "InfiniBand" : "Ethernet");
}

bool cx5_tear_down(struct fw_command *command)
{
    enum { PROFILE = FW_FIELD(0x50, 16) };

    if (fw_get(command->in, PROFILE))
        return fw_check(command, "a forced or fast teardown is not modelled");
    cx5_close(command->device);
    return fw_accept(command, "all objects are gone");
}

bool cx5_query_interface(struct fw_command *command)
{
    enum { SUPPORTED = FW_FIELD(0x360, 32) };

    fw_put(command->out, INTERFACE, CURRENT_INTERFACE);
    fw_put(command->out, SUPPORTED, 1 << CURRENT_INTERFACE);
    return fw_accept(command, "only %d", CURRENT_INTERFACE);
}

bool cx5_set_interface(struct fw_command *command)
{
    if (fw_get(command->in, INTERFACE) != CURRENT_INTERFACE)
        return fw_check(command, "the card has only ISSI 1");
    return fw_accept(command, "%d", CURRENT_INTERFACE);
}

bool cx5_query_adapter(struct fw_command *command)
{
    enum { MAKER = FW_FIELD(0x148, 24), VENDOR = FW_FIELD(0x170, 16), BOARD_AT = FW_BYTE(0x800) };
    enum { MAKERS_OUI = 0x0002c9 };
    static const char board[] = "softhca";

    fw_put(command->out, MAKER, MAKERS_OUI);
    fw_put(command->out, VENDOR, PCI_VENDOR);
    memcpy(command->out + BOARD_AT, board, sizeof(board));
    return fw_accept(command, "board %s", board);
}

bool cx5_do_nothing(struct fw_command *command)
{
    return fw_accept(command, "done");
}

bool cx5_note_driver(struct fw_command *command)
{
    enum { TEXT_AT = FW_BYTE(0x80), TEXT_SIZE = 64 };
    const uint8_t *text = command->in + TEXT_AT;
    int length = 0;

    while (length < TEXT_SIZE && text[length] >= ' ' && text[length] <= '~')
        length++;
    return fw_accept(command, "%.*s", length, (const char *)text);
}
