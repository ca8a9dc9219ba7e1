/* Raw packet QPs, their flows, and frames to test them with. */
#pragma once

#include "conform/work.h"

enum { OUTLET_SLOTS = 64, SLOT_SIZE = 2048, ETHERNET_SIZE = 14, VLAN_SIZE = 4, FCS_SIZE = 4 };

/* Zero means the usual value. */
struct frame_options {
    bool is_ipv6, is_tcp, is_unicast;
    uint16_t vlan_tag;
    uint8_t host;  /* the last byte of its source address */
    uint16_t port; /* its destination */
    size_t payload;
    uint32_t seed; /* of the payload, as for fill() */
};

/* One from this run's own MAC, between documentation addresses, with right checksums. */
struct frame {
    size_t size, network, transport, payload; /* the last three are offsets */
    bool is_ipv6, is_tcp;
    uint8_t bytes[SLOT_SIZE];
};

#define FRAME(...) make_frame((struct frame_options){__VA_ARGS__})
struct frame *make_frame(struct frame_options options);

/* Brings the lengths and checksums up to date. */
void seal_frame(struct frame *frame);
void put_number(uint8_t *at, uint32_t value, size_t size);

/* A QP or a work queue, with a CQ and a buffer of OUTLET_SLOTS slots and as many bytes for sending.
 */
struct outlet {
    struct ibv_qp *qp;
    struct ibv_wq *wq;
    struct ibv_cq *cq, *send_cq;
    struct ibv_mr *mr;
    uint8_t *slots, *source;
};

/* Skips the check unless the device steers frames. All processes call this together, first. */
void need_frames(void);

/* These have all their receives posted. `init` needs only what is special; it may name the CQ. */
#define OUTLET(...) open_outlet((struct ibv_qp_init_attr_ex){__VA_ARGS__})
struct outlet *open_outlet(struct ibv_qp_init_attr_ex init);
struct outlet *open_work_queue(uint32_t flags);

/* A signaled SEND of a copy of the frame, for the caller to alter and post. */
struct ibv_send_wr *frame_request(struct outlet *outlet, const struct frame *frame);
struct ibv_wc post_frame(struct outlet *outlet, struct ibv_send_wr *wr);
void send_frame(struct outlet *outlet, const struct frame *frame);

/* These pass over frames of strangers, which a real port may hear. */
bool poll_frame(struct outlet *outlet, struct ibv_wc *wc);
struct ibv_wc expect_frame(struct outlet *outlet, const struct frame *frame);
void expect_no_frame(struct outlet *outlet);

/* A flow as it is being put together. It starts with a specification for this run's MAC. */
struct flow_request {
    struct ibv_flow_attr attr;
    struct ibv_flow_spec_eth link;
    uint8_t room[256];
};

struct flow_request *flow_request(uint16_t priority);
#define ADD_SPEC(request, spec) add_spec(request, &(spec), sizeof(spec))
void add_spec(struct flow_request *request, const void *spec, uint16_t size);
struct ibv_flow *make_flow(struct ibv_qp *qp, struct flow_request *request);

/* An outlet that gets all of this run's frames in B, and none in the other processes. */
struct outlet *listening(struct outlet *outlet);
