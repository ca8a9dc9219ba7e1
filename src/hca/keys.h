/*
 * The key table: memory regions and windows. The face picks the keys and fills the entries; the
 * engine checks every access against them. Peers may read the table while it changes, so an entry
 * is filled only while it is not valid.
 */
#pragma once

#include "hca/diagnosis.h"

#include <stdatomic.h>

struct hca;
struct hca_qp;

enum hca_access {
    HCA_LOCAL_WRITE = 1 << 0,
    HCA_REMOTE_WRITE = 1 << 1,
    HCA_REMOTE_READ = 1 << 2,
    HCA_REMOTE_ATOMIC = 1 << 3,
    HCA_MAY_BIND = 1 << 4,
    HCA_ZERO_BASED = 1 << 5, /* in a bind: the window's addresses start at 0 */
    HCA_REMOTE_ACCESS = HCA_REMOTE_WRITE | HCA_REMOTE_READ | HCA_REMOTE_ATOMIC,
};

enum hca_key_kind {
    HCA_KEY_FREE,
    HCA_KEY_REGION,
    HCA_KEY_FAST_REGION, /* a region that work requests may invalidate */
    HCA_KEY_WINDOW_1,
    HCA_KEY_WINDOW_2,
};

/* How the bytes behind a key are reached. The last two are flags, and may go together. */
enum hca_backing {
    HCA_BACKING_LINEAR,  /* at `base` in this process */
    HCA_BACKING_GUARDED, /* they may be unmapped or protected: see hca_face.copy_guarded */
    HCA_BACKING_PAGED,   /* wherever hca_face.translate says */
};

struct hca_key {
    atomic_bool valid;
    uint8_t kind;
    uint8_t backing;
    uint8_t access;
    atomic_bool is_shared; /* peers can map its whole pages; a window inherits this */
    bool is_on_demand;     /* the face's */
    uint32_t key;
    uint32_t pd;
    uint32_t handle;     /* the face's; a window inherits its region's */
    uint32_t qpn;        /* a type 2 window: the QP that bound it */
    uint32_t region;     /* a window: the slot of its region */
    uint32_t windows;    /* a region: how many are bound to it */
    uint32_t local_flip; /* the bits of the low byte in which its lkey differs from `key` */
    uint64_t iova, length;
    uint64_t base; /* what `iova` stands for */
};

/* Makes a key's top 24 bits say nothing about its slot. All zeroes: they are the slot. */
struct hca_key_cipher {
    uint32_t rounds[4];
};

struct hca_key_table {
    struct hca_key *entries;
    uint32_t count; /* a power of two; a slot's higher bits are ignored */
    struct hca_key_cipher cipher;
};

/* The key for a slot, with `tag` as its low byte; and the slot that a key names. */
uint32_t hca_key_for_slot(const struct hca_key_table *table, uint32_t slot, uint8_t tag);
uint32_t hca_key_slot(const struct hca_key_table *table, uint32_t key);

/* Who wants to touch what. No right at all means a local read. */
struct hca_key_use {
    uint32_t key;
    uint32_t pd, qpn;
    uint32_t right;
    uint64_t address, length;
};

/* The one rule of memory protection. Returns the entry, or NULL and the reason. */
const struct hca_key *hca_key_check(const struct hca_key_table *table,
                                    const struct hca_key_use *use, struct hca_diagnosis *why);

/* The same for a local key, with no reason. It looks at `*slot_hint` first, and updates that. */
const struct hca_key *hca_key_check_local(const struct hca_key_table *table,
                                          const struct hca_key_use *use, uint32_t *slot_hint);

/* Makes a filled entry valid. */
static inline void hca_key_publish(struct hca_key *entry)
{
    atomic_store_explicit(&entry->valid, true, memory_order_release);
}

/* Makes an entry invalid, and unbinds a window. On return nothing more lands through it. */
void hca_key_withdraw(struct hca *hca, struct hca_key *entry);

/* Unbinds the type 2 windows that a QP bound. */
void hca_keys_forget_qp(struct hca_qp *qp);

/* What work requests do to keys. On failure the QP's finding says why. */
bool hca_key_invalidate(struct hca_qp *qp, uint32_t pd, uint32_t key);
bool hca_key_bind(struct hca_qp *qp, const struct hca_bind *bind);
