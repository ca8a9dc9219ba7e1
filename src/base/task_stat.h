/* What /proc says of a thread. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct task_stat {
    char state;   /* such as 'R' for running, and 'T' for stopped */
    long threads; /* of its process */
};

/* Returns 0; -ESRCH if it is gone; or another negative errno if we cannot look. Changes errno. */
int task_stat_read(pid_t process, pid_t thread, struct task_stat *stat);

/* Where a thread that is off its CPU, and not ready to run, will go on; or 0. Keeps errno. */
uint64_t task_program_counter(pid_t process, pid_t thread);

/* gettid(), with no system call after the first. The child of a fork must forget it. */
pid_t task_self(void);
void task_forget_self(void);
