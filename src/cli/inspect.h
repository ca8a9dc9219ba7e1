/* Reads a fabric's processes without their help, so it works on one that is hung or stopped. */
#pragma once

#include "fabric/fabric.h"

#include <jansson.h>

/* Describes the whole process, or returns NULL if the member is not its first shard. */
json_t *inspect_member(const struct fabric *fabric, int member, pid_t process);

/* The name that ps(1) would show, and its letter for the state: '?' for a process out of sight. */
void inspect_status(pid_t process, char name[32], char *state);
