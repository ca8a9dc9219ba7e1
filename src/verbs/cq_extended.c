/* Extended CQs. A batch copies out one entry at a time, so the program may post in between. */
#include "base/clock.h"
#include "verbs/cq.h"

#include <time.h>

enum {
    TIME_FIELDS =
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    FRAME_FIELDS = IBV_WC_EX_WITH_CVLAN | IBV_WC_EX_WITH_FLOW_TAG,
    KNOWN_FIELDS = IBV_WC_STANDARD_FLAGS | TIME_FIELDS | FRAME_FIELDS | IBV_WC_EX_WITH_TM_INFO,
    KNOWN_MASK = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
    KNOWN_FLAGS = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
};

static struct cq *cq_of_ex(struct ibv_cq_ex *ex)
{
    return container_of(ex, struct cq, ex);
}

static bool take_current(struct cq *cq)
{
    if (!cq->count)
        return false;
    cq->current = *cq_take(cq);
    cq->ex.wr_id = cq->current.wc.wr_id;
    cq->ex.status = cq->current.wc.status;
    if (unlikely(cq->ex.status))
        strict_scramble(&cq->current.wc);
    return true;
}

/* Enters the shard. Keeps the batch's lock only if there is an entry. */
static ALWAYS_INLINE bool begin_batch(struct cq *cq)
{
    lock_acquire(&cq->batch_lock);
    cq_gather(cq, cq_enter(cq), 1);

    bool found = take_current(cq);

    if (!found)
        lock_release(&cq->batch_lock);
    return found;
}

static OUT_OF_LINE bool start_after_yield(struct cq *cq)
{
    return cq_leave_second_look(cq, begin_batch(cq));
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
    struct cq *cq = cq_of_ex(ex);

    if (unlikely(attr && attr->comp_mask))
        return EINVAL;
    if (unlikely(cq->shard->is_inherited))
        return EIO;
    if (injected(poll_cq, ex->context, 0))
        return errno;

    bool found = begin_batch(cq);

    if (unlikely(shard_leave_poll(cq->shard, found)))
        found = start_after_yield(cq);
    return found ? 0 : ENOENT;
}

static int next_poll(struct ibv_cq_ex *ex)
{
    struct cq *cq = cq_of_ex(ex);

    if (verb_enter(&cq->shard))
        return EIO;
    if (!cq->count)
        cq_gather(cq, cq->shard, 1);
    return verb_leave(cq->shard, take_current(cq) ? 0 : ENOENT);
}

static void end_poll(struct ibv_cq_ex *ex)
{
    lock_release(&cq_of_ex(ex)->batch_lock);
}

/* X(type, reader, field of the entry) */
#define READERS(X)                                                                                 \
    X(enum ibv_wc_opcode, read_opcode, wc.opcode)                                                  \
    X(uint32_t, read_vendor_err, wc.vendor_err)                                                    \
    X(uint32_t, read_byte_len, wc.byte_len)                                                        \
    X(__be32, read_imm_data, wc.imm_data)                                                          \
    X(uint32_t, read_qp_num, wc.qp_num)                                                            \
    X(uint32_t, read_src_qp, wc.src_qp)                                                            \
    X(unsigned, read_wc_flags, wc.wc_flags)                                                        \
    X(uint32_t, read_slid, wc.slid)                                                                \
    X(uint8_t, read_sl, wc.sl)                                                                     \
    X(uint8_t, read_dlid_path_bits, wc.dlid_path_bits)                                             \
    X(uint16_t, read_cvlan, frame.vlan_tag)                                                        \
    X(uint32_t, read_flow_tag, frame.flow_tag)                                                     \
    X(uint64_t, read_completion_ts, time)

#define X(type, reader, field)                                                                     \
    static type reader(struct ibv_cq_ex *ex)                                                       \
    {                                                                                              \
        return cq_of_ex(ex)->current.field;                                                        \
    }
READERS(X)
#undef X

static uint64_t read_wall_clock(struct ibv_cq_ex *ex)
{
    uint64_t age = clock_now() - read_completion_ts(ex);
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND + now.tv_nsec - age;
}

static void read_match(struct ibv_cq_ex *ex, struct ibv_wc_tm_info *info)
{
    const struct cq_entry *entry = &cq_of_ex(ex)->current;

    *info = entry->wc.wc_flags & IBV_WC_TM_MATCH
                ? (struct ibv_wc_tm_info){entry->match.tag, entry->match.user_data}
                : (struct ibv_wc_tm_info){0};
}

static int require_if(bool is_asked, enum feature feature, const char *what)
{
    return is_asked ? profile_require(feature, what) : 0;
}

static int check_profile(const struct ibv_cq_init_attr_ex *init)
{
    uint64_t fields = init->wc_flags;
    uint32_t flags = init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? init->flags : 0;
    bool wants_wall_clock = fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

    if (require_if(fields & TIME_FIELDS, FEATURE_TIMESTAMPS, "timestamps") ||
        require_if(wants_wall_clock, FEATURE_WALL_CLOCK, "timestamps by the wall clock") ||
        require_if(fields & IBV_WC_EX_WITH_TM_INFO, FEATURE_TAG_MATCHING, "tag matching") ||
        require_if(fields & FRAME_FIELDS, FEATURE_FRAME_TAGS, "VLAN or flow tags") ||
        require_if(fields & IBV_WC_EX_WITH_DLID_PATH_BITS, FEATURE_PATH_BITS, "path bits"))
        return -EOPNOTSUPP;
    return require_if(flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, FEATURE_IGNORED_OVERRUN,
                      "CQs that ignore an overrun");
}

static int check_request(const struct ibv_cq_init_attr_ex *init)
{
    if (init->comp_mask & ~KNOWN_MASK)
        return refuse(EINVAL, "comp_mask %#x of a CQ has unknown bits", init->comp_mask);
    if (init->wc_flags & ~(uint64_t)KNOWN_FIELDS)
        return refuse(EOPNOTSUPP, "wc_flags %#llx of a CQ have unknown bits",
                      (unsigned long long)init->wc_flags);
    if ((init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) && (init->flags & ~KNOWN_FLAGS))
        return refuse(EOPNOTSUPP, "flags %#x of a CQ have unknown bits", init->flags);
    if ((init->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) &&
        !(init->parent_domain && pd_of(init->parent_domain)->is_parent))
        return refuse(EINVAL, "the parent_domain of a CQ is not a parent domain");
    return check_profile(init);
}

struct ibv_cq_ex *cq_create_extended(struct ibv_context *context, struct ibv_cq_init_attr_ex *init)
{
    int error = check_request(init);

    if (error)
        return fail_null(-error);

    /* An older caller's structure ends before the fields that its mask leaves out. */
    struct ibv_cq_init_attr_ex whole = {
        .cqe = init->cqe,
        .cq_context = init->cq_context,
        .channel = init->channel,
        .comp_vector = init->comp_vector,
        .flags = init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? init->flags : 0,
        .parent_domain = init->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? init->parent_domain : NULL,
    };
    struct cq *cq = cq_create(context, &whole);

    if (!cq)
        return NULL;
    cq->is_extended = true;
    cq->keeps_time = init->wc_flags & TIME_FIELDS;
    cq->ignores_overrun = whole.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    cq->ex.start_poll = start_poll;
    cq->ex.next_poll = next_poll;
    cq->ex.end_poll = end_poll;
    cq->ex.read_tm_info = read_match;
    cq->ex.read_completion_wallclock_ns = read_wall_clock;
#define X(type, reader, field) cq->ex.reader = reader;
    READERS(X)
#undef X
    mlx5_install_cq_ops(&cq->ex);
    return &cq->ex;
}
