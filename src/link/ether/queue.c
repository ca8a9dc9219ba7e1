#include "link/ether/queue.h"

#include "base/bytes.h"

#include <errno.h>
#include <sys/socket.h>

enum { LENGTH_SIZE = 4 };

static size_t room(const struct ether_queue *queue)
{
    return sizeof(queue->bytes) - queue->end;
}

static void compact(struct ether_queue *queue)
{
    memmove(queue->bytes, queue->bytes + queue->start, ether_queue_size(queue));
    queue->end -= queue->start;
    queue->start = 0;
}

uint8_t *ether_queue_add(struct ether_queue *queue, size_t size)
{
    if (!ether_queue_size(queue) || room(queue) < LENGTH_SIZE + size)
        compact(queue);
    if (room(queue) < LENGTH_SIZE + size)
        return NULL;

    uint8_t *record = queue->bytes + queue->end;

    store_be32(record, size);
    queue->end += LENGTH_SIZE + size;
    return record + LENGTH_SIZE;
}

int ether_queue_peek(struct ether_queue *queue, uint8_t **frame)
{
    if (ether_queue_size(queue) < LENGTH_SIZE)
        return -EAGAIN;

    uint32_t size = load_be32(queue->bytes + queue->start);

    if (size > ETHER_MAX_FRAME_SIZE)
        return -EMSGSIZE;
    if (ether_queue_size(queue) < LENGTH_SIZE + size)
        return -EAGAIN;
    *frame = queue->bytes + queue->start + LENGTH_SIZE;
    return size;
}

void ether_queue_pop(struct ether_queue *queue)
{
    queue->start += LENGTH_SIZE + load_be32(queue->bytes + queue->start);
}

int ether_queue_read(struct ether_queue *queue, int socket)
{
    compact(queue);

    ssize_t got = recv(socket, queue->bytes + queue->end, room(queue), MSG_DONTWAIT);

    if (got < 0)
        return errno == EAGAIN ? 0 : -errno;
    queue->end += got;
    return got ? 0 : -EPIPE;
}

int ether_queue_write(struct ether_queue *queue, int socket)
{
    ssize_t sent = send(socket, queue->bytes + queue->start, ether_queue_size(queue),
                        MSG_DONTWAIT | MSG_NOSIGNAL);

    if (sent < 0)
        return errno == EAGAIN ? 0 : -errno;
    queue->start += sent;
    return 0;
}
