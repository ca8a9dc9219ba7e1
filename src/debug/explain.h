/* Why a request failed, in words, from what can be seen of both QPs. */
#pragma once

#include "hca/accept.h"
#include "port/port.h"

#include <sys/types.h>

struct failure_scene {
    enum hca_status status;
    const struct hca_qp_shared *ours;
    const struct hca_qp_shared *theirs;   /* NULL if it cannot be seen */
    pid_t process;                        /* the one that has, or had, the other QP's number */
    bool has_ended;                       /* that process */
    bool is_mute;                         /* that process has never sent its greeting */
    bool is_card;                         /* the peer is a card */
    int their_device;                     /* of this host, by the dgid; or -1 */
    bool is_at_a_node;                    /* the dgid is an address of some node of the fabric */
    const struct subnet_link *their_link; /* on InfiniBand, where `theirs` is; or NULL */
    const struct port *port;              /* ours */
    bool has_network, has_fault_rules;
};

/* Returns `text`. */
const char *explain_failure(const struct failure_scene *scene, char *text, size_t size);

/* Why an InfiniBand subnet does not deliver data on a path. Returns `text`, or NULL if it does. */
const char *explain_subnet(const struct port *port, const struct wire_path *path, char *text,
                           size_t size);
