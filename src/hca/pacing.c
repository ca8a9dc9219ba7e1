#include "hca/pacing.h"

enum { SMALLEST_WINDOW = 8, FIRST_WINDOW = 16, LARGEST_WINDOW = 256, WARY_PACKETS = 1 << 16 };

#define FIRST_PROBE_DELAY MILLISECOND

void pacing_start(struct hca_pacing *pacing)
{
    *pacing = (struct hca_pacing){
        .window = FIRST_WINDOW,
        .threshold = LARGEST_WINDOW,
        .probe_delay = FIRST_PROBE_DELAY,
    };
}

void pacing_acknowledged(struct hca_pacing *pacing, uint32_t packets)
{
    uint32_t growth = packets;

    if (pacing->window >= pacing->threshold) {
        pacing->credit += packets;
        growth = pacing->credit / pacing->window;
        pacing->credit %= pacing->window;
    }
    pacing->window = MIN(pacing->window + growth, (uint32_t)LARGEST_WINDOW);
    pacing->wary -= MIN(pacing->wary, packets);
    pacing->probe_delay = FIRST_PROBE_DELAY;
}

void pacing_lost(struct hca_pacing *pacing)
{
    pacing->window = pacing->threshold = MAX(pacing->window / 2, SMALLEST_WINDOW);
    pacing->credit = 0;
    pacing->wary = WARY_PACKETS;
}

void pacing_silent(struct hca_pacing *pacing)
{
    pacing_lost(pacing);
    pacing->window = SMALLEST_WINDOW;
    pacing->probe_delay = MIN(2 * pacing->probe_delay, 60 * SECOND);
}

uint64_t pacing_next_probe(const struct hca_pacing *pacing, uint64_t now, uint64_t limit)
{
    return pacing->wary ? MIN(now + pacing->probe_delay, limit) : limit;
}
