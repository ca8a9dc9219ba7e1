/*
 * Copying to and from another process's memory, in a way that its owner can revoke.
 *
 * The kernel reads a copy's remote iovec from the gate, which both processes map. To revoke, the
 * owner zeroes it, and waits only while the copying thread runs: one that is stopped is outside the
 * system call, and when it continues it copies nothing.
 */
#pragma once

#include "fabric/layout.h"

struct gate_copy {
    pid_t owner;
    bool to_owner;
    bool last_word_last;
    const struct iovec *local;
    unsigned local_count;
    uint64_t address;
    uint8_t *mapped; /* the same bytes in this process, if the owner shares them */
    uint32_t length;
    uint32_t key, qpn;
    /* The owner's count of revocations, and its value before the access was checked. */
    const atomic_uint *revocations;
    unsigned revocations_seen;
};

/* Returns 0; -EAGAIN if it must be checked again; or the kernel's error. */
int gate_copy(struct gate *gate, const struct gate_copy *copy);

/*
 * The owner calls this after it has changed its tables and counted the revocation. Returns whether
 * the copier is stopped in a memcpy, which it will finish: the owner must take those pages away.
 */
bool gate_revoke(struct gate *gate, pid_t copier, uint32_t key, uint32_t qpn);

/* Lets no copy start, and waits for one that runs. */
void gate_close(struct gate *gate, pid_t copier);
void gate_open(struct gate *gate);

/*
 * For a closed gate. The first gives the length of a stopped memcpy, or 0. *Cutting* cancels a
 * stopped copy, by zeroing its iovec.
 */
uint32_t gate_mapped_length(const struct gate *gate);
void gate_cut(struct gate *gate);
bool gate_is_cut(const struct gate *gate);

/* Whether the kernel lets us copy, and `process` is the one that has this cookie at `address`. */
bool gate_probe(pid_t process, uint64_t address, uint64_t cookie);

/* Whether a signal or a debugger has stopped the process. */
bool gate_process_is_stopped(pid_t process);

/* Names our pid namespace; 0 if /proc does not show it, so that we could not revoke. */
uint64_t gate_pid_namespace(void);
