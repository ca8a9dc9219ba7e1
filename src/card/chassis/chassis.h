/*
 * This folder is what every model of card has: a PCI function, an adapter with one shard, and one
 * port with its link. A model embeds a `struct chassis`, and adds its registers, commands and
 * queues.
 *
 * Invariants:
 *   - The port has one link layer for its whole life.
 *   - What the card sends to itself waits in a queue, so nothing arrives inside the call that sent
 *     it.
 *
 * All of this happens on one thread, so there is no lock.
 */
#pragma once

#include "adapter/adapter.h"
#include "base/log.h"
#include "card/pci/function.h"
#include "link/ether/queue.h"
#include "wire/frame.h"

#include <inttypes.h>

enum {
    MEMORY_GUEST = 1,    /* the kind of memory behind a driver's keys */
    MAX_PORT_MTU = 9900, /* for a frame with its FCS */
    DEFAULT_PORT_MTU = 1500 + WIRE_ETHERNET_SIZE + WIRE_VLAN_SIZE + WIRE_FCS_SIZE,
    FROM_THE_WIRE = 0, /* as a frame's sender */
};

struct chassis;

struct chassis_ops {
    struct pci_function_ops pci;
    const struct hca_face *face;
    struct hca_memory guest_memory;

    void (*link_changed)(struct chassis *chassis, bool is_up);

    /* For Ethernet. A frame's sender is FROM_THE_WIRE, or what the model gave when it sent it. */
    link_send *transmit_frame;
    bool (*has_mac)(const struct chassis *chassis, const uint8_t mac[WIRE_MAC_SIZE]);
    void (*receive_frame)(struct chassis *chassis, const struct wire_frame *frame,
                          const uint8_t *bytes, size_t size, uint32_t sender);

    /* For InfiniBand. */
    link_send *transmit_packet;
    void (*receive_packet)(struct chassis *chassis, const struct wire_packet *packet,
                           const struct wire_path *path);
    void (*port_event)(struct chassis *chassis, enum port_event event);
};

struct traffic {
    uint64_t frames, bytes;
};

struct wire_traffic {
    struct traffic all, broadcasts, multicasts; /* bytes include the FCS */
};

struct frame_statistics {
    struct wire_traffic received, sent;
    uint32_t bad_lengths, dropped_sends;
};

/* What the user chooses. The settings must outlive the card. */
struct chassis_choices {
    const struct settings *settings;
    uint8_t mac[WIRE_MAC_SIZE];
    bool joins_fabric;
};

struct chassis {
    struct pci_function function;
    const struct chassis_ops *ops;
    uint16_t device_id;
    uint8_t mac[WIRE_MAC_SIZE];
    struct shard *shard;
    struct link *link;
    struct port port;
    struct adapter_face face;
    struct hca_memory memory_kinds[HCA_MEMORY_KINDS];

    /* These are the driver's to set, or to clear. */
    bool is_open; /* packets may flow */
    uint16_t mtu; /* for a frame with its FCS */
    struct frame_statistics statistics;
    struct ether_queue loopback; /* each frame comes after its sender */

    char diagnosis[200]; /* see chassis_diagnose() */
};

/* chassis.c */

/* For a zeroed chassis at the start of memory from malloc(). Returns 0 or a negative errno. */
int chassis_init(struct chassis *chassis, const struct chassis_ops *ops, uint16_t device_id,
                 const struct chassis_choices *choices);

/* Opens the link to its fabric, for chassis_plug(). Returns 0 or a negative errno. */
int chassis_open_bridge(struct chassis *chassis, struct link **link);
void chassis_plug(struct chassis *chassis, struct link *link);

/* Resets the card, and frees it. */
void chassis_destroy(struct chassis *chassis);

/* Forgets the port's addresses and the keys, and takes the link down. */
void chassis_close(struct chassis *chassis);

uint64_t chassis_guid(const struct chassis *chassis);

/* Raises the event if the link has come up or gone down. */
void chassis_follow_carrier(struct chassis *chassis);

/* Gives the engine a turn. Returns whether senders that have waited for room should try again. */
bool chassis_run_engine(struct chassis *chassis);

/* Ends a turn. Returns when the next is due: 0, a time, or TIME_NEVER. */
uint64_t chassis_settle(struct chassis *chassis, uint64_t now, bool has_waiting_senders);

/* Whether a sender should wait for room. `destination` is a MAC, or NULL if that is not known. */
bool chassis_is_congested(const struct chassis *chassis, const uint8_t *destination);

/*
 * Records why something failed. A caller further up, which knows the command or WQE that it was
 * for, puts that in the log. Returns false.
 */
bool chassis_diagnose(struct chassis *chassis, const char *format, ...) PRINTF_LIKE(2, 3);

/* Why a QP's request failed. The card's diagnosis of memory out of reach is the more exact. */
const char *chassis_explain(struct chassis *chassis, const struct hca_qp *qp);

/* The same for a send, which may have failed at the peer. `defect` is the entry's own, or NULL. */
const char *chassis_explain_send(struct chassis *chassis, const struct hca_qp *qp,
                                 enum hca_status status, const char *defect);

/* Like dma_span(), but a failure is diagnosed. */
uint8_t *chassis_span(struct chassis *chassis, uint64_t address, uint32_t *length, bool writing);

/* Copies between a buffer and what a key names, or returns false after chassis_diagnose(). */
bool chassis_copy(struct chassis *chassis, const struct hca_sge *sge, uint32_t pd, uint8_t *buffer,
                  bool to_guest);

/* Puts a frame into a receive. On failure chassis_diagnose() says why. */
enum hca_status chassis_scatter(struct chassis *chassis, const struct hca_receive *receive,
                                uint8_t *bytes, size_t size);

/* Whether it is to be as awkward as hardware may be. */
static inline bool chassis_is_strict(const struct chassis *chassis)
{
    return chassis->shard->adapter->config.settings->strict;
}

static inline bool chassis_is_infiniband(const struct chassis *chassis)
{
    return chassis->shard->adapter->config.settings->link_layer == LAYER_INFINIBAND;
}

/* frames.c: an Ethernet port. */

enum frame_flag {
    FRAME_IS_ROCE = 1 << 0,
    FRAME_MAY_LOOP = 1 << 1,  /* if it is for this port, or for a group. RoCE always may. */
    FRAME_MUST_LOOP = 1 << 2, /* whatever its address */
};

/* Who sends a frame, and how. */
struct frame_source {
    const char *kind; /* of queue, for the log */
    uint32_t number;
    uint32_t sender; /* for `receive_frame`, if it loops back */
    unsigned flags;
};

/* Whether it is open, and its link has a carrier. */
bool chassis_has_carrier(const struct chassis *chassis);

/* Sends a frame, whose buffer must have room for padding. Returns false if it is lost. */
bool chassis_send_frame(struct chassis *chassis, struct frame_source source, uint8_t *frame,
                        size_t size);

/* Sends a packet of the engine as a frame. Returns its size, 0 if it is lost, or -EAGAIN. */
int chassis_send_roce(struct chassis *chassis, uint32_t qpn, uint16_t source_port,
                      const struct wire_path *path, const struct wire_packet *packet,
                      const struct iovec *pieces, unsigned count);

/* Reads the packet of a RoCE frame. A bad one is logged and counted. */
bool chassis_decode_roce(struct chassis *chassis, const struct wire_frame *frame,
                         const uint8_t *bytes, struct wire_packet *packet);

/* Takes a frame from the link. */
void chassis_receive_frame(struct chassis *chassis, const uint8_t *frame, size_t size);

/* Delivers what the port has sent to itself. Returns whether that ended congestion. */
bool chassis_deliver_loopback(struct chassis *chassis);

/* offloads.c */

/* What a send entry asks the card to do to its frame. */
struct frame_work {
    bool fills_ip_checksum, fills_transport_checksum;
    bool inserts_vlan;
    uint16_t vlan_tag;
    bool is_large;                      /* it is to be cut into TCP segments */
    uint16_t header_size, segment_size; /* a header size of 0 is read from the frame */
};

/*
 * Sends one frame of at most MAX_PORT_MTU bytes, or the segments of a large one, and adds them to
 * `sent`. On failure chassis_diagnose() says why.
 */
enum hca_status chassis_send_with_offloads(struct chassis *chassis, struct frame_source source,
                                           const struct frame_work *work, const uint8_t *bytes,
                                           size_t size, struct traffic *sent);

/* packets.c: an InfiniBand port. */

/* Returns false if the packet is lost. */
bool chassis_send_packet(struct chassis *chassis, uint32_t qpn, struct wire_path path,
                         const struct wire_packet *packet, const struct iovec *pieces,
                         unsigned count);

/* Before QP0 or QP1 gets a packet: QP0 checks no key, and QP1 is in all the port's partitions. */
void chassis_admit_management(struct chassis *chassis, struct hca_qp *qp,
                              struct wire_packet *packet);

/* Has the port's own agent turn a request into its answer. Returns why it cannot, or NULL. */
const char *chassis_answer_mad(struct chassis *chassis, uint8_t *mad, bool ignores_key);

/* Gives a QP the P_Key that now stands at its index. */
void chassis_follow_pkeys(struct chassis *chassis, struct hca_qp *qp);

void chassis_follow_subnet_link(struct chassis *chassis);
