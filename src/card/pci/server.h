/* Serves a card to one virtual machine after another. */
#pragma once

#include "card/pci/function.h"

/* Takes clients from a listening socket until `stop` is readable. Returns 0 or a negative errno. */
int server_run(struct pci_function *function, int listener, int stop);
