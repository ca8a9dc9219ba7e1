/* The server's side of vfio-user, by which a virtual machine reaches a PCI device over a socket. */
#pragma once

#include "card/pci/function.h"

#define VFIO_USER_MAX_FDS  8
#define VFIO_USER_MAX_DATA 4096

/* One client. Set `socket` and `function`, and zero the rest. */
struct vfio_user {
    int socket;
    struct pci_function *function;

    /* The message that is arriving. */
    size_t received;
    unsigned fd_count;
    int fds[VFIO_USER_MAX_FDS];
    uint8_t message[2 * VFIO_USER_MAX_DATA];
};

/* Serves the messages that have arrived. Returns 0, or a negative errno if the client is gone. */
int vfio_user_serve(struct vfio_user *client);

/* Closes the socket, and leaves the card as if the machine had lost power. */
void vfio_user_close(struct vfio_user *client);
