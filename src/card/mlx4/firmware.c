#include "card/mlx4/firmware.h"

#include "card/mlx4/cq.h"
#include "card/mlx4/qp.h"
#include "card/mlx4/srq.h"

enum { AREA_PAGES = 64, COMMAND_INTERFACE = 3, ERROR_BUFFER_WORDS = 16 };

/* Offsets in the profile. The low byte of a table's base holds the logarithm of its size. */
enum {
    PROFILE_VERSION = 0x00,
    PROFILE_ROUTING = 0x10,
    PROFILE_FLAGS = 0x14,
    PROFILE_QPS = 0x30,
    PROFILE_SRQS = 0x48,
    PROFILE_CQS = 0x50,
    PROFILE_WIDE_ENTRIES = 0x58,
    PROFILE_EQS = 0x80,
    PROFILE_LOG_RESPONDER_DEPTH = 0x97,
    PROFILE_LOG_GROUP_SIZE = 0xd3,
    PROFILE_LOG_HASH_SIZE = 0xd7,
    PROFILE_STEERING = 0xd8,
    PROFILE_LOG_GROUPS = 0xdb,
    PROFILE_MPTS = 0xf0,
    PROFILE_WINDOWS = 0xf8,
    PROFILE_LOG_MPTS = 0xfb,
    PROFILE_MTTS = 0x100,
    PROFILE_UARS = 0x128,
    PROFILE_LOG_UARS = 0x12a,
};

enum { VERSION = 2, STEERS_BY_GROUP = 0x08, HAS_WINDOWS = 0x80 };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(PROFILE_ROUTING, 0xe0000000, "routing"),
    UNMODELLED(PROFILE_FLAGS, 1 << 1, "a big-endian host"),
    UNMODELLED(PROFILE_FLAGS, 1 << 2, "quality of service"),
    UNMODELLED(PROFILE_FLAGS, 1 << 3, "checksum offload for IPoIB"),
    UNMODELLED(PROFILE_FLAGS, 1 << 6, "device-managed steering"),
    UNMODELLED(PROFILE_FLAGS, 1 << 13, "RSS for IP fragments"),
    UNMODELLED(PROFILE_WIDE_ENTRIES, UINT32_MAX, "a CQE or EQE of more than 32 bytes"),
    UNMODELLED(PROFILE_STEERING, 0x07000000, "another hash function for groups"),
    UNMODELLED(PROFILE_UARS, 0xff, "a UAR of more than 4096 bytes"),
    {0},
};

enum status firmware_query(struct card *card, struct command *command)
{
    const uint16_t *version = card->model->firmware;
    uint8_t *out = command->out;

    store_be16(out + 0x00, AREA_PAGES);
    store_be16(out + 0x02, version[0]);
    store_be16(out + 0x04, version[2]);
    store_be16(out + 0x06, version[1]);
    store_be16(out + 0x0a, COMMAND_INTERFACE);
    out[0x0f] = LOG_MAX_COMMANDS;
    store_be64(out + 0x20, REGISTER_CLEAR_INTERRUPT);
    store_be64(out + 0x30, REGISTER_ERROR_BUFFER);
    store_be32(out + 0x38, ERROR_BUFFER_WORDS);
    return command_accept(command, "version %d.%d.%d, command interface %d, needs %d pages",
                          version[0], version[1], version[2], COMMAND_INTERFACE, AREA_PAGES);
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
    const uint8_t *in = command->in;
    const char *defect = unmodelled_find(unmodelled, in);

    if (!defect && in[PROFILE_VERSION] != VERSION)
        defect = "its version is not 2";
    if (!defect && in[PROFILE_STEERING] & STEERS_BY_GROUP && !card->model->steers_by_group)
        defect = "this model has no B0 steering";
    if (defect)
        return command_refuse(command, STATUS_BAD_PARAMETER, "%s", defect);

    enum status status = open_tables(card, command);

    if (status) {
        card_close(card);
        return status;
    }
    card->icm.mtts = load_be64(in + PROFILE_MTTS);
    card->firmware.uar_count = 1U << (in[PROFILE_LOG_UARS] & 0xf);
    card->firmware.responder_depth = 1U << (in[PROFILE_LOG_RESPONDER_DEPTH] & 7);
    card->firmware.has_windows = in[PROFILE_WINDOWS] & HAS_WINDOWS;
    card->steering.by_group = in[PROFILE_STEERING] & STEERS_BY_GROUP;
    card->statistics.at_start = *card->chassis.shard->hca.counters;
    memcpy(card->firmware.profile, in, PROFILE_SIZE);
    card->firmware.phase = PHASE_OPEN;
    return command_accept(command,
                          "%u QPs, %u CQs, %u SRQs, %u EQs, %u MPTs, MTTs at ICM %#" PRIx64,
                          card->qps.count, card->cqs.count, card->srqs.count, card->eqs.count,
                          card->chassis.shard->hca.keys.count, card->icm.mtts);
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
