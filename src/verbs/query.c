/* What a device and its port say about themselves. */
#include "adapter/management/management.h"
#include "base/clock.h"
#include "node/identity.h"
#include "verbs/context.h"
#include "verbs/limits.h"
#include "verbs/profile.h"
#include "verbs/raw.h"
#include "verbs/tag_matching.h"

#include <endian.h>
#include <stdio.h>
#include <unistd.h>

#undef ibv_query_port

#define CAPABILITIES                                                                               \
    (IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |     \
     IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |           \
     IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_XRC | IBV_DEVICE_MEM_MGT_EXTENSIONS)

#define ODP_MESSAGES (IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV)
#define ODP_RELIABLE                                                                               \
    (ODP_MESSAGES | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC |        \
     IBV_ODP_SUPPORT_ATOMIC_WRITE | IBV_ODP_SUPPORT_FLUSH)

#define ACK_DELAY 15 /* 4.096 us times two to this power */

/* Callers were built against other releases, where a structure may be shorter or longer. */
static void copy_sized(void *to, size_t room, const void *from, size_t size)
{
    memset(to, 0, room);
    memcpy(to, from, MIN(room, size));
}

static const struct port *port_of(struct ibv_context *context)
{
    return &context_of(context)->device->port;
}

static uint32_t capabilities_of(struct ibv_context *context)
{
    return CAPABILITIES | raw_capabilities(context) |
           (port_of(context)->subnet ? IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR : 0);
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    __be64 guid = ibv_get_device_guid(context->device);

    if (context_check(context))
        return fail_with(EIO);
    *attr = (struct ibv_device_attr){
        .node_guid = guid,
        .sys_image_guid = guid,
        .max_mr_size = LIMIT_MR_SIZE,
        .page_size_cap = -(uint64_t)getpagesize(),
        .vendor_id = identity()->vendor,
        .vendor_part_id = identity()->part,
        .hw_ver = identity()->hardware,
        .max_qp = LIMIT_QPS,
        .max_qp_wr = LIMIT_WRS,
        .device_cap_flags = capabilities_of(context),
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
        .max_pkeys = port_pkey_count(port_of(context)),
        .local_ca_ack_delay = ACK_DELAY,
        .phys_port_cnt = 1,
    };
    snprintf(attr->fw_ver, sizeof(attr->fw_ver), "%s", IDENTITY_FIRMWARE);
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
        .device_cap_flags_ex = capabilities_of(context),
        .cq_mod_caps = {UINT16_MAX, UINT16_MAX},
        .max_dm_size = LIMIT_DEVICE_MEMORY,
#ifndef RDMA_CORE_BEFORE_35
        .phys_port_cnt_ex = 1,
#endif
    };

    if ((input && input->comp_mask) || size < sizeof(all.orig_attr))
        return fail_with(EINVAL);
    if (ibv_query_device(context, &all.orig_attr))
        return errno;
    profile_restrict_extended(&all);
    tag_matching_describe(&all);
    raw_describe(context, &all);
    copy_sized(attr, size, &all, sizeof(all));
    return 0;
}

/* They stay 0 if the counters cannot be read. */
static void count_violations(const struct port *port, struct ibv_port_attr *attr)
{
    struct port_counters totals[COUNTER_SLOTS];
    int saved_errno = errno;

    fabric_read_counters(process_settings(), totals);
    attr->bad_pkey_cntr = MIN(totals[port->index].pkey_violations, UINT16_MAX);
    attr->qkey_viol_cntr = MIN(totals[port->index].qkey_violations, UINT16_MAX);
    errno = saved_errno;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    const struct port *ours = port_of(context);
    const struct subnet_port *record = port_record(ours);

    if (record->capabilities & PORT_IS_MANAGER)
        manager_marks_check(process_residence());

    struct ibv_port_attr all = {
        .state = (enum ibv_port_state)port_state(ours),
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_256 + __builtin_ctz(ours->mtu / 256),
        .gid_tbl_len = (int)ours->gid_count,
        .port_cap_flags = identity_port_capabilities(ours),
        .max_msg_sz = HCA_MAX_MESSAGE,
        .pkey_tbl_len = port_pkey_count(ours),
        .lid = record->lid,
        .sm_lid = record->manager_lid,
        .lmc = record->lmc,
        .max_vl_num = 1,
        .sm_sl = record->manager_service_level,
        .subnet_timeout = record->subnet_timeout,
        .active_width = IDENTITY_WIDTH_CODE,
        .active_speed = IDENTITY_SPEED_CODE,
        .phys_state = port_physical_state(ours),
        .link_layer = ours->subnet ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = ours->subnet ? 0 : IBV_QPF_GRH_REQUIRED,
    };

    if (context_check(context))
        return fail_with(EIO);
    if (port != DEVICE_PORT)
        return fail_with(EINVAL);
    if (ours->subnet)
        count_violations(ours, &all);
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

    if (context_check(context))
        return -EIO;
    if (port != DEVICE_PORT || index >= device->port.gid_count)
        return -EINVAL;

    struct port_gid gid = port_gid(&device->port, index);
    *entry = (struct ibv_gid_entry){0};
    if (wire_gid_is_zero(&gid.gid))
        return -ENODATA;
    memcpy(entry->gid.raw, gid.gid.bytes, sizeof(entry->gid.raw));
    entry->gid_index = index;
    entry->port_num = port;
    if (gid.protocol == WIRE_INFINIBAND)
        return 0;
    entry->gid_type = gid.protocol == WIRE_ROCE_V1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    entry->ndev_ifindex = device->interface_index;
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    int error = read_gid(context, port, index, &entry);

    if (error && error != -ENODATA)
        return fail_minus_one(-error);
    *gid = entry.gid;
    return 0;
}

/* Private to rdma-core, whose own tools import it. The type is 1 for RoCE v2, else 0. */
EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct ibv_gid_entry entry;
    int error = read_gid(context, port, index, &entry);

    if (error && error != -ENODATA)
        return fail_minus_one(-error);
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
    if (context_check(context))
        return -fail_with(EIO);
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
    if (port != DEVICE_PORT || (unsigned)index >= port_pkey_count(port_of(context)))
        return fail_minus_one(EINVAL);
    *pkey = htobe16(port_record(port_of(context))->pkeys[index]);
    return 0;
}

EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    if (port != DEVICE_PORT)
        return fail_minus_one(EINVAL);
    for (unsigned index = 0; index < port_pkey_count(port_of(context)); index++)
        if (port_record(port_of(context))->pkeys[index] == be16toh(pkey))
            return (int)index;
    return fail_minus_one(ENOENT);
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
