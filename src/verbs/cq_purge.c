/*
 * Dropping a QP's entries from a CQ. To sweep a long CQ for each of many QPs would be quadratic. So
 * the first purge chains the entries by QP number, and each purge leaves holes, which polls skip.
 * The chains last until those entries are gone. The oldest entry is never a hole.
 */
#include "verbs/cq.h"

#include <stdlib.h>

enum {
    SHORT_CQ = 64,
    MAX_LOAD = 4,      /* entries for each chain */
    HOLE = UINT32_MAX, /* as a QP number */
};

/*
 * Entries have serial numbers, from 1. A chain links the entries whose QP numbers hash alike, from
 * the newest to the oldest. It ends at a serial number that has left the CQ.
 */
struct cq_chains {
    uint32_t oldest_serial;
    uint32_t chained; /* how many entries, from the oldest, are in chains */
    uint32_t count;
    uint32_t newest[];
};

static void forget_chains(struct cq *cq)
{
    free(cq->chains);
    cq->chains = NULL;
}

/* Closes the holes, and drops the entries of a QP or of an XRC SRQ. */
static void sweep(struct cq *cq, uint32_t qpn, const struct receive_queue *receives)
{
    uint32_t kept = 0;

    for (uint32_t age = 0; age < cq->count; age++) {
        const struct cq_entry *entry = cq_entry_at(cq, age);

        if (entry->wc.qp_num == HOLE)
            continue;
        if (receives ? entry->receives == receives : entry->wc.qp_num == qpn)
            cq_entry_free_slot(entry);
        else
            *cq_entry_at(cq, kept++) = *entry;
    }
    cq->count = cq->gauges->entries = kept;
    cq->gauges->holes = 0;
    forget_chains(cq);
}

void cq_close_holes(struct cq *cq)
{
    if (cq->chains)
        sweep(cq, HOLE, NULL);
}

static void skip_holes(struct cq *cq)
{
    struct cq_chains *chains = cq->chains;

    for (; chains->chained && cq_entry_at(cq, 0)->wc.qp_num == HOLE; cq->gauges->holes--) {
        cq_drop_oldest(cq);
        chains->oldest_serial++;
        chains->chained--;
    }
    if (!chains->chained)
        forget_chains(cq);
}

RARE void cq_chained_entry_taken(struct cq *cq)
{
    cq->chains->oldest_serial++;
    cq->chains->chained--;
    skip_holes(cq);
}

static uint32_t *chain_of(struct cq_chains *chains, uint32_t qpn)
{
    return &chains->newest[(uint64_t)(qpn * 0x9e3779b1U) * chains->count >> 32];
}

/* Returns false for lack of memory. */
static bool chain_all(struct cq *cq)
{
    if (cq->chains && cq->count / MAX_LOAD > cq->chains->count)
        cq_close_holes(cq);
    if (!cq->chains) {
        if (!(cq->chains = calloc(1, sizeof(*cq->chains) + cq->count * sizeof(uint32_t))))
            return false;
        *cq->chains = (struct cq_chains){.oldest_serial = 1, .count = cq->count};
    }
    for (struct cq_chains *chains = cq->chains; chains->chained < cq->count; chains->chained++) {
        struct cq_entry *entry = cq_entry_at(cq, chains->chained);
        uint32_t *newest = chain_of(chains, entry->wc.qp_num);

        entry->older = *newest;
        *newest = chains->oldest_serial + chains->chained;
    }
    return true;
}

void cq_purge_qp(struct cq *cq, uint32_t qpn)
{
    if (cq->count <= SHORT_CQ || !chain_all(cq)) {
        sweep(cq, qpn, NULL);
        return;
    }

    struct cq_chains *chains = cq->chains;
    uint32_t *link = chain_of(chains, qpn);

    for (uint32_t newer = chains->chained, age; (age = *link - chains->oldest_serial) < newer;
         newer = age) {
        struct cq_entry *entry = cq_entry_at(cq, age);

        if (entry->wc.qp_num != qpn) {
            link = &entry->older;
            continue;
        }
        cq_entry_free_slot(entry);
        entry->wc.qp_num = HOLE;
        cq->gauges->holes++;
        *link = entry->older;
    }
    skip_holes(cq);
}

void cq_purge_srq(struct cq *cq, const struct receive_queue *receives)
{
    if (receives->touched != receives->free_count + receives->posted_count)
        sweep(cq, HOLE, receives);
}
