#include "card/mlx4/card.h"

#include <stdlib.h>

enum {
    MPT_FLAGS = 0,
    MPT_QP_FLAGS = 4,
    MPT_KEY = 8,
    MPT_PD = 12,
    MPT_START = 16,
    MPT_LENGTH = 24,
    MPT_MTT_FLAGS = 40,
    MPT_MTT = 44,
    MPT_MTT_COUNT = 52,
    MPT_LOG_PAGE_SIZE = 56,
    MPT_FIRST_BYTE = 60,
};

enum {
    FLAG_REGION = 1 << 8,
    FLAG_PHYSICAL = 1 << 9,
    FLAG_LOCAL_READ = 1 << 10,
    FLAG_ACCESS_SHIFT = 11, /* local write, remote read, remote write, atomic */
    FLAG_BIND = 1 << 15,
    QP_FLAG_TYPE_2 = 1 << 7,
    PD_FLAGS_INVALIDATION = 3 << 24, /* remote and local */
    PD_FLAG_FAST = 1 << 27,
    PD_FLAG_REMOTE = 1 << 28, /* a fast registration may grant remote access */
    MTT_FLAG_LENGTH_BIT_64 = 1 << 22,
    MTT_FLAG_FIRST_BYTE = 1 << 23, /* MPT_FIRST_BYTE says where in its page the region starts */
    SIZE_MASK = 0x1fffff,
};

/* The state is in the high four bits of an entry's first byte. */
enum { STATE_MASK = 0xf0, STATE_VALID = 0x00, STATE_FREE = 0x30, STATE_SOFTWARE = 0xf0 };

static const struct unmodelled unmodelled[] = {
    UNMODELLED(MPT_FLAGS, 1 << 16, "address translation by the bus (ATS)"),
    UNMODELLED(MPT_PD, 3 << 29, "data integrity (DIF)"),
    UNMODELLED(MPT_MTT_FLAGS, 0xf, "repeating an MTT entry"),
    UNMODELLED(MPT_MTT_FLAGS, 1 << 21, "block mode"),
    {0},
};

_Static_assert(1 << LOG_MAX_MPTS <= TABLES_MAX_KEYS, "every MPT has a key");

struct mpt {
    struct pages pages;
    uint32_t mtt_count; /* the most pages that a fast registration may have */
    bool physical;
    bool may_be_remote;
    bool is_mappable; /* it was created empty; see mpt_follow() */
    bool released;    /* by HW2SW_MPT; see mpt_synchronise() */
};

enum status mpts_open(struct card *card, struct command *command, uint64_t base, unsigned log_count)
{
    if (log_count > LOG_MAX_MPTS)
        return command_refuse(command, STATUS_EXCEEDS_LIMIT, "2^%u MPTs is more than 2^%d",
                              log_count, LOG_MAX_MPTS);

    uint32_t count = 1U << log_count;

    card->mpts = (struct mpts){.base = base, .entries = calloc(count, sizeof(struct mpt))};
    card->chassis.shard->hca.keys.count = count;
    return card->mpts.entries ? STATUS_OK
                              : command_refuse(command, STATUS_INTERNAL_ERROR, "out of memory");
}

void mpts_close(struct card *card)
{
    free(card->mpts.entries);
    memset(&card->mpts, 0, sizeof(card->mpts));
}

/* Contexts and segments give the same four rights in the same order. */
static unsigned decode_access(unsigned bits)
{
    return (bits & 1 ? HCA_LOCAL_WRITE : 0) | (bits & 2 ? HCA_REMOTE_READ : 0) |
           (bits & 4 ? HCA_REMOTE_WRITE : 0) | (bits & 8 ? HCA_REMOTE_ATOMIC : 0);
}

unsigned mpt_segment_access(uint32_t word)
{
    return decode_access(word >> 28);
}

/* An entry holds its key rotated, so that the index comes last. */
static uint32_t key_of(const uint8_t *entry)
{
    uint32_t rotated = load_be32(entry + MPT_KEY);

    return rotated << 8 | rotated >> 24;
}

static uint8_t *entry_in_icm(struct card *card, uint32_t index)
{
    return icm_at(card, card->mpts.base + (uint64_t)index * MPT_SIZE, MPT_SIZE);
}

static bool check_page_size(struct card *card, uint32_t log_size)
{
    return (log_size >= LOG_PAGE_SIZE && log_size <= LOG_MAX_PAGE_SIZE) ||
           chassis_diagnose(&card->chassis, "pages cannot have 2^%u bytes", log_size);
}

/* `offset` is that of the first byte in its page. */
static void place_region(struct hca_key *key, const struct mpt *mpt, uint64_t start,
                         uint64_t length, uint64_t offset)
{
    key->iova = start;
    key->length = length;
    key->base = mpt->physical ? start : offset % (1ULL << mpt->pages.log_size);
    hca_key_publish(key);
}

static enum hca_key_kind kind_of(const uint8_t *entry)
{
    if (load_be32(entry + MPT_FLAGS) & FLAG_REGION)
        return load_be32(entry + MPT_PD) & PD_FLAG_FAST ? HCA_KEY_FAST_REGION : HCA_KEY_REGION;
    return load_be32(entry + MPT_QP_FLAGS) & QP_FLAG_TYPE_2 ? HCA_KEY_WINDOW_2 : HCA_KEY_WINDOW_1;
}

/* Returns a defect, or NULL. */
static const char *check_entry(const struct card *card, const uint8_t *entry, bool has_memory)
{
    enum hca_key_kind kind = kind_of(entry);
    uint32_t flags = load_be32(entry + MPT_FLAGS);

    if (!(flags & FLAG_REGION) && !card->firmware.has_windows)
        return "INIT_HCA has not enabled windows";
    if (flags & FLAG_REGION && load_be32(entry + MPT_QP_FLAGS) & QP_FLAG_TYPE_2)
        return "a region that is bound to a QP is not modelled";
    if (has_memory && !(flags & FLAG_LOCAL_READ))
        return "a region without local read access is not modelled";
    if ((kind == HCA_KEY_FAST_REGION || kind == HCA_KEY_WINDOW_2) &&
        ~load_be32(entry + MPT_PD) & PD_FLAGS_INVALIDATION)
        return "a key of this kind must enable both local and remote invalidation";
    if (load_be32(entry + MPT_MTT_FLAGS) & MTT_FLAG_LENGTH_BIT_64 &&
        (load_be64(entry + MPT_START) || load_be64(entry + MPT_LENGTH)))
        return "with bit 64 of its length set, its start and the rest of its length must be 0";
    return unmodelled_find(unmodelled, entry);
}

/* Fills a free key from an entry. Returns false after chassis_diagnose(). */
static bool load_entry(struct card *card, uint32_t index, const uint8_t *entry)
{
    uint32_t flags = load_be32(entry + MPT_FLAGS), pd = load_be32(entry + MPT_PD);
    uint32_t log_page_size = load_be32(entry + MPT_LOG_PAGE_SIZE) & SIZE_MASK;
    uint32_t mtt_flags = load_be32(entry + MPT_MTT_FLAGS);
    uint64_t start = load_be64(entry + MPT_START);
    bool has_memory = flags & FLAG_REGION && (entry[0] & STATE_MASK) != STATE_FREE;
    struct hca_key *key = &card->chassis.shard->hca.keys.entries[index];
    struct mpt *mpt = &card->mpts.entries[index];
    const char *defect = check_entry(card, entry, has_memory);

    if (defect)
        return chassis_diagnose(&card->chassis, "%s", defect);
    if (hca_key_slot(&card->chassis.shard->hca.keys, key_of(entry)) != index)
        return chassis_diagnose(&card->chassis, "its key field, %#x, does not end in its index",
                                load_be32(entry + MPT_KEY));
    if (has_memory && !(flags & FLAG_PHYSICAL) && !check_page_size(card, log_page_size))
        return false;
    *mpt = (struct mpt){
        .pages = {load_be64(entry + MPT_MTT) & ((1ULL << 40) - MTT_SIZE),
                  flags & FLAG_PHYSICAL ? LOG_PAGE_SIZE : log_page_size},
        .mtt_count = load_be32(entry + MPT_MTT_COUNT),
        .physical = flags & FLAG_PHYSICAL,
        .may_be_remote = pd & PD_FLAG_REMOTE,
    };
    *key = (struct hca_key){
        .kind = kind_of(entry),
        .memory = MEMORY_GUEST,
        .access =
            decode_access(flags >> FLAG_ACCESS_SHIFT) | (flags & FLAG_BIND ? HCA_MAY_BIND : 0),
        .key = key_of(entry),
        .pd = pd & WIRE_24_BITS,
        .handle = index,
    };
    if (has_memory)
        place_region(key, mpt, start,
                     mtt_flags & MTT_FLAG_LENGTH_BIT_64 ? UINT64_MAX
                                                        : load_be64(entry + MPT_LENGTH),
                     mtt_flags & MTT_FLAG_FIRST_BYTE ? load_be32(entry + MPT_FIRST_BYTE) & SIZE_MASK
                                                     : start);
    return true;
}

enum status mpt_create(struct card *card, struct command *command)
{
    static const char *const kinds[] = {
        [HCA_KEY_REGION] = "region",
        [HCA_KEY_FAST_REGION] = "region for fast registration",
        [HCA_KEY_WINDOW_1] = "type 1 window",
        [HCA_KEY_WINDOW_2] = "type 2 window",
    };
    uint32_t index = command->modifier;

    if (index >= card->chassis.shard->hca.keys.count)
        return command_refuse(command, STATUS_BAD_INDEX, "MPT %#x is past the %u of INIT_HCA",
                              index, card->chassis.shard->hca.keys.count);
    if (index < 1 << LOG_RESERVED_MPTS)
        return command_refuse(command, STATUS_BAD_RESOURCE, "MPT %#x is among the %u reserved ones",
                              index, 1 << LOG_RESERVED_MPTS);

    const struct hca_key *key = &card->chassis.shard->hca.keys.entries[index];
    uint8_t *entry = entry_in_icm(card, index);

    if (key->kind != HCA_KEY_FREE)
        return command_refuse(command, STATUS_BAD_RESOURCE_STATE, "MPT %#x is already in use",
                              index);
    if (!entry || !load_entry(card, index, command->in))
        return command_refuse(command, entry ? STATUS_BAD_PARAMETER : STATUS_ICM_ERROR,
                              "MPT %#x: %s", index, card->chassis.diagnosis);
    card->mpts.entries[index].is_mappable =
        key->kind == HCA_KEY_REGION && !key->length && !card->mpts.entries[index].physical;
    memcpy(entry, command->in, MPT_SIZE);
    entry[0] = key->valid ? STATE_VALID : STATE_FREE;
    card->chassis.shard->adapter->tables->keys_used =
        MAX(card->chassis.shard->adapter->tables->keys_used, index + 1);
    return command_accept(
        command, "%s%s, key %#x, PD %u, %#" PRIx64 " bytes at %#" PRIx64 ", access%s%s%s%s%s",
        card->mpts.entries[index].physical ? "physical " : "", kinds[key->kind], key->key, key->pd,
        key->length, key->iova, key->access & HCA_LOCAL_WRITE ? " local-write" : " local-read",
        key->access & HCA_REMOTE_READ ? " remote-read" : "",
        key->access & HCA_REMOTE_WRITE ? " remote-write" : "",
        key->access & HCA_REMOTE_ATOMIC ? " atomic" : "",
        key->access & HCA_MAY_BIND ? " bind" : "");
}

enum status mpt_query(struct card *card, struct command *command)
{
    uint32_t index = command->modifier;

    if (index >= card->chassis.shard->hca.keys.count ||
        card->chassis.shard->hca.keys.entries[index].kind == HCA_KEY_FREE)
        return command_refuse(command,
                              index < card->chassis.shard->hca.keys.count
                                  ? STATUS_BAD_RESOURCE_STATE
                                  : STATUS_BAD_INDEX,
                              "the card has no MPT %#x", index);

    const struct hca_key *key = &card->chassis.shard->hca.keys.entries[index];
    const uint8_t *entry = entry_in_icm(card, index);

    if (!entry)
        return command_refuse(command, STATUS_ICM_ERROR, "MPT %#x: %s", index,
                              card->chassis.diagnosis);
    memcpy(command->out, entry, MPT_SIZE);
    command->out[0] = key->valid ? STATE_VALID : STATE_FREE;
    store_be32(command->out + MPT_KEY, key->key >> 8 | key->key << 24);
    store_be64(command->out + MPT_START, key->iova);
    if (!(load_be32(command->out + MPT_MTT_FLAGS) & MTT_FLAG_LENGTH_BIT_64))
        store_be64(command->out + MPT_LENGTH, key->length);
    return command_accept(command, "key %#x", key->key);
}

enum status mpt_destroy(struct card *card, struct command *command)
{
    enum status status = mpt_query(card, command);

    if (status)
        return status;

    struct hca_key *key = &card->chassis.shard->hca.keys.entries[command->modifier];

    if (key->windows)
        return command_refuse(command, STATUS_WINDOWS_BOUND, "%u windows are bound to key %#x",
                              key->windows, key->key);
    hca_key_withdraw(&card->chassis.shard->hca, key);
    key->kind = HCA_KEY_FREE;
    card->mpts.entries[command->modifier].released = true;
    card->mpts.entries[command->modifier].is_mappable = false;
    entry_in_icm(card, command->modifier)[0] = STATE_SOFTWARE;
    return STATUS_OK;
}

static void remap(struct card *card, uint32_t index)
{
    struct hca_key *key = &card->chassis.shard->hca.keys.entries[index];
    const uint8_t *place = card->mpts.entries[index].is_mappable ? entry_in_icm(card, index) : NULL;
    uint8_t entry[MPT_SIZE];

    if (!place || key->windows)
        return;
    memcpy(entry, place, MPT_SIZE);
    hca_key_withdraw(&card->chassis.shard->hca, key);
    if ((entry[0] & STATE_MASK) == STATE_VALID && kind_of(entry) == HCA_KEY_REGION &&
        !load_entry(card, index, entry))
        log_error("MPT %#x, as the driver has edited it in ICM: %s", index,
                  card->chassis.diagnosis);
    card->mpts.entries[index].is_mappable = true;
}

void mpt_follow(struct card *card, uint32_t key)
{
    uint32_t index = hca_key_slot(&card->chassis.shard->hca.keys, key);
    const struct hca_key *known = &card->chassis.shard->hca.keys.entries[index];

    if (!known->valid || known->key != key)
        remap(card, index);
}

void mpt_follow_list(struct card *card, const struct hca_sge *sges, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        mpt_follow(card, sges[i].key);
}

/* To register a region anew, Linux edits its released entry in ICM and marks it valid. */
enum status mpt_synchronise(struct card *card, struct command *command)
{
    unsigned revived = 0;

    for (uint32_t index = 0; index < card->chassis.shard->adapter->tables->keys_used; index++) {
        const uint8_t *place =
            card->mpts.entries[index].released ? entry_in_icm(card, index) : NULL;
        uint8_t entry[MPT_SIZE];

        remap(card, index);
        if (!place)
            continue;
        memcpy(entry, place, MPT_SIZE);
        if ((entry[0] & STATE_MASK) == STATE_VALID && kind_of(entry) == HCA_KEY_REGION &&
            key_of(entry) == card->chassis.shard->hca.keys.entries[index].key)
            revived += load_entry(card, index, entry);
    }
    return command_accept(command, "%u regions are read back from ICM", revived);
}

void *mpt_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                 uint32_t *length, bool writing)
{
    struct card *card = container_of(kind, struct card, chassis.memory_kinds[MEMORY_GUEST]);
    const struct mpt *mpt = &card->mpts.entries[key->handle];

    return mpt->physical ? chassis_span(&card->chassis, position, length, writing)
                         : pages_span(card, &mpt->pages, position, length, writing);
}

bool mpt_copy(struct card *card, const struct hca_sge *sge, uint32_t pd, uint8_t *buffer,
              uint32_t length, bool to_guest)
{
    mpt_follow(card, sge->key);
    return chassis_copy(&card->chassis, &(struct hca_sge){sge->address, length, sge->key}, pd,
                        buffer, to_guest);
}

static bool copy_page_list(struct card *card, const struct mpt *mpt, uint64_t list, uint32_t count)
{
    for (uint64_t offset = 0; offset < (uint64_t)count * MTT_SIZE; offset += MTT_SIZE) {
        const uint8_t *from = dma_at(&card->chassis.function.dma, list + offset, MTT_SIZE, false);
        uint8_t *to = icm_at(card, card->icm.mtts + mpt->pages.mtt + offset, MTT_SIZE);

        if (!from)
            return chassis_diagnose(
                &card->chassis, "the page list at %#" PRIx64 " is not in the guest's memory", list);
        if (!to)
            return false;
        memmove(to, from, MTT_SIZE);
    }
    return true;
}

bool mpt_register_fast(struct card *card, uint32_t pd, const uint8_t *segment)
{
    unsigned access = mpt_segment_access(load_be32(segment));
    uint32_t new_key = load_be32(segment + 4), log_page_size = load_be32(segment + 36);
    uint64_t start = load_be64(segment + 16), length = load_be64(segment + 24);
    uint32_t index = hca_key_slot(&card->chassis.shard->hca.keys, new_key);
    struct hca_key *key = &card->chassis.shard->hca.keys.entries[index];
    struct mpt *mpt = &card->mpts.entries[index];

    if (key->kind != HCA_KEY_FAST_REGION || key->key >> 8 != new_key >> 8 || key->pd != pd ||
        mpt->physical)
        return chassis_diagnose(
            &card->chassis, "key %#x names no region for fast registration in PD %u", new_key, pd);
    if (key->valid || key->windows)
        return chassis_diagnose(&card->chassis, "key %#x is still valid: invalidate it first",
                                key->key);
    if (access & HCA_REMOTE_ACCESS && !mpt->may_be_remote)
        return chassis_diagnose(&card->chassis,
                                "the MPT entry of key %#x does not allow remote access", new_key);
    if (load_be32(segment + 32))
        return chassis_diagnose(&card->chassis, "an offset for the first byte is not modelled");
    if (!check_page_size(card, log_page_size))
        return false;

    uint64_t page_size = 1ULL << log_page_size, offset = start % page_size;
    uint64_t pages = length / page_size + (offset + length % page_size + page_size - 1) / page_size;

    if (pages > mpt->mtt_count)
        return chassis_diagnose(&card->chassis, "key %#x has room for %u pages, not %" PRIu64,
                                new_key, mpt->mtt_count, pages);
    if (!copy_page_list(card, mpt, load_be64(segment + 8), pages))
        return false;
    mpt->pages.log_size = log_page_size;
    key->key = new_key;
    key->access = access;
    place_region(key, mpt, start, length, start);
    return true;
}
