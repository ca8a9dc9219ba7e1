#include "card/mlx4/firmware.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"
#include "card/mlx4/srq.h"

enum { AREA_PAGES = 64, COMMAND_INTERFACE = 3, LOG_MAX_COMMANDS = 4, ERROR_BUFFER_WORDS = 16 };
enum { VERSION_MAJOR = 2, VERSION_MINOR = 42, VERSION_SUBMINOR = 5000 };

/* Offsets in the profile. The low byte of a table's base holds the logarithm of its size. */
enum {
    PROFILE_QPS = 0x30,
    PROFILE_SRQS = 0x48,
    PROFILE_CQS = 0x50,
    PROFILE_WIDE_ENTRIES = 0x58,
    PROFILE_EQS = 0x80,
    PROFILE_LOG_GROUP_SIZE = 0xd3,
    PROFILE_LOG_HASH_SIZE = 0xd7,
    PROFILE_LOG_GROUPS = 0xdb,
    PROFILE_MPTS = 0xf0,
    PROFILE_LOG_MPTS = 0xfb,
    PROFILE_MTTS = 0x100,
    PROFILE_LOG_UAR_PAGES = 0x12b,
};

enum status firmware_query(struct card *card, struct command *command)
{
    uint8_t *out = command->out;

    (void)card;
    store_be16(out + 0x00, AREA_PAGES);
    store_be16(out + 0x02, VERSION_MAJOR);
    store_be16(out + 0x04, VERSION_SUBMINOR);
    store_be16(out + 0x06, VERSION_MINOR);
    store_be16(out + 0x0a, COMMAND_INTERFACE);
    out[0x0f] = LOG_MAX_COMMANDS;
    store_be64(out + 0x20, REGISTER_CLEAR_INTERRUPT);
    store_be64(out + 0x30, REGISTER_ERROR_BUFFER);
    store_be32(out + 0x38, ERROR_BUFFER_WORDS);
    return command_accept(command, "version %d.%d.%d, command interface %d, needs %d pages",
                          VERSION_MAJOR, VERSION_MINOR, VERSION_SUBMINOR, COMMAND_INTERFACE,
                          AREA_PAGES);
}

enum status firmware_map_area(struct card *card, struct command *command)
{
    return icm_accept_pages(card, command, &card->firmware.area_pages);
}

enum status firmware_run(struct card *card, struct command *command)
{
    if (card->firmware.area_pages < AREA_PAGES)
        return command_refuse(command, STATUS_BAD_SYSTEM_STATE,
                              "MAP_FA has given %" PRIu64 " of the %d pages that QUERY_FW asks for",
                              card->firmware.area_pages, AREA_PAGES);
    card->firmware.phase = PHASE_RUNNING;
    return command_accept(command, "the firmware runs");
}

enum status firmware_unmap_area(struct card *card, struct command *command)
{
    icm_clear(&card->icm);
    card->firmware.area_pages = 0;
    card->firmware.phase = PHASE_RESET;
    return command_accept(command, "the firmware stops");
}

enum status firmware_do_nothing(struct card *card, struct command *command)
{
    (void)card;
    return command_accept(command, "done");
}

static enum status open_table(struct command *command, struct context_table *table, size_t at,
                              unsigned log_limit)
{
    uint64_t place = load_be64(command->in + at);

    return context_table_open(command, table, place & ~0x1fULL, place & 0x1f, log_limit);
}

static enum status open_tables(struct card *card, struct command *command)
{
    const uint8_t *in = command->in;
    enum status status;

    card->qps = (struct context_table){"QP", QP_MAILBOX_SIZE, .reserved = 1 << LOG_RESERVED_QPS};
    card->cqs = (struct context_table){"CQ", CQ_CONTEXT_SIZE, .reserved = 1 << LOG_RESERVED_OTHERS};
    card->srqs = (struct context_table){"SRQ", SRQ_CONTEXT_SIZE, .reserved = card->cqs.reserved};
    card->eqs = (struct context_table){"EQ", EQ_CONTEXT_SIZE, .reserved = card->cqs.reserved};
    status = open_table(command, &card->qps, PROFILE_QPS, LOG_MAX_QPS);
    if (!status)
        status = open_table(command, &card->cqs, PROFILE_CQS, LOG_MAX_CQS);
    if (!status)
        status = open_table(command, &card->srqs, PROFILE_SRQS, LOG_MAX_SRQS);
    if (!status)
        status = open_table(command, &card->eqs, PROFILE_EQS, LOG_MAX_EQS);
    if (!status)
        status = mpts_open(card, command, load_be64(in + PROFILE_MPTS), in[PROFILE_LOG_MPTS]);
    if (!status)
        status = steering_open(&card->steering, command, in[PROFILE_LOG_GROUPS],
                               in[PROFILE_LOG_HASH_SIZE], in[PROFILE_LOG_GROUP_SIZE]);
    return status;
}

enum status firmware_open(struct card *card, struct command *command)
{
    if (load_be32(command->in + PROFILE_WIDE_ENTRIES))
        return command_refuse(command, STATUS_BAD_PARAMETER, "CQEs and EQEs have 32 bytes only");
    if (command->in[PROFILE_LOG_UAR_PAGES])
        return command_refuse(command, STATUS_BAD_PARAMETER, "a UAR has 4096 bytes only");

    enum status status = open_tables(card, command);

    if (status) {
        card_close(card);
        return status;
    }
    card->icm.mtts = load_be64(command->in + PROFILE_MTTS);
    card->statistics.at_start = *card->shard->hca.counters;
    port_init(card);
    memcpy(card->firmware.profile, command->in, PROFILE_SIZE);
    card->firmware.phase = PHASE_OPEN;
    return command_accept(command,
                          "%u QPs, %u CQs, %u SRQs, %u EQs, %u MPTs, MTTs at ICM %#" PRIx64,
                          card->qps.count, card->cqs.count, card->srqs.count, card->eqs.count,
                          card->shard->hca.keys.count, card->icm.mtts);
}

enum status firmware_query_profile(struct card *card, struct command *command)
{
    memcpy(command->out, card->firmware.profile, PROFILE_SIZE);
    return command_accept(command, "what INIT_HCA was given");
}

enum status firmware_close(struct card *card, struct command *command)
{
    card_close(card);
    return command_accept(command, "all queues and keys are forgotten");
}
