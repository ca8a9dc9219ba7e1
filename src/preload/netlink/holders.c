#include "preload/netlink/holders.h"

#include "adapter/adapter.h"
#include "base/descriptor.h"
#include "base/segment.h"

#include <stdlib.h>

const struct hca_qp_shared *holder_qp(const struct holder *holder, uint32_t place)
{
    const struct hca_qp_shared *qp = &holder->tables->qps[place];

    return qp->qpn && place_of_number(holder->tables, qp->qpn) == (int)place ? qp : NULL;
}

const struct hca_key *holder_region(const struct holder *holder, uint32_t place)
{
    const struct hca_key *key = &holder->tables->keys[place];

    return key->kind == HCA_KEY_REGION || key->kind == HCA_KEY_FAST_REGION ? key : NULL;
}

static int compare_pds(const void *a, const void *b)
{
    uint32_t left = ((const struct held_pd *)a)->number,
             right = ((const struct held_pd *)b)->number;

    return (left > right) - (left < right);
}

struct held_pd *holder_pd(const struct holder *holder, uint32_t number)
{
    return bsearch(&(struct held_pd){.number = number}, holder->pds, holder->pd_count,
                   sizeof(*holder->pds), compare_pds);
}

static void find_pds(struct holder *holder)
{
    for (uint32_t place = 0; place < holder->object_count; place++) {
        const struct listed_object *object = &holder->tables->objects[place];

        if (object->kind == LISTED_PD)
            holder->pds[holder->pd_count++] =
                (struct held_pd){.number = object->number, .place = place, .port = object->port};
    }
    qsort(holder->pds, holder->pd_count, sizeof(*holder->pds), compare_pds);
}

static void use_pd(struct holder *holder, uint32_t number)
{
    struct held_pd *pd = holder_pd(holder, number);

    if (pd)
        pd->users++;
}

static void use_queue(struct holder *holder, uint32_t number)
{
    if (number - 1 < holder->queue_count)
        holder->queue_users[number - 1]++;
}

static void count_users(struct holder *holder)
{
    for (uint32_t place = 0; place < holder->qp_count; place++) {
        const struct hca_qp_shared *qp = holder_qp(holder, place);

        if (!qp)
            continue;
        use_pd(holder, qp->pd);
        use_queue(holder, qp->gauges.send_cq);
        use_queue(holder, qp->gauges.receive_cq);
        use_queue(holder, qp->gauges.srq);
    }
    for (uint32_t place = 0; place < holder->key_count; place++)
        if (holder->tables->keys[place].kind != HCA_KEY_FREE)
            use_pd(holder, holder->tables->keys[place].pd);
    for (uint32_t place = 0; place < holder->queue_count; place++)
        if (holder->tables->queues[place].kind == QUEUE_SRQ)
            use_pd(holder, holder->tables->queues[place].pd);
}

static uint32_t at_most(uint32_t count, uint32_t limit)
{
    return MIN(count, limit);
}

static int visit_tables(const struct tables *tables, int member, pid_t process,
                        int (*visit)(const struct holder *holder, void *argument), void *argument)
{
    struct holder holder = {
        .tables = tables,
        .process = process,
        .member = member,
        .qp_count = at_most(tables->blocks_used, TABLES_MAX_BLOCKS) * FABRIC_BLOCK_SIZE,
        .key_count = at_most(tables->keys_used, TABLES_MAX_KEYS),
        .queue_count = at_most(tables->queues_used, TABLES_MAX_QUEUES),
        .object_count = at_most(tables->objects_used, TABLES_MAX_OBJECTS),
    };
    int error = -ENOMEM;

    holder.pds = calloc(holder.object_count + 1, sizeof(*holder.pds));
    holder.queue_users = calloc(holder.queue_count + 1, sizeof(*holder.queue_users));
    if (holder.pds && holder.queue_users) {
        find_pds(&holder);
        count_users(&holder);
        error = visit(&holder, argument);
    }
    free(holder.pds);
    free(holder.queue_users);
    return error;
}

/* NULL for a further shard, and for a process that is hidden from this one or has just ended. */
static struct tables *map_tables(const struct fabric *fabric, int member, pid_t process)
{
    unsigned shard = 0;
    int number = fabric_find_tables(fabric, member, &shard);
    int fd = number < 0 || shard || !process ? -1 : segment_open_of(process, number);
    struct tables *tables = fd < 0 ? NULL : segment_map(fd, sizeof(*tables));

    descriptor_close(fd);
    return tables;
}

int holders_visit(struct shard *shard, int (*visit)(const struct holder *holder, void *argument),
                  void *argument)
{
    const struct fabric *fabric = &shard->adapter->fabric;
    pid_t process = getpid();
    int error =
        visit_tables(shard->adapter->tables, shard->member.number, process, visit, argument);

    for (int member = -1; !error && (member = fabric_next_member(fabric, member, &process)) >= 0;) {
        struct tables *tables = residence_has_member(&fabric->residence, member)
                                    ? map_tables(fabric, member, process)
                                    : NULL;

        if (tables && !tables->is_card)
            error = visit_tables(tables, member, process, visit, argument);
        segment_unmap(tables, sizeof(*tables));
    }
    return error;
}
