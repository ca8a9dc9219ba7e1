/*
 * The connection manager's management datagrams, and the IP header in their private data. The
 * layouts are those of the InfiniBand specification, volume 1, chapter 12, as Linux's
 * ibta_vol1_c12.h gives them.
 */
#pragma once

#include "wire/address.h"
#include "wire/mad_header.h"

#define WIRE_CM_CLASS       0x07
#define WIRE_CM_MAX_PRIVATE 224
#define WIRE_CM_IP_SIZE     36

/* The attribute ids, as in Linux's ib_cm.h. */
enum wire_cm_kind {
    WIRE_CM_REQ = 0x10,
    WIRE_CM_MRA,
    WIRE_CM_REJ,
    WIRE_CM_REP,
    WIRE_CM_RTU,
    WIRE_CM_DREQ,
    WIRE_CM_DREP,
    WIRE_CM_SIDR_REQ,
    WIRE_CM_SIDR_REP,
};

/* What an MRA or a REJ answers. */
enum wire_cm_subject { WIRE_CM_ABOUT_REQ, WIRE_CM_ABOUT_REP, WIRE_CM_ABOUT_OTHER };

/* The transport type's two bits, then its extension's three: see Linux's cm_req_set_qp_type(). */
enum wire_cm_transport { WIRE_CM_RC = 0, WIRE_CM_UC = 1 << 3, WIRE_CM_XRC = 3 << 3 | 1 };

/* Numbered as in Linux's enum ib_cm_rej_reason. */
enum wire_cm_reason {
    WIRE_REJ_NO_RESOURCES = 3,
    WIRE_REJ_TIMEOUT = 4,
    WIRE_REJ_INVALID_ID = 6,
    WIRE_REJ_INVALID_SERVICE = 8,
    WIRE_REJ_INVALID_TRANSPORT = 9,
    WIRE_REJ_STALE = 10,
    WIRE_REJ_INVALID_GID = 12,
    WIRE_REJ_INVALID_LID = 13,
    WIRE_REJ_INVALID_MTU = 26,
    WIRE_REJ_CONSUMER = 28,
    WIRE_REJ_VENDOR_OPTION = 35,
};

enum wire_sidr_status { WIRE_SIDR_VALID, WIRE_SIDR_UNSUPPORTED, WIRE_SIDR_REJECTED };

/* A message in CPU byte order, as its sender sees things. Fields that its kind lacks are 0. */
struct wire_cm {
    uint16_t kind;
    uint64_t transaction;
    uint32_t sender_id;   /* the request id of a SIDR_REQ */
    uint32_t receiver_id; /* the request id of a SIDR_REP; 0 if the sender never learnt it */
    uint64_t service;     /* REQ, SIDR_REQ, SIDR_REP */
    uint64_t guid;        /* REQ, REP, and a REJ for a timeout */
    uint32_t qpn;         /* REQ, REP, SIDR_REP; in a DREQ, the receiver's */
    uint32_t xrc_qpn;     /* REP, instead of qpn */
    uint32_t qkey;        /* SIDR_REP */
    uint32_t psn;         /* REQ, REP: the first that the sender expects to receive */
    uint16_t pkey;        /* REQ, SIDR_REQ */
    uint16_t reason;      /* REJ; the status of a SIDR_REP */
    uint8_t subject;      /* MRA, REJ */
    uint8_t info_length;  /* REJ: the size of `guid`, if that is given */

    /* REQ and REP. The RNR count is for the receiver's QP. */
    uint8_t responder_depth, requester_depth;
    uint8_t rnr_retry;
    uint8_t flow_control, uses_srq;
    uint32_t ece_vendor, ece_options;

    /* Timeouts are exponents: see wire_timeout(). */
    uint8_t sender_timeout;   /* REQ, MRA: how long the sender may take to answer */
    uint8_t receiver_timeout; /* REQ: how long the receiver may */
    uint8_t ack_timeout;      /* REQ: for the QPs; REP: the sender's delay in acknowledging */

    /* REQ. */
    uint8_t transport;
    uint8_t retry_count;
    uint8_t max_cm_retries;
    uint8_t mtu; /* 1 to 5, for 256 to 4096 bytes */
    uint16_t sender_lid, receiver_lid;
    struct wire_gid sender_gid, receiver_gid;
    uint32_t flow_label;
    uint8_t traffic_class, hop_limit, service_level;
    uint8_t rate, is_subnet_local;

    uint8_t private_data[WIRE_CM_MAX_PRIVATE];
};

/* The bytes of private data in a known kind of message. */
size_t wire_cm_private_size(enum wire_cm_kind kind);
const char *wire_cm_name(enum wire_cm_kind kind);

void wire_cm_encode(const struct wire_cm *message, uint8_t mad[WIRE_MAD_SIZE]);

/* Returns 0, -EBADMSG, or -EOPNOTSUPP for a datagram of another class, version or kind. */
int wire_cm_decode(struct wire_cm *message, const uint8_t *mad, size_t size);

/* Whether a message starts an exchange, and so is addressed by service rather than by id. */
static inline bool wire_cm_is_request(const struct wire_cm *message)
{
    return message->kind == WIRE_CM_REQ || message->kind == WIRE_CM_SIDR_REQ;
}

/* The service id of a port in an IP port space, as in Linux's rdma_get_service_id(). */
static inline uint64_t wire_cm_service(uint16_t space, uint16_t port)
{
    return (uint64_t)space << 16 | port;
}

/* The start of the private data in a request for such a service: Linux's struct cma_hdr. */
struct wire_cm_ip {
    struct wire_gid source, destination; /* of one family */
    uint16_t source_port;
};

void wire_cm_ip_encode(const struct wire_cm_ip *ip, uint8_t bytes[WIRE_CM_IP_SIZE]);

/* Returns 0 or -EBADMSG. */
int wire_cm_ip_decode(struct wire_cm_ip *ip, const uint8_t bytes[WIRE_CM_IP_SIZE]);
