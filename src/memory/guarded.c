#include "memory/guarded.h"

#include "base/descriptor.h"
#include "base/portable.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool uses_pipes;

/* The fallback for a sandbox that refuses process_vm_readv(). */
static bool copy_through_pipe(uint8_t *to, const uint8_t *from, size_t length)
{
    int ends[2] = {-1, -1};

    descriptors_lock();

    bool is_whole = pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0;

    for (size_t done = 0; is_whole && done < length; done += PIPE_BUF) {
        long part = (long)MIN(length - done, PIPE_BUF);

        is_whole = syscall(SYS_write, ends[1], from + done, part) == part &&
                   syscall(SYS_read, ends[0], to + done, part) == part;
    }
    descriptor_discard(ends[0]);
    descriptor_discard(ends[1]);
    descriptors_unlock();
    return is_whole;
}

void guarded_use_pipes(void)
{
    uses_pipes = true;
}

bool guarded_copy(void *to, const void *from, size_t length)
{
    struct iovec local = {to, length}, remote = {(void *)from, length};
    bool may_call = !uses_pipes;
    int saved_errno = errno;

    if (!length)
        return true;

    long copied =
        may_call ? syscall(SYS_process_vm_readv, gettid(), &local, 1UL, &remote, 1UL, 0UL) : -1;
    bool is_refused = !may_call || (copied < 0 && errno != EFAULT);
    bool is_whole = is_refused ? copy_through_pipe(to, from, length) : (size_t)copied == length;

    errno = saved_errno;
    return is_whole;
}

/* Has the kernel add 0 to the word atomically, which faults it in and changes nothing. */
bool guarded_is_writable(void *word)
{
    int saved_errno = errno, nobody = 0;
    long result = syscall(SYS_futex, &nobody, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                          FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0));

    errno = saved_errno;
    return result >= 0;
}
