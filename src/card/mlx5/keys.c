#include "card/mlx5/keys.h"

#include <stdlib.h>

/* Lists take memory only when they are filled, and all together no more than this. */
#define MAX_LIST_BYTES (1ULL << 30)

enum { UNITS_PER_BLOCK = MLX5_BLOCK / MLX5_UNIT, PAGE_FLAGS = 7 };

static struct hca_key *entry_at(const struct cx5 *card, uint32_t index)
{
    return &card->chassis.shard->hca.keys.entries[index];
}

struct hca_key *cx5_key_entry(const struct cx5_key *key)
{
    return entry_at(key->object.card, key->object.number);
}

static void note_use(struct cx5 *card, uint32_t index)
{
    struct tables *tables = card->chassis.shard->adapter->tables;

    tables->keys_used = MAX(tables->keys_used, index + 1);
}

void cx5_open_keys(struct cx5 *card)
{
    card->chassis.shard->hca.keys.count = 1 << CX5_LOG_MAX_KEYS;
    note_use(card, CX5_ENTRY_KEY >> 8);
}

/* A driver could name this key too, but would only read what it has written itself. */
void cx5_expose_entry(struct cx5 *card, const uint8_t *entry, size_t size, uint32_t pd)
{
    *entry_at(card, CX5_ENTRY_KEY >> 8) = (struct hca_key){
        .valid = true,
        .kind = HCA_KEY_REGION,
        .key = CX5_ENTRY_KEY,
        .pd = pd,
        .length = size,
        .base = (uintptr_t)memcpy(card->entry_bytes, entry, size),
    };
}

const char *cx5_check_key_context(const struct cx5 *card, const uint8_t *context)
{
    if (!cx5_find(card, CX5_PD, fw_get(context, FW_KEY_PD)))
        return "its PD is not allocated";
    if (fw_get(context, FW_KEY_IS_FREE))
        return NULL;
    if (fw_get(context, FW_KEY_MODE) == FW_PAGES &&
        fw_get(context, FW_KEY_LOG_PAGE_SIZE) < FW_LOG_PAGE)
        return "its pages are smaller than 4 KiB";
    return fw_get(context, FW_KEY_MAY_READ_LOCALLY)
               ? NULL
               : "a key without local read access is not modelled";
}

bool cx5_key_make_list(struct cx5_key *key)
{
    uint64_t *total = &key->object.card->list_bytes, size = (uint64_t)key->units * MLX5_UNIT;

    if (!key->list && size <= MAX_LIST_BYTES - *total && (key->list = calloc(1, size)))
        *total += size;
    return key->list;
}

void cx5_key_apply(struct cx5_key *key)
{
    const uint8_t *context = key->object.context;
    uint64_t start = fw_get(context, FW_KEY_START), qpn = fw_get(context, FW_KEY_QPN);
    uint64_t page_size = 1ULL << fw_get(context, FW_KEY_LOG_PAGE_SIZE);
    enum fw_key_mode mode = fw_get(context, FW_KEY_MODE);

    *cx5_key_entry(key) = (struct hca_key){
        .valid = !fw_get(context, FW_KEY_IS_FREE),
        .kind = qpn != WIRE_24_BITS                     ? HCA_KEY_WINDOW_2
                : fw_get(context, FW_KEY_PEER_MAY_FREE) ? HCA_KEY_FAST_REGION
                                                        : HCA_KEY_REGION,
        .memory = MEMORY_GUEST,
        .access = fw_key_access(context),
        .key = key->object.number << 8 | fw_get(context, FW_KEY_TAG),
        .pd = fw_get(context, FW_KEY_PD),
        .handle = key->object.number,
        .qpn = qpn,
        .region = UINT32_MAX, /* a window finds its region at each access */
        .iova = start,
        .length = fw_get(context, FW_KEY_IS_ENDLESS) ? UINT64_MAX - start
                                                     : fw_get(context, FW_KEY_LENGTH),
        .base = mode == FW_BUS_ADDRESSES ? start
                : mode == FW_PAGES       ? start % page_size
                                         : 0,
    };
}

static void end(struct cx5_object *object)
{
    struct cx5_key *key = (struct cx5_key *)object;

    cx5_key_entry(key)->valid = false;
    cx5_key_entry(key)->kind = HCA_KEY_FREE;
    if (key->list)
        object->card->list_bytes -= (uint64_t)key->units * MLX5_UNIT;
    free(key->list);
}

static void report(const struct cx5_object *object, uint8_t *context)
{
    fw_put(context, FW_KEY_IS_FREE, !cx5_key_entry((const struct cx5_key *)object)->valid);
}

bool cx5_create_key(struct fw_command *command)
{
    enum { ROOM = FW_FIELD(0x1a0, 32) };
    static const struct cx5_class class = {sizeof(struct cx5_key), FW_CONTEXT_AT, FW_CONTEXT_SIZE,
                                           end, report};
    static const struct fw_unmodelled unmodelled[] = {
        FW_UNMODELLED(0x60, 1, "paging on demand"),
        FW_UNMODELLED(0x61, 1, "a key for user memory"),
        FW_UNMODELLED(0x83, 3, "a key for the card's own memory"),
        FW_UNMODELLED(0x9a, 2, "address translation by the bus (ATS)"),
        FW_UNMODELLED(0xe1, 1, "a key with signatures"),
        {0},
    };
    const uint8_t *context = command->in + FW_CONTEXT_AT;
    uint64_t room = ALIGN_UP(fw_get(context, ROOM), UNITS_PER_BLOCK);
    uint32_t given = fw_get(command->in, FW_KEY_UNITS_GIVEN), mode = fw_get(context, FW_KEY_MODE);

    if (mode > FW_PIECES)
        return fw_check(command, "an indirect key with pieces of one size is not modelled");
    if (room >
            (mode == FW_PIECES ? 1 << CX5_LOG_MAX_INDIRECT_PIECES : MAX_LIST_BYTES / MLX5_UNIT) ||
        given > room)
        return fw_refuse(command, FW_EXCEEDS_LIMIT, "its list is too long");
    if (!fw_check(command, fw_find_unmodelled(unmodelled, command->in)) ||
        !fw_check(command, cx5_check_key_context(command->device, context)) ||
        !fw_check_list(command, FW_LIST_AT, given, MLX5_UNIT))
        return false;

    struct cx5_key *key = cx5_new(command, CX5_KEY, &class);

    if (!key)
        return false;
    key->units = room;
    note_use(command->device, key->object.number);
    if (given && !cx5_key_make_list(key))
        return cx5_give_up(command, &key->object);
    if (given)
        memcpy(key->list, command->in + FW_LIST_AT, (size_t)given * MLX5_UNIT);
    cx5_key_apply(key);

    const struct hca_key *entry = cx5_key_entry(key);

    if (!entry->valid)
        return fw_accept(command, ", free");
    return fw_accept(command, ", key %#x, PD %#x, %" PRIu64 " bytes at %#" PRIx64, entry->key,
                     entry->pd, entry->length, entry->iova);
}

static uint8_t *past_list(const struct cx5_key *key)
{
    cx5_diagnose(key->object.card, "the list of key %#x ends before its length does",
                 cx5_key_entry(key)->key);
    return NULL;
}

static uint8_t *locate_in_pages(const struct cx5_key *key, uint64_t position, uint32_t *length,
                                bool writing)
{
    uint64_t page_size = 1ULL << fw_get(key->object.context, FW_KEY_LOG_PAGE_SIZE);
    uint64_t page = position / page_size, offset = position % page_size;

    if (!key->list || page >= key->units * (MLX5_UNIT / sizeof(page)))
        return past_list(key);
    *length = MIN(*length, page_size - offset);
    return chassis_span(&key->object.card->chassis,
                        (load_be64(key->list + page * sizeof(page)) & ~(uint64_t)PAGE_FLAGS) +
                            offset,
                        length, writing);
}

static uint8_t *locate(struct cx5 *card, const struct hca_key *entry, uint64_t position,
                       uint32_t *length, bool writing, unsigned depth);

/* The piece's own key must allow the access, as a local one. */
static uint8_t *locate_in_pieces(const struct cx5_key *key, uint64_t position, uint32_t *length,
                                 bool writing, unsigned depth)
{
    struct cx5 *card = key->object.card;
    struct hca_diagnosis why;
    char text[128] = "keys nest too deeply";

    for (uint32_t i = 0; key->list && i < key->units; i++) {
        struct mlx5_piece piece = mlx5_pointer_decode(key->list + (size_t)i * MLX5_UNIT);

        if (position >= piece.length) {
            position -= piece.length;
            continue;
        }
        *length = MIN(*length, piece.length - position);

        struct hca_key_use use = {.key = piece.key,
                                  .pd = cx5_key_entry(key)->pd,
                                  .right = writing ? HCA_LOCAL_WRITE : 0,
                                  .address = piece.address + position,
                                  .length = *length};
        const struct hca_key *inner = hca_key_check(&card->chassis.shard->hca.keys, &use, &why);

        if (inner && inner->memory == MEMORY_GUEST && depth < CX5_MAX_KEY_DEPTH)
            return locate(card, inner, hca_key_position(inner, use.address), length, writing,
                          depth + 1);
        cx5_diagnose(card, "piece %u of key %#x: %s", i, cx5_key_entry(key)->key,
                     inner ? text : hca_explain(&why, text, sizeof(text)));
        return NULL;
    }
    return past_list(key);
}

static uint8_t *locate(struct cx5 *card, const struct hca_key *entry, uint64_t position,
                       uint32_t *length, bool writing, unsigned depth)
{
    const struct cx5_key *key = cx5_find(card, CX5_KEY, entry->handle);

    switch (fw_get(key->object.context, FW_KEY_MODE)) {
    case FW_PAGES:
        return locate_in_pages(key, position, length, writing);
    case FW_PIECES:
        return locate_in_pieces(key, position, length, writing, depth);
    default:
        return chassis_span(&card->chassis, position, length, writing);
    }
}

void *cx5_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                 uint32_t *length, bool writing)
{
    struct cx5 *card = container_of(kind, struct cx5, chassis.memory_kinds[MEMORY_GUEST]);
    uint8_t *bytes = locate(card, key, position, length, writing, 0);

    return bytes && writing ? cx5_diverted(card, bytes, *length) : bytes;
}
