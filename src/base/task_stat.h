/* What /proc says of a thread. */
#pragma once

#include <sys/types.h>

struct task_stat {
    char state;   /* such as 'R' for running, and 'T' for stopped */
    long threads; /* of its process */
};

/* Returns 0; -ESRCH if it is gone; or another negative errno if we cannot look. Changes errno. */
int task_stat_read(pid_t process, pid_t thread, struct task_stat *stat);
