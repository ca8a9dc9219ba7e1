/*
 * The agents that a program registers, as it would with Linux's user_mad.c. A *file* is an open
 * umad device: it has up to 32 agents on one port, and one queue of messages for them all.
 *
 * The state is in static variables, and belongs to the process's one adapter. Callers hold its
 * first shard. The child of a fork keeps its parent's agents, but none of their messages.
 */
#pragma once

#include "adapter/management/management.h"
#include "base/event_queue.h"

#define MAD_FILE_AGENTS 32
#define MAD_METHODS     128

/* What an agent is registered with. With no methods, it gets only responses. */
struct agent_terms {
    uint8_t qpn, management_class, class_version;
    bool does_rmpp;
    uint32_t vendor;
    uint64_t methods[MAD_METHODS / 64];
};

struct mad_file {
    struct event_queue queue; /* of struct mad_message */
    unsigned queued;
    const struct port *port;
    struct user_agent *agents[MAD_FILE_AGENTS];
    struct list node;
    bool has_pkey_index, has_had_agent; /* the ABI's */
};

/* Call it first. A different shard means that the process has forked. */
void mad_users_attach(struct shard *shard);

/* `flags` are open's. Returns 0 or a negative errno. The descriptor is the program's to close. */
int mad_file_init(struct mad_file *file, const struct port *port, int flags);
void mad_file_destroy(struct mad_file *file);

/* Once an inherited file has a queue of its own: its agents take what requests they still can. */
void mad_file_resume(struct mad_file *file);

/* Returns the agent's id, or a negative errno: -EINVAL if another takes one of its methods. */
int mad_file_register(struct mad_file *file, const struct agent_terms *terms);
int mad_file_unregister(struct mad_file *file, uint32_t id);

/* Takes over the message, whose `agent` must be registered. Returns 0 or a negative errno. */
int mad_file_send(struct mad_file *file, struct mad_message *message);

/* The oldest message, or NULL; and the end of it. */
struct mad_message *mad_file_peek(const struct mad_file *file);
void mad_file_pop(struct mad_file *file);

/* Carries out a program's calls on a file. src/verbs defines it: see struct cm_abi. */
extern const struct umad_abi {
    ssize_t (*write)(struct mad_file *file, const void *bytes, size_t size);
    ssize_t (*read)(struct mad_file *file, void *bytes, size_t size); /* -EAGAIN if it is empty */
    int (*ioctl)(struct mad_file *file, unsigned request, void *argument);
} umad_abi;
