#include "link/shm/gate.h"

#include "base/last_word.h"
#include "base/lock.h"
#include "base/portable.h"
#include "base/task_stat.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    COPYING = 1 << 0,
    CLOSED = 1 << 1, /* no copy may start: the owner may be zeroing the iovec */
};

/* A running copy ends within microseconds; only after this many yields is /proc worth a look. */
enum { YIELDS_BEFORE_LOOKING = 20 };

#define NAP_TIME (20 * MICROSECOND)
#define LONGEST_COPY                                                                               \
    (250 * MILLISECOND) /* after which one that we cannot see counts as stopped                    \
                         */

/* Not glibc's wrappers: a sanitizer's would read the iovec, and check memory of another process. */
static long copy_between(pid_t process, bool writing, const struct iovec *local,
                         unsigned local_count, const struct iovec *remote, unsigned remote_count)
{
    int saved_errno = errno;
    long copied = syscall(writing ? SYS_process_vm_writev : SYS_process_vm_readv, process, local,
                          (unsigned long)local_count, remote, (unsigned long)remote_count, 0UL);

    if (copied < 0)
        copied = -errno;
    errno = saved_errno;
    return copied;
}

/* In a read the last word lands here, so the local list gets a separate piece for it. */
static long read_last_word_last(const struct gate_copy *copy, const struct iovec *remote)
{
    struct iovec local[copy->local_count + 1], *last = &local[copy->local_count - 1];

    memcpy(local, copy->local, copy->local_count * sizeof(*local));

    size_t word = last_word_size((uintptr_t)last->iov_base, last->iov_len);

    last->iov_len -= word;
    last[1] = (struct iovec){(char *)last->iov_base + last->iov_len, word};
    return copy_between(copy->owner, false, local, copy->local_count + 1, remote, 1);
}

bool gate_is_cut(const struct gate *gate)
{
    return !__atomic_load_n(&gate->remote[0].iov_len, __ATOMIC_ACQUIRE);
}

static long copy_mapped(const struct gate *gate, const struct gate_copy *copy)
{
    uint8_t *remote = copy->mapped;

    for (unsigned i = 0; i < copy->local_count; remote += copy->local[i++].iov_len) {
        uint8_t *to = copy->to_owner ? remote : copy->local[i].iov_base;
        const uint8_t *from = copy->to_owner ? copy->local[i].iov_base : remote;
        size_t length = copy->local[i].iov_len;
        bool is_last = copy->last_word_last && i + 1 == copy->local_count;
        size_t body = length - (is_last ? last_word_size((uintptr_t)to, length) : 0);

        if (body)
            memcpy(to, from, body);
        if (is_last && !gate_is_cut(gate))
            last_word_store(to + body, from + body, length - body);
    }
    return copy->length;
}

static long copy_through(const struct gate *gate, const struct gate_copy *copy, bool in_two_parts)
{
    if (copy->mapped)
        return copy_mapped(gate, copy);
    if (!copy->to_owner && copy->last_word_last)
        return read_last_word_last(copy, gate->remote);
    return copy_between(copy->owner, copy->to_owner, copy->local, copy->local_count, gate->remote,
                        1 + in_two_parts);
}

int gate_copy(struct gate *gate, const struct gate_copy *copy)
{
    size_t word =
        copy->to_owner && copy->last_word_last ? last_word_size(copy->address, copy->length) : 0;
    size_t body = word == copy->length ? word : copy->length - word;
    unsigned idle = 0;
    long copied = -EAGAIN;

    if (atomic_load(&gate->state) != idle)
        return -EBUSY; /* the owner may be stopped with the gate closed, so use packets */
    gate->thread = task_self();
    gate->key = copy->key;
    gate->qpn = copy->qpn;
    gate->mapped_length = copy->mapped ? copy->length : 0;
    gate->remote[0] = (struct iovec){(void *)(uintptr_t)copy->address, body};
    gate->remote[1] =
        (struct iovec){(void *)(uintptr_t)(copy->address + body), copy->length - body};
    if (!atomic_compare_exchange_strong(&gate->state, &idle, COPYING))
        return -EBUSY;

    if (atomic_load(copy->revocations) == copy->revocations_seen)
        copied = copy_through(gate, copy, body != copy->length);
    atomic_fetch_and(&gate->state, ~COPYING);

    if (copy->mapped && gate_is_cut(gate))
        return -EAGAIN;
    if (copied == copy->length)
        return 0;
    if (atomic_load(copy->revocations) != copy->revocations_seen)
        return -EAGAIN;
    return copied < 0 ? (int)copied : -EFAULT;
}

/* Whether a thread may be inside a copy: that runs, or waits uninterruptibly for a page. */
static bool may_be_copying(pid_t process, pid_t thread, uint64_t waited)
{
    struct task_stat stat;
    int error = task_stat_read(process, thread, &stat);

    if (error)
        return error != -ESRCH && waited < LONGEST_COPY;
    return stat.state == 'R' || stat.state == 'D';
}

bool gate_process_is_stopped(pid_t process)
{
    struct task_stat stat;

    return !task_stat_read(process, process, &stat) && (stat.state == 'T' || stat.state == 't');
}

static bool is_copying(const struct gate *gate)
{
    return atomic_load(&gate->state) & COPYING;
}

static void await_running_copy(const struct gate *gate, pid_t copier)
{
    int saved_errno = errno;

    for (unsigned yields = 0; is_copying(gate) && yields < YIELDS_BEFORE_LOOKING; yields++)
        sched_yield();
    for (uint64_t waited = 0; is_copying(gate) && may_be_copying(copier, gate->thread, waited);
         waited += NAP_TIME)
        nap(NAP_TIME);
    errno = saved_errno;
}

void gate_close(struct gate *gate, pid_t copier)
{
    atomic_fetch_or(&gate->state, CLOSED);
    await_running_copy(gate, copier);
}

void gate_open(struct gate *gate)
{
    atomic_fetch_and(&gate->state, ~CLOSED);
}

uint32_t gate_mapped_length(const struct gate *gate)
{
    return is_copying(gate) ? gate->mapped_length : 0;
}

void gate_cut(struct gate *gate)
{
    /* Zero the last word's piece first. Left alone, it would be filled from the body's bytes. */
    __atomic_store_n(&gate->remote[1].iov_len, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&gate->remote[0].iov_len, 0, __ATOMIC_SEQ_CST);
}

bool gate_revoke(struct gate *gate, pid_t copier, uint32_t key, uint32_t qpn)
{
    bool is_stopped_in_memcpy = false;

    if (!is_copying(gate))
        return false;
    if ((atomic_fetch_or(&gate->state, CLOSED) & COPYING) &&
        (qpn ? gate->qpn == qpn : gate->key == key)) {
        /*
         * A running copy may finish. A stopped one is cut, and then awaited again, since it may
         * have resumed just before the cut.
         */
        await_running_copy(gate, copier);
        if (is_copying(gate)) {
            gate_cut(gate);
            await_running_copy(gate, copier);
            is_stopped_in_memcpy = gate_mapped_length(gate);
        }
    }
    gate_open(gate);
    return is_stopped_in_memcpy;
}

bool gate_probe(pid_t process, uint64_t address, uint64_t cookie)
{
    uint64_t found = ~cookie;
    struct iovec local = {&found, sizeof(found)},
                 remote = {(void *)(uintptr_t)address, sizeof(found)};

    return copy_between(process, false, &local, 1, &remote, 1) == sizeof(found) &&
           found == cookie && copy_between(process, true, &local, 1, &remote, 1) == sizeof(found);
}

uint64_t gate_pid_namespace(void)
{
    char self[16] = "";
    struct stat status;

    if (readlink("/proc/self", self, sizeof(self) - 1) < 0 || strtol(self, NULL, 10) != getpid() ||
        stat("/proc/self/ns/pid", &status))
        return 0;
    return status.st_ino;
}
