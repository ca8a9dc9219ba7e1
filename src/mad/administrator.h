/* What the parts of the internal subnet administrator share: chapter 15 of the specification. */
#pragma once

#include "mad/agents.h"

#define SA_MAX_RECORD_SIZE 176

/* A request, and the answer so far. */
struct sa_request {
    struct agent_call *call;
    struct wire_mad_header header;
    uint64_t components;
    bool is_trusted; /* it shows an SM_Key. Any will do, since a fabric's processes trust each other
                      */
    const uint8_t *given;

    const struct sa_kind *kind;
    struct mad_message *answer;
    unsigned count;
    bool is_out_of_room;
};

struct sa_kind {
    uint16_t attribute, size;
    /* The bits of each component in turn, ending with 0. For sa_offer(). */
    const uint16_t *widths;
    /* Adds the records that are asked for, and returns a status. NULL if there never are any. */
    uint16_t (*list)(struct sa_request *request);
};

static inline bool sa_gives(const struct sa_request *request, unsigned component)
{
    return request->components >> component & 1;
}

/* administrator.c */

void sa_add(struct sa_request *request, const uint8_t *record);

/* Adds a record if it has the values of all the components that are given. */
void sa_offer(struct sa_request *request, const uint8_t *record);

/* The ends whose records the administrator gives. */
static inline bool sa_knows_end(const struct subnet *subnet, unsigned end)
{
    return subnet_end_is_up(subnet, end) && subnet_end(subnet, end)->lid;
}

enum sa_measure { SA_MTU, SA_RATE, SA_LIFETIME };

/* What a request asks of an MTU, rate or lifetime. Its selector is the component before it. */
struct sa_wish {
    enum sa_measure measure;
    unsigned component;
    uint8_t selector, value;
};

bool sa_satisfies(const struct sa_request *request, struct sa_wish wish, uint8_t value);

/* The value that is nearest to `best` and satisfies the wish; or -ERANGE. */
int sa_choose(const struct sa_request *request, struct sa_wish wish, uint8_t best);

/* sa_records.c: NULL for any other attribute. */
const struct sa_kind *sa_plain_kind(uint16_t attribute);

/* sa_paths.c */
uint16_t sa_list_paths(struct sa_request *request);

/* sa_groups.c */
uint16_t sa_list_members(struct sa_request *request);
uint16_t sa_join(struct sa_request *request);
uint16_t sa_leave(struct sa_request *request);

/* Fills `group` and returns true if there is one with this MGID. */
bool sa_find_group(const struct subnet *subnet, const struct wire_gid *mgid,
                   struct wire_member_record *group);
