#include "card/mlx4/server.h"

#include "base/clock.h"
#include "card/pci/vfio_user.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WAIT_STOP, WAIT_LISTENER, WAIT_CLIENT, WAIT_PORT, WAIT_UNMASK, WAITS };

static int run_and_wait(struct card *card, struct pollfd waits[WAITS])
{
    uint64_t now = clock_now(), deadline = card_run(card, now);
    uint64_t delay = deadline > now ? deadline - now : 0;
    struct timespec timeout = {delay / SECOND, delay % SECOND};

    waits[WAIT_PORT] = ether_pollfd(&card->ether);
    while (ppoll(waits, WAITS, deadline == TIME_NEVER ? NULL : &timeout, NULL) < 0) {
        if (errno != EINTR)
            return -errno;
    }
    return 0;
}

static void take_client(struct vfio_user *client, int listener)
{
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

    if (socket >= 0 && client->socket >= 0) {
        log_error("turning a second machine away: the card is in use");
        close(socket);
    } else if (socket >= 0) {
        log_call("a machine has connected");
        client->socket = socket;
    }
}

int server_run(struct card *card, int listener, int stop)
{
    struct vfio_user client = {.socket = -1, .card = card};
    int error;

    for (;;) {
        struct pollfd waits[WAITS] = {
            [WAIT_STOP] = {stop, POLLIN, 0},
            [WAIT_LISTENER] = {listener, POLLIN, 0},
            [WAIT_CLIENT] = {client.socket, POLLIN, 0},
            [WAIT_UNMASK] = {card->interrupts.unmask_fd, POLLIN, 0},
        };

        error = run_and_wait(card, waits);
        if (error || waits[WAIT_STOP].revents)
            break;
        if (waits[WAIT_PORT].revents & ~POLLOUT)
            ether_receive(&card->ether, port_receive, card);
        if (waits[WAIT_UNMASK].revents)
            interrupts_take_unmask(&card->interrupts);
        if (waits[WAIT_CLIENT].revents && vfio_user_serve(&client) < 0) {
            log_call("the machine has gone");
            vfio_user_close(&client);
        }
        if (waits[WAIT_LISTENER].revents)
            take_client(&client, listener);
    }
    if (client.socket >= 0)
        vfio_user_close(&client);
    return error;
}
