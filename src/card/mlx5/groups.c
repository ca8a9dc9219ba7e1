/* Multicast groups of datagram QPs. */
#include "card/mlx5/qp.h"

enum { GROUP_AT = FW_BYTE(0x80) };

uint32_t cx5_next_member(const struct cx5 *card, const struct wire_gid *group, uint32_t *cursor)
{
    while (*cursor < card->port.attachment_count) {
        const struct cx5_attachment *attachment = &card->port.attachments[(*cursor)++];

        if (wire_gid_equal(&attachment->group, group))
            return attachment->qpn;
    }
    return 0;
}

static void remove_attachment(struct cx5_port *port, uint32_t index)
{
    port->attachments[index] = port->attachments[--port->attachment_count];
}

void cx5_leave_groups(struct cx5 *card, uint32_t qpn)
{
    for (uint32_t index = card->port.attachment_count; index-- > 0;)
        if (card->port.attachments[index].qpn == qpn)
            remove_attachment(&card->port, index);
}

static struct cx5_attachment attachment_of(const struct fw_command *command)
{
    struct cx5_attachment attachment = {.qpn = fw_number(command)};

    memcpy(&attachment.group, command->in + GROUP_AT, sizeof(attachment.group));
    return attachment;
}

/* Returns its index, or -1. Counts the members before it. */
static int find(const struct cx5 *card, const struct cx5_attachment *wanted, unsigned *members)
{
    uint32_t cursor = 0;

    for (uint32_t qpn; (qpn = cx5_next_member(card, &wanted->group, &cursor)); ++*members)
        if (qpn == wanted->qpn)
            return (int)cursor - 1;
    return -1;
}

static bool describe(struct fw_command *command, const struct cx5_attachment *attachment)
{
    char text[WIRE_GID_TEXT_SIZE];

    return fw_accept(command, "QP %#x, group %s", attachment->qpn,
                     wire_gid_format(&attachment->group, text));
}

bool cx5_attach(struct fw_command *command)
{
    struct cx5 *card = command->device;
    struct cx5_attachment attachment = attachment_of(command);
    const struct cx5_qp *qp = cx5_need(command, CX5_QP, attachment.qpn);
    unsigned members = 0;

    if (!qp || !fw_check(command, qp->shape.service == FW_UD ? NULL : "it needs a UD QP"))
        return false;
    if (find(card, &attachment, &members) >= 0)
        return describe(command, &attachment);
    if (members == CX5_MAX_GROUP_QPS ||
        card->port.attachment_count == ARRAY_SIZE(card->port.attachments))
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "the group, or the table of groups, is full");
    card->port.attachments[card->port.attachment_count++] = attachment;
    return describe(command, &attachment);
}

bool cx5_detach(struct fw_command *command)
{
    struct cx5 *card = command->device;
    struct cx5_attachment attachment = attachment_of(command);
    int index = find(card, &attachment, &(unsigned){0});

    if (index < 0)
        return fw_refuse(command, FW_BAD_RESOURCE, "QP %#x is not in that group", attachment.qpn);
    remove_attachment(&card->port, index);
    return describe(command, &attachment);
}
