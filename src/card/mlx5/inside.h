/*
 * This folder is a ConnectX-5 with one port, for Ethernet or InfiniBand. Its driver makes *objects*
 * by commands (objects.h), and then talks through queues in its own memory. QPs are the engine's
 * (qp.h). Ethernet has queues of its own, behind flow tables (ethernet.h).
 *
 * Invariants:
 *   - The guest is not trusted. What is read from its memory is copied first and checked second.
 *   - An object points only at CQs and SRQs, which cannot be destroyed while it does. Any other is
 *     looked up by its number at each use.
 *   - The ownership bit of a command, a CQE or an EQE is written after the rest.
 *
 * All of this happens on one thread, so there is no lock.
 */
#pragma once

#include "card/mlx5/card.h"
#include "card/mlx5/objects.h"
#include "wire/mlx5/send_entry.h"

enum {
    CX5_LOG_COMMANDS = 5,
    CX5_UAR_SIZE = 4096,
    CX5_LOG_BLUEFLAME_SIZE = 9,
    CX5_LOG_MAX_LARGE_SEND = 17,
    CX5_LOG_MAX_GROUPS = 8,
    CX5_MAX_GROUP_QPS = 48,
    CX5_MAX_FIRMWARE_PAGES = 4096,
    CX5_MAX_DIVERTED = 64, /* bytes */
};

enum cx5_phase { CX5_DISABLED, CX5_ENABLED, CX5_OPEN };

struct cx5_command_queue {
    uint64_t address;
    bool has_address;
    uint32_t rung;  /* a bit for each entry that waits */
    uint64_t since; /* the oldest of them; TIME_NEVER until the next look at the time */
};

struct cx5_pages {
    uint32_t count;
    bool has_asked; /* by an event, which the driver has not answered yet */
    uint64_t addresses[CX5_MAX_FIRMWARE_PAGES];
};

/* What the driver has set of the port, beyond a struct port. */
struct cx5_port {
    bool has_roce;
    uint16_t mtu;      /* of the vport; only reported */
    uint32_t qp0, qp1; /* 0 if there is none */
    struct cx5_source {
        uint8_t mac[WIRE_MAC_SIZE];
        bool has_vlan;
        uint16_t vlan;
    } sources[PORT_MAX_GIDS];
    char description[SUBNET_TEXT_SIZE];

    uint32_t attachment_count;
    struct cx5_attachment {
        struct wire_gid group;
        uint32_t qpn;
    } attachments[CX5_MAX_GROUP_QPS << CX5_LOG_MAX_GROUPS];

    uint32_t root_table; /* of the flow tables; 0 if there is none */
    uint32_t flow_entries;
    struct traffic roce[2][2]; /* by whether it was sent, and whether to a group */
};

/* See diversion.c. */
struct cx5_diversion {
    bool is_on, swaps;
    uint32_t size, piece_count;
    struct iovec pieces[CX5_MAX_DIVERTED];
    _Alignas(uint64_t) uint8_t bytes[CX5_MAX_DIVERTED];
};

struct cx5 {
    struct chassis chassis;
    struct cx5_command_queue commands;
    enum cx5_phase phase;
    struct cx5_pages pages;
    bool swaps_atomics; /* the guest's byte order is not ours */

    /* These exist from INIT_HCA to TEARDOWN_HCA. */
    struct cx5_table tables[CX5_KINDS];
    struct cx5_port port;
    uint64_t list_bytes; /* of all keys together */
    struct cx5_diversion diversion;

    struct list eqs;
    struct list moderated_cqs; /* whose event waits for its period */
    struct list failed_qps;    /* polled for receives to flush, which have no doorbell */
    struct list rung_sqs;
    uint64_t next_watch;
    uint32_t arming_words[CX5_UARS]; /* a CQ doorbell's first word, until the second comes */

    uint8_t entry_bytes[MLX5_MAX_ENTRY_SIZE]; /* behind CX5_ENTRY_KEY */
    uint8_t outgoing[1 << CX5_LOG_MAX_LARGE_SEND];
};

static inline struct cx5 *cx5_of(const struct chassis *chassis)
{
    return container_of(chassis, struct cx5, chassis);
}

#define cx5_diagnose(card, ...) chassis_diagnose(&(card)->chassis, __VA_ARGS__)

/* card.c */

/* Forgets what INIT_HCA set up, and all that was made since. */
void cx5_close(struct cx5 *card);

/* pci.c. The functions are those of struct pci_function_ops. */
extern const uint16_t cx5_firmware_version[3];
enum { CX5_DEVICE_ID = 0x1017 };
uint32_t cx5_region_size(uint32_t region);
void cx5_read(struct pci_function *function, uint32_t region, uint32_t offset, uint8_t *bytes,
              uint32_t size);
void cx5_write(struct pci_function *function, uint32_t region, uint32_t offset,
               const uint8_t *bytes, uint32_t size);
void cx5_reset(struct pci_function *function);

/* command_queue.c. The second returns when to call again, or TIME_NEVER. */
void cx5_ring_commands(struct cx5 *card, uint32_t entries);
uint64_t cx5_run_commands(struct cx5 *card, uint64_t now);

/* commands.c */
void cx5_interpret(struct fw_command *command);

/* firmware.c */
fw_handler cx5_enable, cx5_disable, cx5_open, cx5_tear_down, cx5_query_interface, cx5_set_interface,
    cx5_query_adapter, cx5_do_nothing, cx5_note_driver;

/* capabilities.c */
fw_handler cx5_query_capabilities, cx5_set_capabilities;

/* pages.c */
fw_handler cx5_query_pages, cx5_manage_pages;
bool cx5_check_pages(struct fw_command *command); /* whether it has enough for INIT_HCA */
void cx5_ask_for_pages(struct cx5 *card);         /* by an event, if its needs have changed */

/* port.c */
fw_handler cx5_query_port_state, cx5_query_vport, cx5_modify_vport, cx5_query_pkeys,
    cx5_set_address, cx5_query_traffic, cx5_answer_mad;

void cx5_put_traffic(uint8_t *bytes, struct traffic traffic);

/* Gives a path from the port's GID table the MAC and VLAN of that entry. */
void cx5_complete_source(const struct cx5 *card, struct wire_path *path);

/* registers.c */
fw_handler cx5_access_register;

/* groups.c */
fw_handler cx5_attach, cx5_detach;

/* Walks the QPs of a multicast group, from a cursor of 0. Returns 0 after the last. */
uint32_t cx5_next_member(const struct cx5 *card, const struct wire_gid *group, uint32_t *cursor);
void cx5_leave_groups(struct cx5 *card, uint32_t qpn);
