/* The devices for management datagrams, umadN, and for being a subnet's manager, issmN. */
#include "adapter/management/users.h"
#include "preload/devices.h"
#include "preload/preload.h"

#include <stdlib.h>

static struct mad_file *file_of(struct event_queue *queue)
{
    return container_of(queue, struct mad_file, queue);
}

static int open_file(unsigned index, int flags, struct event_queue **queue)
{
    struct mad_file *file = malloc(sizeof(*file));
    int error = file ? mad_file_init(file, &process_devices(NULL)[index].port, flags) : -ENOMEM;

    if (error)
        free(file);
    else
        *queue = &file->queue;
    return error;
}

static void close_file(struct event_queue *queue)
{
    mad_file_destroy(file_of(queue));
    free(file_of(queue));
}

static void resume_file(struct event_queue *queue)
{
    mad_file_resume(file_of(queue));
}

static ssize_t write_file(struct event_queue *queue, const void *bytes, size_t size)
{
    return umad_abi.write(file_of(queue), bytes, size);
}

static ssize_t read_file(struct event_queue *queue, void *bytes, size_t size)
{
    return umad_abi.read(file_of(queue), bytes, size);
}

static int control_file(struct event_queue *queue, unsigned request, void *argument)
{
    return umad_abi.ioctl(file_of(queue), request, argument);
}

const struct device_kind umad_device = {.begin = mad_users_attach,
                                        .open = open_file,
                                        .close = close_file,
                                        .resume = resume_file,
                                        .write = write_file,
                                        .read = read_file,
                                        .ioctl = control_file,
                                        .is_character_device = true};

int issm_open(unsigned index, int flags)
{
    const struct port *port = &process_devices(NULL)[index].port;
    int saved_errno = errno, fd = manager_mark(process_residence(), port->switch_port, flags);

    if (fd < 0)
        return fail_minus_one(-fd);
    if (!port->subnet->has_external_manager)
        log_line("the fabric %s manages itself, and needs no other subnet manager; to put this "
                 "one in charge, start the fabric's programs with --sm external",
                 process_residence()->path);
    errno = saved_errno;
    return fd;
}
