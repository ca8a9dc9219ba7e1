/* Looking into the processes of a fabric without their help, so that they may be hung or stopped.
 */
#pragma once

#include "fabric/fabric.h"

#include <jansson.h>

/* The process's name and state; and, as far as the kernel lets us see them, its objects. */
json_t *inspect_process(pid_t process);

/* The name that ps(1) would show, and its letter for the state: '?' for a process out of sight. */
void inspect_status(pid_t process, char name[32], char *state);
