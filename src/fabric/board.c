#include "fabric/board.h"

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/file_growth.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

struct board *board_map(const struct fabric *fabric)
{
    int fd = descriptor_keep(
        fabric_open_file(fabric->directory, FABRIC_BOARD_FILE, O_RDWR | O_CREAT | O_CLOEXEC));
    void *board = fd < 0 || (errno = -file_reserve(fd, 0, sizeof(struct board)))
                      ? MAP_FAILED
                      : mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    descriptor_close(fd);
    if (board == MAP_FAILED) {
        fabric_complain(fabric->path, "write to");
        return NULL;
    }
    madvise(board, sizeof(struct board), MADV_DONTFORK);
    return board;
}

void board_show(struct board *board, const struct shown_request *request)
{
    if (!board)
        return;

    unsigned serial = ++board->count;
    struct board_entry *entry = &board->entries[serial % BOARD_ENTRIES];

    entry->serial = 0;
    entry->request = *request;
    entry->serial = serial;
    for (uint64_t busy = board->busy_until; busy < request->until;)
        atomic_compare_exchange_weak(&board->busy_until, &busy, request->until);
}

bool board_is_busy(struct board *board)
{
    uint64_t busy = board ? atomic_load_explicit(&board->busy_until, memory_order_acquire) : 0;

    return busy &&
           (clock_now() < busy || !atomic_compare_exchange_strong(&board->busy_until, &busy, 0));
}

bool board_next(const struct board *board, unsigned *cursor, uint64_t now,
                struct shown_request *request)
{
    while (board && *cursor < BOARD_ENTRIES) {
        const struct board_entry *entry = &board->entries[(*cursor)++];
        unsigned serial = entry->serial;

        if (!serial || entry->request.until <= now)
            continue;
        memcpy(request, &entry->request, offsetof(struct shown_request, frames));
        atomic_thread_fence(memory_order_acquire);
        if (entry->serial == serial)
            return true;
    }
    return false;
}

const struct frames *board_frames_at(const struct board *board, unsigned cursor,
                                     struct frames *copy)
{
    *copy = board->entries[cursor - 1].request.frames;
    for (struct frame *frame = copy->list; frame < copy->list + MAX_FRAMES; frame++)
        frame->module[sizeof(frame->module) - 1] = '\0';
    return copy;
}

const struct frames *board_frames_of(const struct board *board, uint32_t qpn, struct frames *copy)
{
    for (unsigned age = 0; board && age < BOARD_ENTRIES; age++) {
        unsigned index = (board->count - age) % BOARD_ENTRIES;

        if (board->entries[index].serial && board->entries[index].request.qpn == qpn)
            return board_frames_at(board, index + 1, copy);
    }
    return NULL;
}
