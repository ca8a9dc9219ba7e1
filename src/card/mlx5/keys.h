/*
 * Memory keys. A key's context gives its range and rights, and its *list* says where its bytes are:
 * pages by bus address, or pieces of other keys. A key without a list covers bus addresses.
 */
#pragma once

#include "card/mlx5/inside.h"
#include "mlx5/key.h"

enum {
    CX5_MAX_KEY_DEPTH = 4,
    CX5_LOG_MAX_INDIRECT_PIECES = 12,
    CX5_ENTRY_KEY = 0x200, /* the card's own, for the bytes of a send entry */
};

struct cx5_key {
    struct cx5_object object; /* the engine's entry, and not the context, says if it is free */
    uint32_t units;           /* that its list has room for */
    uint8_t *list;            /* NULL until something is put there */
};

/* keys.c */

fw_handler cx5_create_key;
void cx5_open_keys(struct cx5 *card);
struct hca_key *cx5_key_entry(const struct cx5_key *key);

/* Returns a defect, or NULL. */
const char *cx5_check_key_context(const struct cx5 *card, const uint8_t *context);

/* Returns false if memory is short. */
bool cx5_key_make_list(struct cx5_key *key);

/* Makes the engine's entry follow the context. */
void cx5_key_apply(struct cx5_key *key);

/* Puts a send entry's bytes behind CX5_ENTRY_KEY, until the next call. */
void cx5_expose_entry(struct cx5 *card, const uint8_t *entry, size_t size, uint32_t pd);

/* See struct hca_memory. */
void *cx5_locate(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                 uint32_t *length, bool writing);

/* key_change.c */

struct cx5_qp;

/* Carries out a UMR entry. On failure cx5_diagnose() says why. */
enum hca_status cx5_change_key(struct cx5_qp *qp, const struct mlx5_send *send,
                               const uint8_t *entry);

/* diversion.c */

/* Before the engine gets a packet of a QP, and after. */
void cx5_divert(struct cx5_qp *qp, const struct wire_packet *packet);
void cx5_end_diversion(struct cx5 *card);

/* Returns the place that the engine is to use for these bytes of the guest. */
uint8_t *cx5_diverted(struct cx5 *card, uint8_t *bytes, uint32_t length);

/* Before a completion: returns the bytes that go into it, if `room` takes them; or NULL. */
const uint8_t *cx5_take_diverted(struct cx5 *card, uint32_t length, uint32_t room);
