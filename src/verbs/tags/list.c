/* The list of tags of an SRQ, and ibv_post_srq_ops. */
#include "verbs/channel.h"
#include "verbs/tags/inside.h"

#include <stdlib.h>

#define NEEDED_MASK (IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM)

enum { GENERATION_SHIFT = 16, INDEX_MASK = (1 << GENERATION_SHIFT) - 1 };

_Static_assert(LIMIT_TAGS <= INDEX_MASK + 1, "a handle has room for the index");

void tag_matching_describe(struct ibv_device_attr_ex *attr)
{
    if (profile_has(FEATURE_TAG_MATCHING))
        attr->tm_caps = (struct ibv_tm_caps){.max_rndv_hdr_size = HCA_MATCHED_BYTES,
                                             .max_num_tags = LIMIT_TAGS,
                                             .flags = IBV_TM_CAP_RC,
                                             .max_ops = LIMIT_WRS,
                                             .max_sge = 1};
}

int tag_matching_check_request(const struct ibv_srq_init_attr_ex *init)
{
    const struct ibv_tm_cap *cap = &init->tm_cap;

    if (profile_require(FEATURE_TAG_MATCHING, "tag matching"))
        return -EOPNOTSUPP;
    if ((NEEDED_MASK & ~init->comp_mask) || cap->max_num_tags - 1 >= LIMIT_TAGS ||
        cap->max_ops - 1 >= LIMIT_WRS)
        return refuse(EINVAL,
                      "an SRQ that matches needs a CQ, 1 to %d tags, and 1 to %d operations",
                      LIMIT_TAGS, LIMIT_WRS);
    return cq_check_usable(init->cq, init->pd->context);
}

static void free_list(struct tag_list *list)
{
    buffer_free(&list->buffers.buffer);
    buffer_free(&list->operations.buffer);
    buffer_free(&list->matches.buffer);
    free(list);
}

/* --strict does not follow these slots, and must find its notes on them empty. */
static int start_queue(struct tag_list *list, struct receive_queue *queue, struct ibv_pd *pd,
                       uint32_t depth)
{
    int error = receive_queue_init(queue, pd, BUFFER_OF_SRQ, depth, 1);

    if (!error && is_tracking())
        memset(queue->buffer.bytes, 0, (size_t)depth * queue->stride);
    queue->is_observed = false;
    queue->posted_gauge = &list->unwatched;
    return error;
}

int tag_matching_start(struct srq *srq, const struct ibv_srq_init_attr_ex *init)
{
    uint32_t count = init->tm_cap.max_num_tags;
    struct tag_list *list = calloc(1, sizeof(*list) + count * sizeof(struct tag));

    if (!list)
        return -ENOMEM;
    if (start_queue(list, &list->buffers, init->pd, count) ||
        start_queue(list, &list->matches, init->pd, count) ||
        start_queue(list, &list->operations, init->pd, init->tm_cap.max_ops)) {
        free_list(list);
        return -ENOMEM;
    }
    list_init(&list->tags);
    for (uint32_t index = 0; index < count; index++)
        list_init(&list->entries[index].node);
    list->cq = cq_of(init->cq);
    list->cq->users++;
    srq->tags = list;
    shard_enter_all(srq->shard);
    adapter_unite(srq->shard->adapter);
    return verb_leave(srq->shard, 0);
}

void tag_matching_stop(struct srq *srq)
{
    struct tag_list *list = srq->tags;

    if (!srq->shard->is_inherited) {
        shard_enter_all(srq->shard);
        cq_purge_srq(list->cq, &list->operations);
        shard_leave(srq->shard);
    }
    list->cq->users--;
    free_list(list);
}

const struct hca_receive *tag_slot_take(struct receive_queue *queue, uint64_t id,
                                        struct ibv_sge *sges, int count)
{
    struct ibv_recv_wr *wr = &(struct ibv_recv_wr){.wr_id = id, .sg_list = sges, .num_sge = count};

    return receive_queue_post(queue, &wr) ? NULL : receive_queue_claim(queue);
}

const struct hca_receive *tag_list_match(struct tag_list *list, uint64_t value)
{
    list_for_each (node, &list->tags) {
        struct tag *tag = container_of(node, struct tag, node);

        if (tag->is_pending)
            break;
        if ((value & tag->mask) == tag->value) {
            list_remove(node);
            return &receive_slot_at(&list->buffers, tag - list->entries)->receive;
        }
    }
    return NULL;
}

static int add(struct tag_list *list, struct ibv_ops_wr *wr)
{
    if ((unsigned)wr->tm.add.num_sge > list->buffers.max_sges)
        return refuse(EINVAL, "a tagged buffer has one SGE at most");

    const struct hca_receive *buffer = tag_slot_take(&list->buffers, wr->tm.add.recv_wr_id,
                                                     wr->tm.add.sg_list, wr->tm.add.num_sge);

    if (!buffer)
        return -ENOMEM;

    struct tag *tag = &list->entries[buffer->index];

    tag->value = wr->tm.add.tag & wr->tm.add.mask;
    tag->mask = wr->tm.add.mask;
    tag->is_pending = true;
    list_append(&list->tags, &tag->node);
    wr->tm.handle = (uint32_t)++tag->generation << GENERATION_SHIFT | buffer->index;
    return 0;
}

static enum ibv_wc_status delete_tag(struct tag_list *list, uint32_t handle)
{
    struct tag *tag = &list->entries[handle & INDEX_MASK];

    if (!list_is_linked(&tag->node) || tag->generation != handle >> GENERATION_SHIFT)
        return IBV_WC_TM_ERR;
    list_remove(&tag->node);
    receive_queue_release(&list->buffers, handle & INDEX_MASK);
    return IBV_WC_SUCCESS;
}

/* A message that the program has yet to see may be the one that a new tag is for. */
static void release_pending(struct tag_list *list)
{
    for (struct list *node = list->tags.previous;
         node != &list->tags && container_of(node, struct tag, node)->is_pending;
         node = node->previous)
        container_of(node, struct tag, node)->is_pending = false;
}

static void complete(struct tag_list *list, const struct ibv_ops_wr *wr, uint32_t slot,
                     enum ibv_wc_status status)
{
    static const enum ibv_wc_opcode opcodes[] = {[IBV_WR_TAG_ADD] = IBV_WC_TM_ADD,
                                                 [IBV_WR_TAG_DEL] = IBV_WC_TM_DEL,
                                                 [IBV_WR_TAG_SYNC] = IBV_WC_TM_SYNC};
    struct cq_entry *entry = cq_add(list->cq);

    if (!entry) {
        receive_queue_release(&list->operations, slot);
        return;
    }
    entry->wc = (struct ibv_wc){
        .wr_id = wr->wr_id,
        .status = status,
        .opcode = opcodes[wr->opcode],
        .wc_flags = list->reported == list->unexpected ? 0 : IBV_WC_TM_SYNC_REQ,
    };
    entry->receives = &list->operations;
    entry->index = slot;
    if (hca_completion_fires(&(struct hca_completion){.status = !!status}, list->cq->arming))
        channel_notify(list->cq);
}

static int execute(struct tag_list *list, struct ibv_ops_wr *wr)
{
    if (wr->opcode > IBV_WR_TAG_SYNC || (wr->flags & ~(IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC)) ||
        (wr->opcode == IBV_WR_TAG_DEL && (wr->tm.handle & INDEX_MASK) >= list->buffers.depth))
        return refuse(EINVAL, "an operation on tags has an unknown opcode, flag or handle");

    const struct hca_receive *slot = tag_slot_take(&list->operations, wr->wr_id, NULL, 0);

    if (!slot)
        return -ENOMEM;

    int error = wr->opcode == IBV_WR_TAG_ADD ? add(list, wr) : 0;
    enum ibv_wc_status status =
        wr->opcode == IBV_WR_TAG_DEL ? delete_tag(list, wr->tm.handle) : IBV_WC_SUCCESS;

    if (!error && (wr->flags & IBV_OPS_TM_SYNC))
        list->reported = wr->tm.unexpected_cnt;
    if (list->reported == list->unexpected)
        release_pending(list);
    if (!error && (wr->flags & IBV_OPS_SIGNALED))
        complete(list, wr, slot->index, status);
    else
        receive_queue_release(&list->operations, slot->index);
    return error;
}

/* Leaves `*wr` at the first that was not carried out. */
static int execute_all(struct tag_list *list, struct ibv_ops_wr **wr)
{
    int error = 0;

    while (*wr && !(error = execute(list, *wr)))
        *wr = (*wr)->next;
    return error;
}

static int post_operations(struct ibv_srq *ibv_srq, struct ibv_ops_wr *wr,
                           struct ibv_ops_wr **bad_wr)
{
    struct srq *srq = srq_of(ibv_srq);
    int error = srq->tags ? verb_enter(&srq->shard) : refuse(EINVAL, "the SRQ matches no tags");

    if (!error)
        error = verb_leave(srq->shard, execute_all(srq->tags, &wr));
    if (error && bad_wr)
        *bad_wr = wr;
    return verb_result(error);
}

void tag_matching_install_ops(struct verbs_context *verbs)
{
    verbs->post_srq_ops = post_operations;
}
