/*
 * The key table: memory regions and windows. The face picks the keys and fills the entries; the
 * engine checks every access against them. Peers may read the table while it changes, so an entry
 * is filled only while it is not valid.
 */
#pragma once

#include "hca/diagnosis.h"

struct hca;
struct hca_qp;

#define HCA_MEMORY_KINDS 8

/*
 * A kind of registered memory. A key names its kind by an index, and index 0 is plain memory, for
 * which all three functions are NULL.
 */
struct hca_memory {
    /*
     * Finds the byte at a position of the key, or returns NULL. Lowers `length` to what is
     * contiguous there. Without this function a position is an address, and peers may copy
     * directly.
     */
    void *(*locate)(const struct hca_memory *kind, const struct hca_key *key, uint64_t position,
                    uint32_t *length, bool writing);

    /* For bytes that may be unmapped or protected: a copy that fails where memcpy would fault. */
    bool (*copy)(void *to, const void *from, size_t length);

    /* Goes with `copy`. Whether an atomic instruction may be used on an aligned word. */
    bool (*is_writable)(void *word);
};

struct hca_key_table {
    struct hca_key *entries;
    uint32_t count; /* a power of two; a slot's higher bits are ignored */
    struct hca_key_cipher cipher;
    const struct hca_memory *kinds; /* HCA_MEMORY_KINDS of them */
};

static inline const struct hca_memory *hca_key_memory(const struct hca_key_table *table,
                                                      const struct hca_key *key)
{
    return &table->kinds[key->memory % HCA_MEMORY_KINDS];
}

/* Where an address that the key permits lies in the key's memory. */
static inline uint64_t hca_key_position(const struct hca_key *key, uint64_t address)
{
    return key->base + (address - key->iova);
}

/* The key for a slot, with `tag` as its low byte; and the slot that a key names. */
uint32_t hca_key_for_slot(const struct hca_key_table *table, uint32_t slot, uint8_t tag);
uint32_t hca_key_slot(const struct hca_key_table *table, uint32_t key);

/* An access through a key. A `right` of 0 means a local read. */
struct hca_key_use {
    uint32_t key;
    uint32_t pd, qpn;
    uint32_t right;
    uint64_t address, length;
};

/* The one rule of memory protection. Returns the entry, or NULL and the reason. */
const struct hca_key *hca_key_check(const struct hca_key_table *table,
                                    const struct hca_key_use *use, struct hca_diagnosis *why);

/* The same, but faster for a key that was used last: it looks at `*slot` first, and updates that.
 */
const struct hca_key *hca_key_check_hinted(const struct hca_key_table *table,
                                           const struct hca_key_use *use, uint32_t *slot,
                                           struct hca_diagnosis *why);

/*
 * Copies between a buffer and the bytes that a use names: into them if it has a right to write.
 * For a face that moves data itself. Returns false, and the reason, if they cannot be reached.
 */
bool hca_key_copy(const struct hca_key_table *table, struct hca_key_use use, void *buffer,
                  struct hca_diagnosis *why);

/* Makes a filled entry valid. */
static inline void hca_key_publish(struct hca_key *entry)
{
    atomic_store_explicit(&entry->valid, true, memory_order_release);
}

/* Makes an entry invalid, and unbinds a window. After it returns, no copy can use the key. */
void hca_key_withdraw(struct hca *hca, struct hca_key *entry);

/* Unbinds the type 2 windows that a QP bound. */
void hca_keys_forget_qp(struct hca_qp *qp);

/* What work requests do to keys. On failure the QP's diagnosis says why. */
bool hca_key_invalidate(struct hca_qp *qp, uint32_t pd, uint32_t key);
bool hca_key_bind(struct hca_qp *qp, const struct hca_bind *bind);
