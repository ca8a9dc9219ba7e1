/*
 * docs/debugging.md names the source of each figure. Where a card allows more than softhca can
 * hold, or no source gives a figure, softhca's own stands.
 */
#include "verbs/profile.h"

#include "verbs/limits.h"
#include "verbs/verb.h"

#include <unistd.h>

enum {
    ALL_CARDS_LACK = FEATURE_SRQ_RESIZING | FEATURE_ATOMIC_WRITE | FEATURE_UNRELIABLE_ON_DEMAND |
                     FEATURE_FLUSH | FEATURE_ECE,
    ONLY_CONNECTX_5_HAS = FEATURE_ON_DEMAND | FEATURE_DEVICE_MEMORY | FEATURE_BATCHES |
                          FEATURE_WALL_CLOCK | FEATURE_PARENT_DOMAINS | FEATURE_FLOW_COUNTERS |
                          FEATURE_RATE_LIMITS | FEATURE_TAG_MATCHING | FEATURE_NULL_REGIONS |
                          FEATURE_IMPORTING | FEATURE_FRAME_TAGS,
    /* The card has these, but --mlx5 has no formats for them. */
    MLX5_LACKS = FEATURE_FRAME_TAGS | FEATURE_RAW_PACKETS | FEATURE_TAG_MATCHING,
};

static const struct profile profiles[] = {
    [PROFILE_NONE] =
        {
            .name = "softhca",
            .qps = LIMIT_QPS,
            .wrs = LIMIT_WRS,
            .sges = LIMIT_SGES,
            .read_sges = LIMIT_SGES,
            .inline_bytes = LIMIT_INLINE,
            .cqs = LIMIT_CQS,
            .cqes = LIMIT_CQES,
            .mrs = LIMIT_MRS,
            .pds = LIMIT_PDS,
            .ahs = LIMIT_AHS,
            .responder_depth = HCA_MAX_RESPONDER_DEPTH,
            .requester_depth = HCA_MAX_REQUESTER_DEPTH,
            .srqs = LIMIT_SRQS,
            .srq_wrs = LIMIT_WRS,
            .srq_sges = LIMIT_SGES,
            .groups = ADAPTER_MAX_GROUPS,
            .group_qps = ADAPTER_MAX_GROUP_QPS,
            .oversize_error = EINVAL,
        },
    [PROFILE_CONNECTX_3] =
        {
            .name = "ConnectX-3",
            .qps = 131000,
            .wrs = 16351,
            .sges = 32,
            .read_sges = 30,
            .inline_bytes = 1024,
            .cqs = 65408,
            .cqes = 4194303,
            .mrs = 524032,
            .pds = 32764,
            .ahs = LIMIT_AHS,
            .responder_depth = 16,
            .requester_depth = 128,
            .srqs = 65472,
            .srq_wrs = 16383,
            .srq_sges = 31,
            .groups = 8192,
            .group_qps = 248,
            .lacks = ALL_CARDS_LACK | ONLY_CONNECTX_5_HAS | FEATURE_IGNORED_OVERRUN |
                     FEATURE_BIND_BY_TAG | FEATURE_DMABUF,
            .oversize_error = ENOMEM,
        },
    [PROFILE_CONNECTX_5] =
        {
            .name = "ConnectX-5",
            .qps = LIMIT_QPS,
            .wrs = 32768,
            .sges = 30,
            .read_sges = 30,
            .inline_bytes = LIMIT_INLINE,
            .cqs = LIMIT_CQS,
            .cqes = 4194303,
            .mrs = LIMIT_MRS,
            .pds = 16777216,
            .ahs = LIMIT_AHS,
            .responder_depth = 16,
            .requester_depth = 16,
            .srqs = LIMIT_SRQS,
            .srq_wrs = LIMIT_WRS,
            .srq_sges = LIMIT_SGES,
            .groups = ADAPTER_MAX_GROUPS,
            .group_qps = ADAPTER_MAX_GROUP_QPS,
            .lacks = ALL_CARDS_LACK,
            .oversize_error = ENOMEM,
        },
    [PROFILE_E810] =
        {
            .name = "E810",
            .qps = 4092,
            .wrs = 8127,
            .sges = 6,
            .read_sges = 6,
            .inline_bytes = 101,
            .cqs = 8189,
            .cqes = 1048574,
            .mrs = LIMIT_MRS,
            .pds = 262141,
            .ahs = 131072,
            .responder_depth = 8,
            .requester_depth = 8,
            .groups = 4096,
            .group_qps = 8,
            .lacks = ALL_CARDS_LACK | ONLY_CONNECTX_5_HAS | FEATURE_UC | FEATURE_XRC |
                     FEATURE_ATOMICS | FEATURE_TIMESTAMPS | FEATURE_PATH_BITS |
                     FEATURE_EMPTY_REGIONS | FEATURE_RAW_PACKETS | FEATURE_MULTICAST_BLOCKING |
                     FEATURE_MODERATION,
            .oversize_error = EINVAL,
        },
};

static _Atomic uint64_t locked_bytes;

const struct profile *profile(void)
{
    return &profiles[process_settings()->profile];
}

bool profile_has(enum feature feature)
{
    return !((profile()->lacks | (is_mlx5() ? MLX5_LACKS : 0)) & feature);
}

int profile_require(enum feature feature, const char *what)
{
    return profile_has(feature)
               ? 0
               : refuse(EOPNOTSUPP, "%s has no %s", is_mlx5() ? "--mlx5" : profile()->name, what);
}

void profile_restrict(struct ibv_device_attr *attr)
{
    const struct profile *card = profile();

    attr->max_qp = card->qps;
    attr->max_qp_wr = card->wrs;
    attr->max_sge = card->sges;
    attr->max_sge_rd = card->read_sges;
    attr->max_cq = card->cqs;
    attr->max_cqe = card->cqes;
    attr->max_mr = card->mrs;
    attr->max_pd = card->pds;
    attr->max_ah = card->ahs;
    attr->max_qp_rd_atom = card->responder_depth;
    attr->max_res_rd_atom = card->responder_depth * card->qps;
    attr->max_qp_init_rd_atom = card->requester_depth;
    attr->max_srq = card->srqs;
    attr->max_srq_wr = card->srq_wrs;
    attr->max_srq_sge = card->srq_sges;
    attr->max_mcast_grp = card->groups;
    attr->max_mcast_qp_attach = card->group_qps;
    attr->max_total_mcast_qp_attach = card->groups * card->group_qps;
    if (card->lacks & FEATURE_ATOMICS)
        attr->atomic_cap = IBV_ATOMIC_NONE;
    if (card->lacks & FEATURE_XRC)
        attr->device_cap_flags &= ~IBV_DEVICE_XRC;
    if (card->lacks & FEATURE_SRQ_RESIZING)
        attr->device_cap_flags &= ~IBV_DEVICE_SRQ_RESIZE;
}

void profile_restrict_extended(struct ibv_device_attr_ex *attr)
{
    uint32_t lacking = (profile_has(FEATURE_ATOMIC_WRITE) ? 0 : IBV_ODP_SUPPORT_ATOMIC_WRITE) |
                       (profile_has(FEATURE_FLUSH) ? 0 : IBV_ODP_SUPPORT_FLUSH);

    attr->device_cap_flags_ex = attr->orig_attr.device_cap_flags;
    attr->odp_caps.per_transport_caps.rc_odp_caps &= ~lacking;
    attr->xrc_odp_caps &= ~lacking;
    if (profile()->lacks & FEATURE_MODERATION)
        attr->cq_mod_caps = (struct ibv_cq_moderation_caps){0};
    if (profile()->lacks & FEATURE_UNRELIABLE_ON_DEMAND) {
        attr->odp_caps.per_transport_caps.uc_odp_caps = 0;
        attr->odp_caps.per_transport_caps.ud_odp_caps &= ~IBV_ODP_SUPPORT_RECV;
    }
    if (profile()->lacks & FEATURE_TIMESTAMPS)
        attr->completion_timestamp_mask = attr->hca_core_clock = 0;
    if (profile()->lacks & FEATURE_ON_DEMAND) {
        attr->odp_caps = (struct ibv_odp_caps){0};
        attr->xrc_odp_caps = 0;
    }
    if (profile()->lacks & FEATURE_DEVICE_MEMORY)
        attr->max_dm_size = 0;
}

/* As in Linux's ib_umem_get(), each region counts in whole pages, even where regions overlap. */
static uint64_t pinned_size(uintptr_t start, size_t length, unsigned flags)
{
    uint64_t page = getpagesize();

    return flags & IBV_ACCESS_ON_DEMAND ? 0 : ALIGN_UP(start % page + length, page);
}

int memlock_take(uintptr_t start, size_t length, unsigned flags)
{
    const struct settings *settings = process_settings();
    uint64_t size = pinned_size(start, length, flags);
    uint64_t before = atomic_fetch_add(&locked_bytes, size);

    if (!settings->limits_memlock || before + size <= settings->memlock)
        return 0;
    locked_bytes -= size;
    log_error("cannot register %zu bytes: %llu are locked already, and the limit is %llu", length,
              (unsigned long long)before, (unsigned long long)settings->memlock);
    return -ENOMEM;
}

void memlock_release(uintptr_t start, size_t length, unsigned flags)
{
    locked_bytes -= pinned_size(start, length, flags);
}
