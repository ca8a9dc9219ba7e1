#include "card/mlx4/card.h"

#include "base/random.h"

#include <stdlib.h>

enum { ENTRY_NEXT = 0, ENTRY_PROTOCOL = 4, ENTRY_COUNT = 5, ENTRY_GID = 16, ENTRY_MEMBERS = 32 };
enum { NEXT_SHIFT = 6, PROTOCOL_SHIFT = 6, MEMBER_BLOCKS_LOOPBACK = 0x40 };
enum { PROTOCOL_GID, PROTOCOL_ETHERNET };
enum { MIN_LOG_ENTRY_SIZE = 6, MAX_LOG_ENTRY_SIZE = 12 };

/* An Ethernet group has a made-up GID. These are the offsets and flags in it. */
enum { GID_PORT = 5, GID_STEERING = 7, GID_MAC = 10, STEER_UNICAST = 1 << 1 };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(ENTRY_PROTOCOL, 1U << 31, "a protocol other than GIDs (0) and Ethernet (1)"),
    UNMODELLED(ENTRY_PROTOCOL, 1 << 24, "removing members by a flag"),
    {0},
};

enum status steering_open(struct steering *steering, struct command *command, unsigned log_count,
                          unsigned log_hash_size, unsigned log_entry_size)
{
    if (log_count > LOG_MAX_GROUPS || log_hash_size > log_count ||
        log_entry_size < MIN_LOG_ENTRY_SIZE || log_entry_size > MAX_LOG_ENTRY_SIZE)
        return command_refuse(command, STATUS_BAD_PARAMETER,
                              "there cannot be 2^%u groups of 2^%u bytes, 2^%u of them hashed",
                              log_count, log_entry_size, log_hash_size);
    steering->entries = calloc(1U << log_count, sizeof(*steering->entries));
    if (!steering->entries)
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    steering->count = 1U << log_count;
    steering->hash_size = 1U << log_hash_size;
    steering->entry_size = 1U << log_entry_size;
    return STATUS_OK;
}

void steering_close(struct steering *steering)
{
    for (uint32_t i = 0; i < steering->count; i++)
        free(steering->entries[i]);
    free(steering->entries);
    free(steering->defaults[false]);
    free(steering->defaults[true]);
    memset(steering, 0, sizeof(*steering));
}

static uint32_t hash(const struct steering *steering, const void *gid)
{
    return hash_bytes(gid, sizeof(struct wire_gid)) % steering->hash_size;
}

static const char *format_gid(const uint8_t *bytes, char text[WIRE_GID_TEXT_SIZE])
{
    struct wire_gid gid;

    memcpy(&gid, bytes, sizeof(gid));
    return wire_gid_format(&gid, text);
}

enum status steering_hash(struct card *card, struct command *command)
{
    char text[WIRE_GID_TEXT_SIZE];

    command->result = hash(&card->steering, command->in);
    return command_accept(command, "%s belongs at entry %#" PRIx64, format_gid(command->in, text),
                          command->result);
}

static struct members members_of(const uint8_t *entry)
{
    return entry ? (struct members){load_be24(entry + ENTRY_COUNT), entry + ENTRY_MEMBERS}
                 : (struct members){0};
}

struct group_member steering_member(struct members members, uint32_t index)
{
    const uint8_t *word = members.words + index * sizeof(uint32_t);

    return (struct group_member){load_be24(word + 1), word[0] & MEMBER_BLOCKS_LOOPBACK};
}

static enum status describe(struct command *command, const uint8_t *entry)
{
    struct members members = members_of(entry);
    char text[WIRE_GID_TEXT_SIZE];

    if (command->variant)
        command_accept(command, "all other %s frames",
                       command->modifier & STEER_UNICAST ? "unicast" : "multicast");
    else
        command_accept(command, "entry %#x, %s", command->modifier,
                       format_gid(entry + ENTRY_GID, text));
    command_add(command, members.count ? ", to QP" : ", to no QP");
    for (uint32_t i = 0; i < members.count; i++)
        command_add(command, " %#x", steering_member(members, i).qpn);
    return STATUS_OK;
}

/* Opcode modifier 1 names a default entry. */
static uint8_t **find_place(struct steering *steering, struct command *command)
{
    if (command->variant)
        return &steering->defaults[!!(command->modifier & STEER_UNICAST)];
    if (command->modifier < steering->count)
        return &steering->entries[command->modifier];
    command_refuse(command, STATUS_BAD_INDEX, "entry %#x is past the %u of INIT_HCA",
                   command->modifier, steering->count);
    return NULL;
}

enum status steering_read(struct card *card, struct command *command)
{
    uint8_t **place = find_place(&card->steering, command);

    if (!place)
        return STATUS_BAD_INDEX;
    if (*place)
        memcpy(command->out, *place, card->steering.entry_size);
    return describe(command, command->out);
}

enum status steering_write(struct card *card, struct command *command)
{
    struct steering *steering = &card->steering;
    uint32_t room = (steering->entry_size - ENTRY_MEMBERS) / sizeof(uint32_t);
    uint8_t **place = find_place(steering, command);
    const char *defect = unmodelled_find(unmodelled, command->in);

    if (!place)
        return STATUS_BAD_INDEX;
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "%s", defect);
    if (members_of(command->in).count > room)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT, "an entry holds %u QPs, not %u", room,
                              members_of(command->in).count);
    if (!*place)
        *place = malloc(steering->entry_size);
    if (!*place)
        return command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
    memcpy(*place, command->in, steering->entry_size);
    return describe(command, *place);
}

enum status steering_set_rule(struct card *card, struct command *command)
{
    enum { MULTICAST_TO_ONE_QP = 2 };
    static const struct unmodelled parts[] = {
        UNMODELLED(4, 0x0700, "steering by VLAN"),
        UNMODELLED(4, 0x0003, "steering by priority"),
        UNMODELLED(24, 1 << 29, "steering multicast by VLAN"),
        {0},
    };
    const uint8_t *in = command->in;
    const char *defect = unmodelled_find(parts, in);
    struct steering_rule rule = {
        .is_set = true,
        .base_qp = load_be24(in + 1),
        .index_mask = (1U << (in[5] & 0xf)) - 1,
        .missing_index = in[11],
        .is_promiscuous = in[20] >> 7,
        .promiscuous_qp = load_be24(in + 21),
        .has_multicast_qp = in[24] >> 6 == MULTICAST_TO_ONE_QP,
        .multicast_qp = load_be24(in + 25),
    };

    if (!defect && card->steering.by_group)
        defect = "INIT_HCA has chosen B0 steering, and this is for A0";
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "%s", defect);
    card->steering.rule = rule;
    command_accept(command, "the table's MACs go to the QPs from %#x", rule.base_qp);
    if (rule.is_promiscuous)
        command_add(command, ", all other unicast too");
    if (rule.has_multicast_qp)
        command_add(command, ", and multicast to QP %#x", rule.multicast_qp);
    return STATUS_OK;
}

static struct members find(const struct steering *steering, const struct wire_gid *gid,
                           unsigned protocol)
{
    uint32_t index = hash(steering, gid);

    /* The driver links the chain, and may have made it a loop. */
    for (uint32_t steps = 0; steps < steering->count && steering->entries[index]; steps++) {
        const uint8_t *entry = steering->entries[index];

        if (entry[ENTRY_PROTOCOL] >> PROTOCOL_SHIFT == protocol &&
            memcmp(entry + ENTRY_GID, gid, sizeof(*gid)) == 0)
            return members_of(entry);
        index = load_be32(entry + ENTRY_NEXT) >> NEXT_SHIFT;
        if (index == 0 || index >= steering->count)
            break;
    }
    return members_of(NULL);
}

struct members steering_find_gid(const struct steering *steering, const struct wire_gid *gid)
{
    return find(steering, gid, PROTOCOL_GID);
}

static struct members only(uint32_t qpn, uint8_t chosen[sizeof(uint32_t)])
{
    store_be32(chosen, qpn & WIRE_24_BITS);
    return (struct members){1, chosen};
}

static struct members follow_rule(const struct steering_rule *rule, int index,
                                  uint8_t chosen[sizeof(uint32_t)])
{
    if (!rule->is_set || (index < 0 && !rule->is_promiscuous))
        return members_of(NULL);
    if (index < 0)
        index = rule->missing_index;
    return only(index < PORT_TABLE_SIZE ? rule->base_qp + (index & rule->index_mask)
                                        : rule->promiscuous_qp,
                chosen);
}

struct members steering_find_mac(const struct card *card, const uint8_t mac[WIRE_MAC_SIZE],
                                 uint8_t chosen[sizeof(uint32_t)])
{
    const struct steering *steering = &card->steering;
    bool unicast = !wire_mac_is_multicast(mac);

    if (unicast && !steering->by_group)
        return follow_rule(&steering->rule, port_find_mac(&card->port, mac), chosen);
    if (!unicast && steering->rule.has_multicast_qp)
        return only(steering->rule.multicast_qp, chosen);

    struct wire_gid gid = {
        {[GID_PORT] = PORT_NUMBER, [GID_STEERING] = unicast ? STEER_UNICAST : 0}};

    memcpy(gid.bytes + GID_MAC, mac, WIRE_MAC_SIZE);

    struct members members = find(steering, &gid, PROTOCOL_ETHERNET);

    return members.count ? members : members_of(steering->defaults[unicast]);
}
