/* ibv_modify_cq: an armed CQ's event waits for a count of completions, or for a time. */
#include "verbs/channel.h"

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    struct cq *cq = container_of(service, struct cq, moderation.timer);

    if (cq->moderation.waiting && now < cq->moderation.due)
        return cq->moderation.due;
    moderation_end_wait(cq);
    return TIME_NEVER;
}

bool moderation_holds_event(struct cq *cq)
{
    struct moderation *moderation = &cq->moderation;

    if (++moderation->waiting >= moderation->count) {
        moderation->waiting = 0; /* its timer leaves by itself, as the shard may be walking them */
        return false;
    }
    if (moderation->waiting == 1) {
        moderation->due = clock_now() + moderation->period * MICROSECOND;
        if (!moderation->timer.advance)
            shard_add_service(cq->shard, &moderation->timer);
        moderation->timer.advance = advance;
        /* The shard may be past its services in this turn. */
        link_retry_at(&cq->shard->owner, moderation->due);
    }
    return true;
}

void moderation_forget(struct cq *cq)
{
    if (cq->moderation.timer.advance)
        list_remove(&cq->moderation.timer.node);
    cq->moderation.timer.advance = NULL;
    cq->moderation.waiting = 0;
}

void moderation_end_wait(struct cq *cq)
{
    bool is_waiting = cq->moderation.waiting;

    moderation_forget(cq);
    if (is_waiting)
        channel_post_event(cq);
}

int moderation_modify(struct ibv_cq *ibv_cq, struct ibv_modify_cq_attr *attr)
{
    struct cq *cq = cq_of(ibv_cq);
    int error = profile_require(FEATURE_MODERATION, "CQ moderation") ?: cq_check(ibv_cq);

    if (!error && attr->attr_mask != IBV_CQ_ATTR_MODERATE)
        error =
            refuse(EINVAL, "attr_mask %#x of a CQ is not IBV_CQ_ATTR_MODERATE", attr->attr_mask);
    if (error || (error = verb_enter(&cq->shard)))
        return verb_result(error);
    moderation_end_wait(cq);
    cq->moderation.period = attr->moderate.cq_period;
    cq->moderation.count = attr->moderate.cq_period ? attr->moderate.cq_count : 0;
    return verb_leave(cq->shard, 0);
}
