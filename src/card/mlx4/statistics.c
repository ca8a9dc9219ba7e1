#include "card/mlx4/card.h"

void statistics_count_for_qp(struct statistics *statistics, unsigned set, enum direction direction,
                             struct traffic traffic)
{
    if (set < COUNTER_SETS) {
        statistics->sets[set][direction].frames += traffic.frames;
        statistics->sets[set][direction].bytes += traffic.bytes;
    }
}

/* Hardware has each counter for eight priorities too; all frames count as untagged here. */
enum status statistics_dump_port(struct card *card, struct command *command)
{
    struct frame_statistics *statistics = &card->chassis.statistics;
    const struct wire_traffic *in = &statistics->received, *sent = &statistics->sent;
    bool clear = command->modifier >> 8 & 1;
    uint8_t *out = command->out;

    if (port_check_number(command))
        return STATUS_BAD_PARAMETER;
    store_be64(out + 0x310, in->broadcasts.frames);
    store_be64(out + 0x358, in->multicasts.frames);
    store_be64(out + 0x3a0, in->all.frames - in->broadcasts.frames - in->multicasts.frames);
    store_be64(out + 0x478, in->all.bytes);
    store_be64(out + 0x540, in->all.frames);
    store_be64(out + 0x8f8, sent->broadcasts.frames);
    store_be64(out + 0x948, sent->multicasts.frames);
    store_be64(out + 0x998, sent->all.frames - sent->broadcasts.frames - sent->multicasts.frames);
    store_be64(out + 0xa78, sent->all.bytes);
    store_be64(out + 0xb58, sent->all.frames);
    store_be32(out + 0xb9c, card->statistics.missed_receives);
    store_be32(out + 0xba0, statistics->bad_lengths);
    store_be32(out + 0xba8, statistics->dropped_sends);
    command_accept(command, "%" PRIu64 " frames in, %" PRIu64 " out%s", in->all.frames,
                   sent->all.frames, clear ? "; cleared" : "");
    if (clear) {
        *statistics = (struct frame_statistics){0};
        card->statistics.missed_receives = 0;
    }
    return STATUS_OK;
}

enum status statistics_query_counter(struct card *card, struct command *command)
{
    uint32_t index = command->modifier & INT32_MAX;
    bool clear = command->modifier >> 31;

    if (index >= COUNTER_SETS)
        return command_refuse(command, STATUS_BAD_INDEX, "counter set %u is past the %d", index,
                              COUNTER_SETS);

    struct traffic *set = card->statistics.sets[index];

    store_be64(command->out + 0x10, set[RECEIVED].frames);
    store_be64(command->out + 0x18, set[RECEIVED].bytes);
    store_be64(command->out + 0x20, set[SENT].frames);
    store_be64(command->out + 0x28, set[SENT].bytes);
    command_accept(command, "set %u: %" PRIu64 " frames in, %" PRIu64 " out%s", index,
                   set[RECEIVED].frames, set[SENT].frames, clear ? "; cleared" : "");
    if (clear)
        set[RECEIVED] = set[SENT] = (struct traffic){0};
    return STATUS_OK;
}

enum status statistics_report_diagnostics(struct card *card, struct command *command)
{
    enum { TRANSPORT_ERRORS = 2 };
    const struct statistics *all = &card->statistics;
    const struct port_counters *now = card->chassis.shard->hca.counters, *start = &all->at_start;
    const uint32_t *receives = all->errors[RECEIVED], *sends = all->errors[SENT];
    const struct {
        uint16_t offset;
        uint32_t value;
    } counters[] = {
        {0x000, receives[HCA_LOCAL_LENGTH_ERROR]},
        {0x004, sends[HCA_LOCAL_LENGTH_ERROR]},
        {0x008, receives[HCA_LOCAL_OPERATION_ERROR]},
        {0x00c, sends[HCA_LOCAL_OPERATION_ERROR]},
        {0x018, receives[HCA_LOCAL_PROTECTION_ERROR]},
        {0x01c, sends[HCA_LOCAL_PROTECTION_ERROR]},
        {0x020, receives[HCA_FLUSHED]},
        {0x024, sends[HCA_FLUSHED]},
        {0x02c, sends[HCA_BIND_ERROR]},
        {0x034, sends[HCA_BAD_RESPONSE]},
        {0x044, sends[HCA_REMOTE_INVALID_REQUEST]},
        {0x048, all->invalid_requests},
        {0x04c, sends[HCA_REMOTE_ACCESS_ERROR]},
        {0x050, all->access_violations},
        {0x054, sends[HCA_REMOTE_OPERATION_ERROR]},
        {0x05c, sends[HCA_RETRIES_EXCEEDED]},
        {0x064, sends[HCA_RNR_RETRIES_EXCEEDED]},
        {0x068, now->out_of_buffer - start->out_of_buffer},
        {0x06c, now->rnr_nak_retry_err - start->rnr_nak_retry_err},
        {0x100, now->out_of_sequence - start->out_of_sequence},
        {0x104, now->packet_seq_err - start->packet_seq_err},
        {0x130, now->duplicate_request - start->duplicate_request},
        {0x134, now->local_ack_timeout_err - start->local_ack_timeout_err},
        {0x1a0, all->cq_overflows},
    };

    if (command->variant != TRANSPORT_ERRORS)
        return command_refuse(command, STATUS_BAD_PARAMETER, "opcode modifier %u is not modelled",
                              command->variant);
    for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
        store_be32(command->out + counters[i].offset, counters[i].value);
    return command_accept(command, "the transport's error counters");
}
