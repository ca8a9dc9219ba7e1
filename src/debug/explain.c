#include "debug/explain.h"

#include "hca/sequence.h"

#include <stdio.h>

#define SAY(...) (snprintf(text, size, __VA_ARGS__), text)

static const char *explain_inactive(const struct subnet *subnet, unsigned number, const char *whose,
                                    char *text, size_t size)
{
    const struct subnet_link *link = &subnet->links[number];
    unsigned state = MIN(link->adapter.state, link->at_switch.state);

    if (state <= PORT_DOWN)
        return SAY("%s is down", whose);
    return SAY("%s is in %s, and no subnet manager has made it active: start opensm, or leave out "
               "--sm external",
               whose, state == PORT_ARMED ? "ARMED" : "INIT");
}

const char *explain_subnet(const struct port *port, const struct wire_path *path, char *text,
                           size_t size)
{
    char gid[WIRE_GID_TEXT_SIZE], whose[32];
    unsigned lid = path->remote_lid, to = 0;
    enum subnet_verdict verdict = port_trace(port, path, &to);

    snprintf(whose, sizeof(whose), "the port with LID %u", lid);
    if (verdict == SUBNET_SOURCE_INACTIVE)
        return explain_inactive(port->subnet, port->switch_port, "our port", text, size);
    if (wire_lid_is_multicast(lid))
        return SAY("dlid %#x is a group's, so the address needs is_global and the group's GID",
                   lid);
    switch (verdict) {
    case SUBNET_NO_SUCH_LID:
        return SAY("no port has LID %u: dlid must be the lid that ibv_query_port gives the peer",
                   lid);
    case SUBNET_NOT_FORWARDED:
        return SAY("the switch's forwarding table does not lead to %s", whose);
    case SUBNET_TARGET_INACTIVE:
        return explain_inactive(port->subnet, to, whose, text, size);
    case SUBNET_WRONG_GID:
        return SAY("dgid %s is not a GID of %s", wire_gid_format(&path->remote, gid), whose);
    default:
        return NULL;
    }
}

/* Returns NULL if each QP's address leads to the other. */
static const char *explain_lids(const struct failure_scene *scene, char *text, size_t size)
{
    const struct wire_path *ours = &scene->ours->attributes.path;
    const struct wire_path *theirs = &scene->theirs->attributes.path;
    const struct subnet_port *here = port_record(scene->port);
    char gid[WIRE_GID_TEXT_SIZE];

    if (scene->their_link && !subnet_port_has_lid(&scene->their_link->adapter, ours->remote_lid))
        return SAY("its port has LID %u, but our dlid is %u", scene->their_link->adapter.lid,
                   ours->remote_lid);
    if (!subnet_port_has_lid(here, theirs->remote_lid))
        return SAY("its dlid is %u, but our port has LID %u", theirs->remote_lid, here->lid);
    if (theirs->has_grh && subnet_find_gid(here, &theirs->remote) < 0)
        return SAY("its dgid %s is not a GID of our port", wire_gid_format(&theirs->remote, gid));
    return NULL;
}

static const char *explain_state(const struct hca_qp_shared *peer, char *text, size_t size)
{
    enum hca_qp_state state = atomic_load(&peer->state);
    char cause[160];

    if (state != HCA_ERR)
        return SAY("it is still in %s: bring it to RTR before sending", hca_qp_state_name(state));
    if (peer->diagnosis.cause)
        return SAY("it is in ERR (%s)", hca_explain(&peer->diagnosis, cause, sizeof(cause)));
    return SAY("it is in ERR");
}

static const char *explain_silence(const struct failure_scene *scene, char *text, size_t size)
{
    const struct hca_qp_shared *peer = scene->theirs;
    const struct hca_qp_attributes *ours = &scene->ours->attributes, *theirs = &peer->attributes;
    enum hca_acceptance acceptance = hca_accept(peer, hca_offer_from(scene->ours, false));
    uint32_t expected = sequence_psn(sequence_load(peer));
    char gid[WIRE_GID_TEXT_SIZE];

    if (acceptance == HCA_WRONG_TRANSPORT)
        return SAY("it is of type %s", hca_qp_type_name(peer->type));
    if (acceptance == HCA_WRONG_STATE)
        return explain_state(peer, text, size);
    if (scene->port->subnet && explain_lids(scene, text, size))
        return text;
    if (acceptance == HCA_WRONG_PKEY)
        return hca_explain(
            &(struct hca_diagnosis){HCA_CAUSE_WRONG_PKEY, {ours->pkey, theirs->pkey}}, text, size);
    if (!scene->port->subnet && !wire_gid_equal(&ours->path.remote, &theirs->path.local) &&
        scene->their_device != theirs->port)
        return SAY("dgid %s is not an address of its device",
                   wire_gid_format(&ours->path.remote, gid));
    if (theirs->peer_qpn != scene->ours->qpn)
        return SAY("its dest_qp_num is %#x, not this QP", theirs->peer_qpn);
    if (!peer->established && expected != ours->send_psn)
        return SAY("its rq_psn is %#x, and our sq_psn %#x", expected, ours->send_psn);
    if (acceptance == HCA_WRONG_SOURCE && !scene->port->subnet)
        return SAY("its dgid %s is not our address", wire_gid_format(&theirs->path.remote, gid));
    return SAY("it did not answer%s",
               scene->has_fault_rules ? ", and fault rules are in force" : "");
}

/* For a request that had no answer from a QP that cannot be seen. */
static const char *explain_absence(const struct failure_scene *scene, const char *gid, char *text,
                                   size_t size)
{
    uint32_t qpn = scene->ours->attributes.peer_qpn;

    if (scene->is_card)
        return SAY("no answer from QP %#x of the card at %s: its log may say why", qpn, gid);
    if (scene->their_device < 0 && !scene->port->subnet &&
        (!scene->is_at_a_node || scene->has_network))
        return SAY("no answer from QP %#x at %s: %s", qpn, gid,
                   scene->has_network ? "check the dgid, the QP number, the PSN and the route"
                                      : "that is no address of this host, and --net is not given");
    if (scene->is_mute)
        return SAY("no answer from QP %#x, nor from its pid %d", qpn, scene->process);
    return SAY("there is no QP %#x in this fabric: the number is wrong, the QP was destroyed, "
               "or its process has ended",
               qpn);
}

const char *explain_failure(const struct failure_scene *scene, char *text, size_t size)
{
    enum hca_status status = scene->status;
    uint32_t qpn = scene->ours->attributes.peer_qpn;
    char gid[WIRE_GID_TEXT_SIZE], cause[240];

    if (status < HCA_REMOTE_INVALID_REQUEST || scene->ours->diagnosis.cause == HCA_CAUSE_INJECTED)
        return hca_explain(&scene->ours->diagnosis, text, size);
    wire_path_format(&scene->ours->attributes.path, gid);
    if (status == HCA_RETRIES_EXCEEDED && scene->port->subnet &&
        explain_subnet(scene->port, &scene->ours->attributes.path, text, size))
        return text;
    if (status == HCA_RETRIES_EXCEEDED && !scene->port->is_up)
        return SAY("our port is down");
    if (status == HCA_RETRIES_EXCEEDED && scene->has_ended)
        return SAY("QP %#x was in pid %d, which has ended", qpn, scene->process);
    if (!scene->theirs && status == HCA_RNR_RETRIES_EXCEEDED)
        return SAY("QP %#x at %s had no receive posted", qpn, gid);
    if (!scene->theirs && status != HCA_RETRIES_EXCEEDED)
        return SAY("QP %#x at %s refused the request", qpn, gid);
    if (!scene->theirs)
        return explain_absence(scene, gid, text, size);

    if (status == HCA_RETRIES_EXCEEDED)
        explain_silence(scene, cause, sizeof(cause));
    else if (status == HCA_RNR_RETRIES_EXCEEDED)
        snprintf(cause, sizeof(cause), "no receive was posted: post earlier, or raise rnr_retry");
    else
        hca_explain(&scene->theirs->diagnosis, cause, sizeof(cause));
    return SAY("QP %#x in pid %d: %s", qpn, scene->process, cause);
}
