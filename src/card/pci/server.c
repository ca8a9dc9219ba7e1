#include "card/pci/server.h"

#include "base/clock.h"
#include "base/log.h"
#include "card/pci/vfio_user.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WAIT_STOP, WAIT_LISTENER, WAIT_CLIENT, WAIT_LINK, WAIT_UNMASK, WAITS };

static int run_and_wait(struct pci_function *function, struct pollfd waits[WAITS])
{
    uint64_t now = clock_now(), deadline = function->ops->run(function, now);
    uint64_t delay = deadline > now ? deadline - now : 0;
    struct timespec timeout = {delay / SECOND, delay % SECOND};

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

int server_run(struct pci_function *function, int listener, int stop)
{
    struct vfio_user client = {.socket = -1, .function = function};
    int error;

    for (;;) {
        struct pollfd waits[WAITS] = {
            [WAIT_STOP] = {stop, POLLIN, 0},
            [WAIT_LISTENER] = {listener, POLLIN, 0},
            [WAIT_CLIENT] = {client.socket, POLLIN, 0},
            [WAIT_LINK] = {function->link_fd, POLLIN, 0},
            [WAIT_UNMASK] = {function->interrupts.unmask_fd, POLLIN, 0},
        };

        error = run_and_wait(function, waits);
        if (error || waits[WAIT_STOP].revents)
            break;
        if (waits[WAIT_LINK].revents)
            function->serve_link(function);
        if (waits[WAIT_UNMASK].revents)
            interrupts_take_unmask(&function->interrupts);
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
