/*
 * The one rule for whether a QP accepts a packet. It reads only the QP's published state, so the
 * same code judges an arriving packet, a direct copy in the requester's process, and a failure that
 * is being explained. rxe's hdr_check() tests the same four things: the transport, the state, the
 * P_Key and the source.
 */
#pragma once

#include "hca/diagnosis.h"
#include "wire/packet.h"

enum hca_acceptance {
    HCA_ACCEPTED,
    HCA_WRONG_TRANSPORT,
    HCA_WRONG_STATE,
    HCA_WRONG_PKEY,
    HCA_WRONG_SOURCE,
};

/* The facts about a packet that decide whether it is accepted. */
struct hca_offer {
    uint8_t transport;
    bool is_response;
    uint16_t pkey;
    const struct wire_gid *source; /* NULL if the link vouches for it */
    uint16_t source_lid;
};

static inline uint8_t hca_transport(uint8_t type)
{
    /* The table has 256 entries, because a peer may publish any byte as its type. */
    static const uint8_t transports[UINT8_MAX + 1] = {
        WIRE_RC,  WIRE_UC,  WIRE_UD,
        WIRE_XRC, WIRE_XRC, [HCA_RAW] = WIRE_TRANSPORT_MASK /* which no packet has */};

    return transports[type];
}

static inline bool hca_state_receives(enum hca_qp_state state)
{
    return state >= HCA_RTR && state <= HCA_SQE;
}

static inline bool hca_state_sends(enum hca_qp_state state)
{
    return state == HCA_RTS || state == HCA_SQD;
}

static ALWAYS_INLINE enum hca_acceptance hca_accept(const struct hca_qp_shared *qp,
                                                    struct hca_offer offer)
{
    enum hca_qp_state state = atomic_load_explicit(&qp->state, memory_order_acquire);
    uint8_t type = qp->type;

    if (offer.transport != hca_transport(type) ||
        type == (offer.is_response ? HCA_XRC_RECEIVE : HCA_XRC_SEND))
        return HCA_WRONG_TRANSPORT;
    if (!(offer.is_response ? hca_state_sends(state) : hca_state_receives(state)))
        return HCA_WRONG_STATE;
    if (!wire_pkeys_match(offer.pkey, qp->attributes.pkey))
        return HCA_WRONG_PKEY;
    if (type != HCA_UD && offer.source &&
        !wire_path_leads_to(&qp->attributes.path, offer.source, offer.source_lid))
        return HCA_WRONG_SOURCE;
    return HCA_ACCEPTED;
}

/* The offer that a connected QP's requests, or its responses, would make. */
static inline struct hca_offer hca_offer_from(const struct hca_qp_shared *sender, bool is_response)
{
    return (struct hca_offer){hca_transport(sender->type), is_response, sender->attributes.pkey,
                              &sender->attributes.path.local, sender->attributes.path.local_lid};
}

/*
 * Whether a QP lets its peer WRITE, READ, FLUSH or operate atomically. If not, says why. See rxe's
 * check_qp_attr_access() for the rights, and check_resource() for the depth.
 */
static inline bool hca_permits(const struct hca_qp_shared *qp, uint32_t right,
                               struct hca_diagnosis *why)
{
    if (right & ~qp->attributes.access)
        return hca_diagnose(why, HCA_CAUSE_QP_RIGHT, right & ~qp->attributes.access, 0, 0);
    if (right != HCA_REMOTE_WRITE && !qp->attributes.responder_depth)
        return hca_diagnose(why, HCA_CAUSE_READ_DEPTH, 0, 0, 0);
    return true;
}
