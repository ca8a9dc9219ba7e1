/* The internal subnet administrator: from a request to its answer. */
#include "mad/administrator.h"

#include "base/bytes.h"
#include "wire/fields.h"

#include <stdlib.h>

enum {
    TAKES_CAPABILITY_MASKS = 1 << 13,
    HAS_MULTICAST = 1 << 9,
    HAS_OPTIONAL_RECORDS = 1 << 8,
    HAS_FULL_SENDERS = 1 << 12, /* in the second mask */
    LONGEST_LIFETIME = 63,
    SEGMENT_RETRIES = 3,
};

static size_t stride_of(const struct sa_kind *kind)
{
    return ALIGN_UP((size_t)kind->size, 8);
}

void sa_add(struct sa_request *request, const uint8_t *record)
{
    uint8_t padded[SA_MAX_RECORD_SIZE] = {0};

    memcpy(padded, record, request->kind->size);
    request->is_out_of_room |=
        !mad_message_append(&request->answer, padded, stride_of(request->kind));
    request->count++;
}

static bool have_same_bits(const uint8_t *a, const uint8_t *b, unsigned first, unsigned count)
{
    for (unsigned step; count; first += step, count -= step) {
        step = MIN(count, 32);
        if (wire_get_bits(a, first, step) != wire_get_bits(b, first, step))
            return false;
    }
    return true;
}

void sa_offer(struct sa_request *request, const uint8_t *record)
{
    const uint16_t *widths = request->kind->widths;

    for (unsigned i = 0, first = 0; widths[i]; first += widths[i++])
        if (sa_gives(request, i) && !have_same_bits(record, request->given, first, widths[i]))
            return;
    sa_add(request, record);
}

/* A number that grows with the value; 0 if there is no such code. */
static unsigned rank_of(enum sa_measure measure, unsigned code)
{
    static const uint16_t gbps[] = {0,  0,   2,   10, 30,  5,   20,  40, 60, 80,  120, 14,
                                    56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600};

    if (measure == SA_RATE)
        return code < ARRAY_SIZE(gbps) ? gbps[code] : 0;
    if (measure == SA_MTU)
        return code <= wire_mtu_code(4096) ? code : 0;
    return code + 1;
}

bool sa_satisfies(const struct sa_request *request, struct sa_wish wish, uint8_t value)
{
    unsigned ours = rank_of(wish.measure, value), theirs = rank_of(wish.measure, wish.value);

    if (!sa_gives(request, wish.component))
        return true;
    switch (sa_gives(request, wish.component - 1) ? wish.selector : WIRE_SA_EXACTLY) {
    case WIRE_SA_GREATER:
        return ours > theirs;
    case WIRE_SA_LESS:
        return ours < theirs;
    case WIRE_SA_EXACTLY:
        return ours == theirs;
    default:
        return true;
    }
}

/* A path can be slower than its links, but not faster. Its lifetime may be anything. */
int sa_choose(const struct sa_request *request, struct sa_wish wish, uint8_t best)
{
    int chosen = -ERANGE, nearest = INT32_MAX, best_rank = (int)rank_of(wish.measure, best);

    for (int code = 0; code <= LONGEST_LIFETIME; code++) {
        int rank = (int)rank_of(wish.measure, code);

        if (rank && (rank <= best_rank || wish.measure == SA_LIFETIME) &&
            abs(rank - best_rank) < nearest && sa_satisfies(request, wish, code)) {
            chosen = code;
            nearest = abs(rank - best_rank);
        }
    }
    return chosen;
}

static uint16_t describe_class(struct sa_request *request)
{
    uint8_t record[WIRE_CLASS_PORT_INFO_SIZE];

    wire_class_port_info_encode(WIRE_SA_VERSION,
                                HAS_OPTIONAL_RECORDS | HAS_MULTICAST | TAKES_CAPABILITY_MASKS,
                                HAS_FULL_SENDERS, record);
    sa_add(request, record);
    return WIRE_MAD_OK;
}

static const struct sa_kind *find_kind(uint16_t attribute)
{
    static const struct sa_kind kinds[] = {
        {WIRE_CLASS_PORT_INFO, WIRE_CLASS_PORT_INFO_SIZE, NULL, describe_class},
        {WIRE_SA_PATH, WIRE_PATH_RECORD_SIZE, NULL, sa_list_paths},
        {WIRE_SA_MEMBER, WIRE_MEMBER_RECORD_SIZE, NULL, sa_list_members},
    };

    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
        if (kinds[i].attribute == attribute)
            return &kinds[i];
    return sa_plain_kind(attribute);
}

static uint16_t execute(struct sa_request *request)
{
    uint8_t method = request->header.method;
    bool changes = method == WIRE_MAD_SET || method == WIRE_MAD_DELETE;

    if (request->header.class_version != WIRE_SA_VERSION)
        return WIRE_MAD_BAD_VERSION;
    if (!changes && method != WIRE_MAD_GET && method != WIRE_MAD_GET_TABLE)
        return WIRE_MAD_BAD_METHOD;
    if (!request->kind || (changes && request->kind->attribute != WIRE_SA_MEMBER))
        return WIRE_MAD_BAD_ATTRIBUTE;
    if (changes)
        return method == WIRE_MAD_SET ? sa_join(request) : sa_leave(request);

    uint16_t status = request->kind->list ? request->kind->list(request) : WIRE_MAD_OK;

    if (status || request->is_out_of_room)
        return status ?: WIRE_SA_NO_RESOURCES;
    if (method == WIRE_MAD_GET && request->count != 1)
        return request->count ? WIRE_SA_TOO_MANY_RECORDS : WIRE_SA_NO_RECORDS;
    return WIRE_MAD_OK;
}

struct mad_message *administrator_answer(struct agent_call *call, const uint8_t mad[WIRE_MAD_SIZE])
{
    struct sa_request request = {
        .call = call,
        .header = wire_mad_header_decode(mad),
        .components = load_be64(mad + WIRE_SA_COMPONENTS_AT),
        .is_trusted = load_be64(mad + WIRE_SA_KEY_AT),
        .given = mad + WIRE_SA_DATA_AT,
        .answer = mad_message_create(WIRE_SA_DATA_AT),
    };

    if (!request.answer)
        return NULL;
    request.kind = find_kind(request.header.attribute);
    call->subnet->manager_activity++;

    uint16_t status = execute(&request);
    struct mad_message *answer = request.answer;

    /* A refusal gives the request back, as OpenSM's does. */
    if (status) {
        answer->size = WIRE_MAD_SIZE;
        memcpy(answer->bytes + WIRE_SA_DATA_AT, request.given, WIRE_MAD_SIZE - WIRE_SA_DATA_AT);
    } else if (request.count) {
        store_be16(answer->bytes + WIRE_SA_STRIDE_AT, stride_of(request.kind) / 8);
    }
    memcpy(answer->bytes, mad, WIRE_MAD_HEADER_SIZE);
    wire_mad_answer(answer->bytes, status);
    store_be64(answer->bytes + WIRE_SA_COMPONENTS_AT, request.components);
    if (!status && request.header.method == WIRE_MAD_GET_TABLE) {
        wire_rmpp_encode(&(struct wire_rmpp){.flags = WIRE_RMPP_ACTIVE}, answer->bytes);
        answer->retries = SEGMENT_RETRIES;
    }
    return answer;
}
