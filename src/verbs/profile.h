/* What the device can do: softhca's own limits, or those of the card that --profile names. */
#pragma once

#include "verbs/context.h"

enum feature {
    FEATURE_UC = 1 << 0,
    FEATURE_XRC = 1 << 1,
    FEATURE_ATOMICS = 1 << 2,
    FEATURE_ON_DEMAND = 1 << 3,
    FEATURE_DEVICE_MEMORY = 1 << 4,
    FEATURE_BATCHES = 1 << 5, /* ibv_wr_* */
    FEATURE_SRQ_RESIZING = 1 << 6,
    FEATURE_ATOMIC_WRITE = 1 << 7,
    FEATURE_TIMESTAMPS = 1 << 8,
    FEATURE_WALL_CLOCK = 1 << 9,
    FEATURE_PARENT_DOMAINS = 1 << 10, /* and thread domains */
    FEATURE_IGNORED_OVERRUN = 1 << 11,
    FEATURE_PATH_BITS = 1 << 12, /* in an extended completion */
    FEATURE_EMPTY_REGIONS = 1 << 13,
    FEATURE_UNRELIABLE_ON_DEMAND = 1 << 14, /* but for sends and SRQs of UD */
    FEATURE_BIND_BY_TAG = 1 << 15,          /* of a window's new key, only the low byte counts */
    FEATURE_RAW_PACKETS = 1 << 16,          /* with flows and work queues */
    FEATURE_FLOW_COUNTERS = 1 << 17,
    FEATURE_RATE_LIMITS = 1 << 18,
    FEATURE_MULTICAST_BLOCKING = 1 << 19,
    FEATURE_TAG_MATCHING = 1 << 20,
    FEATURE_MODERATION = 1 << 21,
    FEATURE_NULL_REGIONS = 1 << 22,
    FEATURE_DMABUF = 1 << 23,
    FEATURE_FLUSH = 1 << 24,
    FEATURE_IMPORTING = 1 << 25,
    FEATURE_ECE = 1 << 26,
    FEATURE_FRAME_TAGS = 1 << 27, /* stripping VLAN tags, and the tags of flows */
};

struct profile {
    const char *name;
    unsigned qps, wrs, sges, read_sges, inline_bytes;
    unsigned cqs, cqes, mrs, pds, ahs;
    int responder_depth, requester_depth;
    unsigned srqs, srq_wrs, srq_sges;
    unsigned groups, group_qps;
    unsigned lacks;     /* enum feature */
    int oversize_error; /* for a send with too many SGEs or inline bytes */
};

const struct profile *profile(void);

bool profile_has(enum feature feature);

/* Returns 0; or -EOPNOTSUPP, and says why, if the card lacks the feature. */
int profile_require(enum feature feature, const char *what);

/* Lowers what softhca itself would advertise. */
void profile_restrict(struct ibv_device_attr *attr);
void profile_restrict_extended(struct ibv_device_attr_ex *attr);

/* Counts the pages of a registration against --memlock. Returns 0 or -ENOMEM. */
int memlock_take(uintptr_t start, size_t length, unsigned flags);
void memlock_release(uintptr_t start, size_t length, unsigned flags);
