/* Faults and capture on the card's port. Rules strike the packets that the transport sends. */
#pragma once

#include "base/settings.h"
#include "card/mlx4/card.h"
#include "debug/injector.h"

struct card_tap {
    struct card *card;
    struct injector line;
    int capture; /* of whole frames, RoCE or not; or -1 */
    bool is_emitting;
};

/* Gives the card a tap if the settings need one. Logs why not, and returns a negative errno. */
int card_tap_open(struct card *card, const struct settings *settings);
void card_tap_close(struct card *card);

/* Takes over from roce_transmit(), which it calls again with `is_emitting` set. */
int card_tap_transmit(struct card_tap *tap, uint32_t qpn, const struct wire_path *path,
                      const struct wire_packet *packet, const struct iovec *pieces, unsigned count);

/* Sends the held packets that are due. Returns when the next is. */
uint64_t card_tap_advance(struct card *card, uint64_t now);

void card_tap_record(const struct card *card, const uint8_t *frame, size_t size);
