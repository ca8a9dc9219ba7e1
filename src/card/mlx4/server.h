/* Serves a card to one virtual machine after another. */
#pragma once

#include "card/mlx4/card.h"

/* Takes clients from a listening socket until `stop` is readable. Returns 0 or a negative errno. */
int server_run(struct card *card, int listener, int stop);
