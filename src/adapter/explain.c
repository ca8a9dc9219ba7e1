/* Why a request failed, from what the peer's published state shows. */
#include "adapter/adapter.h"
#include "adapter/injection.h"
#include "hca/sequence.h"

#include <stdio.h>

#define SAY(...) (snprintf(text, size, __VA_ARGS__), text)

static const char *explain_silence(const struct shard_qp *qp, const struct hca_qp_shared *peer,
                                   char *text, size_t size)
{
    const struct hca_qp_attributes *ours = &qp->hca.shared->attributes, *theirs = &peer->attributes;
    const struct device *device = device_with_gid(&ours->path.remote);
    enum hca_qp_state state = atomic_load(&peer->state);
    uint32_t expected = sequence_psn(sequence_load(peer));
    char gid[WIRE_GID_TEXT_SIZE], cause[160];

    if (peer->type != (qp->hca.type == HCA_XRC_SEND ? HCA_XRC_RECEIVE : qp->hca.type))
        return SAY("it is of type %s", hca_qp_type_name(peer->type));
    if (state < HCA_RTR)
        return SAY("it is still in %s: bring it to RTR before sending", hca_qp_state_name(state));
    if (state == HCA_ERR && peer->diagnosis.cause)
        return SAY("it is in ERR (%s)", hca_explain(&peer->diagnosis, cause, sizeof(cause)));
    if (state == HCA_ERR)
        return SAY("it is in ERR");
    if (!wire_gid_equal(&ours->path.remote, &theirs->path.local) &&
        (!device || device->index != theirs->port))
        return SAY("dgid %s is not an address of its device",
                   wire_gid_format(&ours->path.remote, gid));
    if (theirs->peer_qpn != qp->hca.shared->qpn)
        return SAY("its dest_qp_num is %#x, not this QP", theirs->peer_qpn);
    if (!peer->established && expected != ours->send_psn)
        return SAY("its rq_psn is %#x, and our sq_psn %#x", expected, ours->send_psn);
    if (!wire_gid_equal(&theirs->path.remote, &ours->path.local))
        return SAY("its dgid %s is not our address", wire_gid_format(&theirs->path.remote, gid));
    return SAY("it did not answer%s",
               adapter_of_qp(qp)->tap && adapter_of_qp(qp)->tap->line.rules.count
                   ? ", and fault rules are in force"
                   : "");
}

const char *shard_explain_failure(struct shard *shard, struct shard_qp *qp, enum hca_status status,
                                  char *text, size_t size)
{
    const struct hca_qp_attributes *ours = &qp->hca.shared->attributes;
    struct peer *process = qp->net_peer && device_with_gid(&ours->path.remote)
                               ? peer_of_number(adapter_of(shard), ours->peer_qpn)
                               : qp->peer;

    if (process)
        peer_catch_hello(process);

    const struct hca_qp_shared *peer = process ? peer_find_qp(process, ours->peer_qpn) : NULL;
    char gid[WIRE_GID_TEXT_SIZE], cause[240];

    if (status < HCA_REMOTE_INVALID_REQUEST ||
        qp->hca.shared->diagnosis.cause == HCA_CAUSE_INJECTED)
        return hca_explain(&qp->hca.shared->diagnosis, text, size);
    wire_gid_format(&ours->path.remote, gid);
    if (status == HCA_RETRIES_EXCEEDED && !process_devices(NULL)[ours->port].is_up)
        return SAY("our port is down");
    if (!peer && status == HCA_RNR_RETRIES_EXCEEDED)
        return SAY("QP %#x at %s had no receive posted", ours->peer_qpn, gid);
    if (!peer && status != HCA_RETRIES_EXCEEDED)
        return SAY("QP %#x at %s refused the request", ours->peer_qpn, gid);
    if (status == HCA_RETRIES_EXCEEDED && (qp->ended_peer || (process && peer_has_died(process))))
        return SAY("QP %#x was in pid %d, which has ended", ours->peer_qpn,
                   qp->ended_peer ?: process->process);
    if (!peer && !device_with_gid(&ours->path.remote))
        return SAY("no answer from QP %#x at %s: %s", ours->peer_qpn, gid,
                   *shard->settings->net
                       ? "check the dgid, the QP number, the PSN and the route"
                       : "that is no address of this host, and --net is not given");
    if (process && !process->tables)
        return SAY("no answer from QP %#x, nor from its pid %d", ours->peer_qpn, process->process);
    if (!peer)
        return SAY("there is no QP %#x in this fabric: the number is wrong, the QP was destroyed, "
                   "or its process has ended",
                   ours->peer_qpn);

    if (status == HCA_RETRIES_EXCEEDED)
        explain_silence(qp, peer, cause, sizeof(cause));
    else if (status == HCA_RNR_RETRIES_EXCEEDED)
        snprintf(cause, sizeof(cause), "no receive was posted: post earlier, or raise rnr_retry");
    else
        hca_explain(&peer->diagnosis, cause, sizeof(cause));
    return SAY("QP %#x in pid %d: %s", ours->peer_qpn, process->process, cause);
}
