/* An entry of a completion queue, and the doorbell that arms the queue. */
#pragma once

#include "wire/mlx5/queues.h"

/* In a queue with entries of twice this size, it is the second half. */
enum { MLX5_COMPLETION_SIZE = 64 };

enum { MLX5_CONSUMED_MASK = 0xffffff };

enum mlx5_completion_kind {
    MLX5_SENT = 0,
    MLX5_GOT_WRITE_IMMEDIATE = 1,
    MLX5_GOT_SEND = 2,
    MLX5_GOT_SEND_IMMEDIATE = 3,
    MLX5_GOT_SEND_INVALIDATE = 4,
    MLX5_RESIZED = 5,
    MLX5_SEND_FAILED = 13,
    MLX5_RECEIVE_FAILED = 14,
    MLX5_NEVER_WRITTEN = 15,
};

enum mlx5_syndrome {
    MLX5_BAD_LENGTH = 0x01,
    MLX5_BAD_OPERATION = 0x02,
    MLX5_BAD_PROTECTION = 0x04,
    MLX5_FLUSHED = 0x05,
    MLX5_BAD_BIND = 0x06,
    MLX5_BAD_RESPONSE = 0x10,
    MLX5_BAD_ACCESS = 0x11,
    MLX5_REMOTE_BAD_REQUEST = 0x12,
    MLX5_REMOTE_BAD_ACCESS = 0x13,
    MLX5_REMOTE_BAD_OPERATION = 0x14,
    MLX5_OUT_OF_RETRIES = 0x15,
    MLX5_OUT_OF_RNR_RETRIES = 0x16,
};

/* What a completion says of a frame. */
struct mlx5_frame_facts {
    uint32_t hash;
    uint16_t checksum; /* the sum of all that follows the Ethernet header */
    uint8_t ip_version, transport;
    bool is_frame, is_fragment, ip_is_right, transport_is_right;
    bool hashes_addresses, hashes_ports;
};

/* A completion may bring its data. So many bytes take the place of its own first fields. */
enum { MLX5_SHORT_DATA = 32 };

struct mlx5_completion {
    uint8_t kind, syndrome;
    uint8_t opcode;      /* of a send entry */
    uint16_t counter;    /* of the send's first block, or of the receive; in an SRQ, its place */
    uint32_t qpn;        /* or a frame's flow tag */
    uint32_t srq_number; /* or the user index, where the card has those */
    uint32_t length;
    uint32_t immediate; /* or the invalidated key, or else the P_Key's index */
    uint64_t time;
    bool is_solicited, has_grh;
    uint32_t source_qpn;
    uint16_t source_lid;
    uint8_t service_level, path_bits; /* on RoCE the first is the kind of packet */
    bool has_vlan;
    uint16_t vlan_tag;
    struct mlx5_frame_facts frame;
    const uint8_t *data; /* `length` bytes; more than MLX5_SHORT_DATA go before the entry */
};

void mlx5_completion_clear(uint8_t entry[MLX5_COMPLETION_SIZE]);

/* Hands the entry over with its last store. `lap` counts how often the queue has wrapped. */
void mlx5_completion_encode(uint8_t *entry, const struct mlx5_completion *completion, uint32_t lap);

/* Where the eight bytes of that doorbell are, in a page of doorbells. */
enum { MLX5_ARMING_AT = 0x20 };

struct mlx5_arming {
    uint32_t consumed;
    bool is_for_solicited;
};

struct mlx5_arming mlx5_arming_decode(const uint8_t doorbell[8]);
