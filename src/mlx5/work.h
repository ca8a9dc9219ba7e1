/* What a send entry asks of the engine, and what the engine's completion becomes. */
#pragma once

#include "hca/work.h"
#include "port/port.h"
#include "wire/mlx5/completion.h"
#include "wire/mlx5/send_entry.h"

/* Adds the port's side to the path of an entry's address vector. */
struct mlx5_flaw fw_complete_path(const struct port *port, struct wire_path *path);

/* Where the engine finds the bytes that an entry holds itself. */
struct fw_entry_copy {
    const uint8_t *bytes;
    uint64_t address; /* of those bytes, under the key */
    uint32_t key;     /* needed only if they are not the whole payload */
};

/* For a flawless entry. `list` gets its SGEs. A datagram's path stays in the entry. */
void fw_request_of(struct hca_send *send, const struct mlx5_send *entry, bool is_datagram,
                   struct fw_entry_copy copy, struct hca_sge *list);

/* The opcode that an entry would have had. */
uint8_t fw_opcode_of(const struct hca_send *send);

enum hca_status fw_status_of(struct mlx5_flaw flaw);

/* Fills in what the completion itself says. */
struct mlx5_completion fw_completion_of(const struct hca_completion *completion);
