/* What a device and its port say about themselves. */
#include "base/clock.h"
#include "port/identity.h"
#include "verbs/context.h"
#include "verbs/limits.h"
#include "verbs/profile.h"

#include <endian.h>
#include <unistd.h>

#undef ibv_query_port

#define CAPABILITIES                                                                               \
    (IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |     \
     IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |           \
     IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_XRC | IBV_DEVICE_MEM_MGT_EXTENSIONS)

#define ODP_MESSAGES (IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV)
#define ODP_RELIABLE                                                                               \
    (ODP_MESSAGES | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC |        \
     IBV_ODP_SUPPORT_ATOMIC_WRITE)

#define ACK_DELAY 15 /* 4.096 us times two to this power */

/* Callers were built against other releases, where a structure may be shorter or longer. */
static void copy_sized(void *to, size_t room, const void *from, size_t size)
{
    memset(to, 0, room);
    memcpy(to, from, MIN(room, size));
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    __be64 guid = ibv_get_device_guid(context->device);

    *attr = (struct ibv_device_attr){
        .fw_ver = IDENTITY_FIRMWARE,
        .node_guid = guid,
        .sys_image_guid = guid,
        .max_mr_size = LIMIT_MR_SIZE,
        .page_size_cap = -(uint64_t)getpagesize(),
        .vendor_id = IDENTITY_VENDOR,
        .vendor_part_id = IDENTITY_PART,
        .hw_ver = IDENTITY_HARDWARE,
        .max_qp = LIMIT_QPS,
        .max_qp_wr = LIMIT_WRS,
        .device_cap_flags = CAPABILITIES,
        .max_sge = LIMIT_SGES,
        .max_sge_rd = LIMIT_SGES,
        .max_cq = LIMIT_CQS,
        .max_cqe = LIMIT_CQES,
        .max_mr = LIMIT_MRS,
        .max_pd = LIMIT_PDS,
        .max_qp_rd_atom = HCA_MAX_RESPONDER_DEPTH,
        .max_res_rd_atom = HCA_MAX_RESPONDER_DEPTH * LIMIT_QPS,
        .max_qp_init_rd_atom = HCA_MAX_REQUESTER_DEPTH,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mw = LIMIT_MWS,
        .max_mcast_grp = ADAPTER_MAX_GROUPS,
        .max_mcast_qp_attach = ADAPTER_MAX_GROUP_QPS,
        .max_total_mcast_qp_attach = ADAPTER_MAX_GROUPS * ADAPTER_MAX_GROUP_QPS,
        .max_ah = LIMIT_AHS,
        .max_srq = LIMIT_SRQS,
        .max_srq_wr = LIMIT_WRS,
        .max_srq_sge = LIMIT_SGES,
        .max_pkeys = LIMIT_PKEYS,
        .local_ca_ack_delay = ACK_DELAY,
        .phys_port_cnt = 1,
    };
    profile_restrict(attr);
    return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    struct ibv_device_attr_ex all = {
        .odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
        .odp_caps.per_transport_caps.rc_odp_caps = ODP_RELIABLE,
        .odp_caps.per_transport_caps.uc_odp_caps = ODP_MESSAGES | IBV_ODP_SUPPORT_WRITE,
        .odp_caps.per_transport_caps.ud_odp_caps = ODP_MESSAGES,
        .xrc_odp_caps = ODP_RELIABLE & ~IBV_ODP_SUPPORT_RECV,
        .completion_timestamp_mask = UINT64_MAX,
        .hca_core_clock = DEVICE_CLOCK_KHZ,
        .device_cap_flags_ex = CAPABILITIES,
        .max_dm_size = LIMIT_DEVICE_MEMORY,
#ifndef RDMA_CORE_BEFORE_35
        .phys_port_cnt_ex = 1,
#endif
    };

    if ((input && input->comp_mask) || size < sizeof(all.orig_attr))
        return fail_with(EINVAL);
    ibv_query_device(context, &all.orig_attr);
    profile_restrict_extended(&all);
    copy_sized(attr, size, &all, sizeof(all));
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    const struct device *device = context_of(context)->device;
    bool is_up = device->port.is_up;
    struct ibv_port_attr all = {
        .state = is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_256 + __builtin_ctz(device->port.mtu / 256),
        .gid_tbl_len = DEVICE_GIDS,
        .port_cap_flags = IDENTITY_PORT_CAPABILITIES,
        .max_msg_sz = HCA_MAX_MESSAGE,
        .pkey_tbl_len = LIMIT_PKEYS,
        .max_vl_num = 1,
        .active_width = IDENTITY_WIDTH_CODE,
        .active_speed = IDENTITY_SPEED_CODE,
        .phys_state = is_up ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = IBV_QPF_GRH_REQUIRED,
    };

    if (port != DEVICE_PORT)
        return fail_with(EINVAL);
    copy_sized(attr, size, &all, sizeof(all));
    return 0;
}

/* This entry point has the structure as it was before port_cap_flags2. */
EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port,
                          struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port, (struct ibv_port_attr *)attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

EXPORT int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed)
{
    if (port != DEVICE_PORT)
        return fail_with(EINVAL);
    *speed = context_of(context)->device->port.is_up ? IDENTITY_GBPS * 10 : 0; /* in 100 Mb/s */
    return 0;
}

/* Returns 0, -EINVAL if there is no such entry, or -ENODATA with a zeroed one if it is unused. */
static int read_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                    struct ibv_gid_entry *entry)
{
    const struct device *device = context_of(context)->device;

    if (port != DEVICE_PORT || index >= DEVICE_GIDS)
        return -EINVAL;

    const struct port_gid *gid = &device->port.gids[index];
    *entry = (struct ibv_gid_entry){0};
    if (wire_gid_is_zero(&gid->gid))
        return -ENODATA;
    memcpy(entry->gid.raw, gid->gid.bytes, sizeof(entry->gid.raw));
    entry->gid_index = index;
    entry->port_num = port;
    entry->gid_type =
        gid->roce_version == WIRE_ROCE_V1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    entry->ndev_ifindex = device->interface_index;
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;

    if (read_gid(context, port, index, &entry) == -EINVAL)
        return fail_minus_one(EINVAL);
    *gid = entry.gid;
    return 0;
}

/* Private to rdma-core, whose own tools import it. The type is 1 for RoCE v2, else 0. */
EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct ibv_gid_entry entry;

    if (read_gid(context, port, index, &entry) == -EINVAL)
        return fail_minus_one(EINVAL);
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                             struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    struct ibv_gid_entry found;

    if (flags || entry_size < sizeof(found))
        return fail_with(EINVAL);

    int error = read_gid(context, port, index, &found);
    if (error)
        return fail_with(-error);
    copy_sized(entry, entry_size, &found, sizeof(found));
    return 0;
}

EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                    size_t max_entries, uint32_t flags, size_t entry_size)
{
    struct ibv_gid_entry found;
    size_t count = 0;

    if (flags || entry_size < sizeof(found))
        return -fail_with(EINVAL);
    for (unsigned index = 0; index < DEVICE_GIDS; index++) {
        if (read_gid(context, DEVICE_PORT, index, &found))
            continue;
        if (count == max_entries)
            return -fail_with(EINVAL);
        copy_sized((char *)entries + count++ * entry_size, entry_size, &found, sizeof(found));
    }
    return count;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    (void)context;
    if (port != DEVICE_PORT || index < 0 || index >= LIMIT_PKEYS)
        return fail_minus_one(EINVAL);
    *pkey = htobe16(WIRE_DEFAULT_PKEY);
    return 0;
}

EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    (void)context;
    if (port != DEVICE_PORT)
        return fail_minus_one(EINVAL);
    return be16toh(pkey) == WIRE_DEFAULT_PKEY ? 0 : fail_minus_one(ENOENT);
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
    (void)context;
    if (profile_require(FEATURE_TIMESTAMPS, "clock to read"))
        return fail_with(EOPNOTSUPP);
    if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
        return fail_with(EINVAL);
    /* As on ConnectX, the whole count of cycles is in tv_nsec: programs read only that. */
    if (values->comp_mask)
        values->raw_clock = (struct timespec){.tv_nsec = clock_now()};
    return 0;
}

void query_install_ops(struct verbs_context *verbs)
{
    verbs->query_device_ex = query_device_ex;
    verbs->query_port = query_port;
    verbs->query_rt_values = query_rt_values;
    /* Inline functions of older headers call through these. */
    verbs->context.ops._compat_query_device = ibv_query_device;
    verbs->context.ops._compat_query_port = ibv_query_port;
}
