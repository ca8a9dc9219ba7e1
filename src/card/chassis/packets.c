#include "card/chassis/chassis.h"

#include "adapter/bridge_subnet.h"
#include "adapter/management/management.h"

bool chassis_send_packet(struct chassis *chassis, uint32_t qpn, struct wire_path path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count)
{
    /* The port's LID may have changed since the path was made. */
    if (path.local_lid != WIRE_PERMISSIVE_LID)
        path.local_lid = port_source_lid(&chassis->port, path.path_bits);
    if (!chassis->is_open)
        log_call("QP %#x sends a packet, but the port is closed", qpn);
    return chassis->is_open &&
           !chassis->link->ops->send(chassis->link, &path, packet, pieces, count);
}

void chassis_admit_management(struct chassis *chassis, struct hca_qp *qp,
                              struct wire_packet *packet)
{
    struct hca_qp_attributes *attributes = &qp->shared->attributes;
    int index = port_match_pkey(&chassis->port, packet->pkey);

    if (!packet->dest_qpn) {
        attributes->pkey = packet->pkey = WIRE_DEFAULT_PKEY;
        packet->qkey = attributes->qkey;
    } else if (index >= 0) {
        attributes->pkey_index = index;
        chassis_follow_pkeys(chassis, qp);
    }
}

const char *chassis_answer_mad(struct chassis *chassis, uint8_t *mad, bool ignores_key)
{
    struct wire_mad_header header = wire_mad_header_decode(mad);

    if (header.base_version != WIRE_MAD_BASE_VERSION || wire_mad_is_response(&header))
        return "it is no request of base version 1";
    chassis_follow_subnet_link(chassis); /* the port may have been opened in the same turn */
    if (management_ask_port(chassis->shard, &chassis->port, mad, ignores_key))
        return NULL;
    if (wire_class_is_subnet(header.management_class))
        return "its M_Key is wrong";
    wire_mad_answer(mad, WIRE_MAD_BAD_ATTRIBUTE);
    return NULL;
}

void chassis_follow_pkeys(struct chassis *chassis, struct hca_qp *qp)
{
    struct hca_qp_attributes *attributes = &qp->shared->attributes;

    attributes->pkey = port_record(&chassis->port)->pkeys[attributes->pkey_index];
}

/* A port that a fault rule has disabled loses its link, so that the driver's queries agree. */
void chassis_follow_subnet_link(struct chassis *chassis)
{
    bridge_subnet_set_on(chassis->link, chassis->is_open && !chassis->port.is_disabled);
    if (!chassis->is_open && port_record(&chassis->port)->capabilities & PORT_IS_MANAGER)
        bridge_subnet_configure(chassis->link, 0, 0);
}
