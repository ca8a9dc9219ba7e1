#include "verbs/pages.h"

#include "base/portable.h"
#include "base/raw_memory.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Futex operations make the kernel read a word, or add zero to it atomically, without a signal. */
static bool touch(uintptr_t word, bool writing)
{
    uint32_t unused = 0;
    long result = writing ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                                    FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0xbad))
                          : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &unused, 0);

    return result >= 0 || errno != EFAULT;
}

static bool populate(uintptr_t first, size_t length, bool writing)
{
    int advice = writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    size_t page = getpagesize();

    if (madvise((void *)first, length, advice) == 0)
        return true;
    /*
     * Linux before 5.14 and gVisor refuse this advice for any page. If it works on our own stack,
     * the range is at fault.
     */
    if (errno != EINTR && madvise((void *)page_down((uintptr_t)&page), page, advice) == 0)
        return false;
    for (size_t offset = 0; offset < length; offset += page) {
        if (!touch(first + offset, writing))
            return false;
    }
    return true;
}

int pages_fault_in(uintptr_t start, size_t length, bool writing)
{
    size_t page = getpagesize(), lead = start % page;
    int saved_errno = errno;
    bool succeeded = !length || (range_fits(start, length, UINTPTR_MAX - page) &&
                                 populate(start - lead, lead + length, writing));

    errno = saved_errno;
    return succeeded ? 0 : -EFAULT;
}
