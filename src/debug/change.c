#include "debug/change.h"

#include <stdio.h>

#define ADD(...) snprintf(text + strlen(text), size - strlen(text), __VA_ARGS__)

const char *describe_change(const struct hca_qp_shared *qp, uint32_t mask, char *text, size_t size)
{
    static const char *const protocols[] = {
        [WIRE_ROCE_V1] = "RoCE v1", [WIRE_ROCE_V2] = "RoCE v2", [WIRE_INFINIBAND] = "InfiniBand"};
    const struct hca_qp_attributes *now = &qp->attributes;
    struct wire_path reverse = wire_path_reverse(&now->path);
    char local[WIRE_GID_TEXT_SIZE], remote[WIRE_GID_TEXT_SIZE];

    snprintf(text, size, "QP %#x is in %s", qp->qpn, hca_qp_state_name(qp->state));
    if (mask & HCA_ATTR_PATH)
        ADD(", %s from %s to %s, peer QP %#x, MTU %u", protocols[now->path.protocol],
            wire_path_format(&reverse, local), wire_path_format(&now->path, remote), now->peer_qpn,
            now->mtu);
    if (mask & HCA_ATTR_PKEY && now->pkey != WIRE_DEFAULT_PKEY)
        ADD(", P_Key 0x%04x", now->pkey);
    if (mask & HCA_ATTR_RECEIVE_PSN)
        ADD(", receive PSN %#x", now->receive_psn);
    if (mask & HCA_ATTR_SEND_PSN)
        ADD(", send PSN %#x", now->send_psn);
    if (mask & HCA_ATTR_TIMEOUT)
        ADD(", timeout %u, %u retries, %u RNR retries", now->timeout, now->retry_count,
            now->rnr_retry);
    if (mask & HCA_ATTR_QKEY)
        ADD(", Q_Key %#x", now->qkey);
    if (mask & HCA_ATTR_ACCESS)
        ADD(", remote access%s%s%s%s", now->access ? "" : " none",
            now->access & HCA_REMOTE_READ ? " read" : "",
            now->access & HCA_REMOTE_WRITE ? " write" : "",
            now->access & HCA_REMOTE_ATOMIC ? " atomic" : "");
    return text;
}
