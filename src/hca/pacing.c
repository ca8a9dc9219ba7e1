#include "hca/pacing.h"

enum {
    SMALLEST_WINDOW = 8,
    FIRST_WINDOW = 16,
    LARGEST_WINDOW = 256,
    WARY_PACKETS = 1 << 16,
    ROUND_TRIPS_TO_PROBE = 3,
    SMOOTHING = 8,
};

#define SHORTEST_PROBE_DELAY MILLISECOND
#define LONGEST_PROBE_DELAY  (60 * SECOND)

void pacing_start(struct hca_pacing *pacing)
{
    *pacing = (struct hca_pacing){
        .window = FIRST_WINDOW,
        .threshold = LARGEST_WINDOW,
        .probe_delay = SHORTEST_PROBE_DELAY,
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
    pacing->timed -= MIN(pacing->timed, packets);
}

void pacing_lost(struct hca_pacing *pacing)
{
    pacing->window = pacing->threshold = MAX(pacing->window / 2, SMALLEST_WINDOW);
    pacing->credit = 0;
    pacing->wary = WARY_PACKETS;
    pacing->is_timing = false; /* an ACK could now be for either of two sendings */
}

void pacing_silent(struct hca_pacing *pacing)
{
    pacing_lost(pacing);
    pacing->window = SMALLEST_WINDOW;
    pacing->probe_delay = MIN(2 * pacing->probe_delay, LONGEST_PROBE_DELAY);
}

void pacing_clock(struct hca_pacing *pacing, uint64_t now, uint32_t outstanding)
{
    if (pacing->is_timing && !pacing->timed) {
        uint64_t sample = now - pacing->timed_since, before = pacing->round_trip;

        pacing->round_trip = before ? before - before / SMOOTHING + sample / SMOOTHING : sample;
        pacing->probe_delay = MAX(ROUND_TRIPS_TO_PROBE * pacing->round_trip, SHORTEST_PROBE_DELAY);
        pacing->is_timing = false;
    }
    if (!pacing->is_timing && outstanding) {
        pacing->is_timing = true;
        pacing->timed = outstanding;
        pacing->timed_since = now;
    }
}

uint64_t pacing_next_probe(const struct hca_pacing *pacing, uint64_t now, uint64_t limit)
{
    return pacing->wary ? MIN(now + pacing->probe_delay, limit) : limit;
}
