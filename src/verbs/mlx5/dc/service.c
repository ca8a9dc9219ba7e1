/* When a DC QP does the work that its callbacks may not: after a post, and beside the timers. */
#include "verbs/mlx5/dc/dc.h"

void dc_wake(struct dc *dc)
{
    link_retry_at(&dc->qp->shard->owner, 0);
}

uint64_t dc_run(struct dc *dc, uint64_t now)
{
    uint64_t deadline = TIME_NEVER;

    if (dc->is_running)
        return now;
    dc->is_running = true;
    for (unsigned i = 0; i < dc->notice_count; i++)
        (dc->is_target ? target_hear : initiator_hear)(dc, &dc->notices[i]);
    dc->notice_count = 0;
    if (!dc->is_target)
        deadline = initiator_run(dc, now);
    else if (dc_state(dc) == HCA_ERR)
        target_close(dc);
    dc->is_running = false;
    return deadline;
}

static uint64_t advance(struct shard_service *service, uint64_t now)
{
    return dc_run(container_of(service, struct dc, service), now);
}

static void exiting(struct shard_service *service)
{
    advance(service, clock_now());
}

static void posted(struct shard_qp *engine)
{
    const struct adapter_face *face = shard_of_qp(engine)->adapter->config.face;

    if (face->posted)
        face->posted(engine);
    if (engine->hca.face != &notices_face)
        return;

    struct qp *qp = container_of(engine, struct qp, engine);

    if (dc_run(qp->dc, clock_now()) != TIME_NEVER)
        dc_wake(qp->dc);
}

void dc_start_service(struct dc *dc)
{
    dc->service = (struct shard_service){.advance = advance, .exiting = exiting};
    shard_add_service(dc->qp->shard, &dc->service);
    if (!dc->is_target)
        dc->qp->shard->posted = posted;
}
