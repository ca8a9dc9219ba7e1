/* The commands of the rdma_cm device: version 4 of Linux's ABI, for IP addresses. */
#pragma once

#include "adapter/cm/id.h"

#include <rdma/rdma_user_cm.h>

/* RESOLVE_IB_SERVICE and WRITE_CM_EVENT, which the headers of many systems lack. */
enum { RDMA_CM_RESOLVE_SERVICE = RDMA_USER_CM_CMD_JOIN_MCAST + 1, RDMA_CM_WRITE_EVENT };

/*
 * Carries out what a program wrote to a channel, under the first shard's lock. Returns 0 or -errno,
 * which is -EAGAIN only if it asks for an event and there is none.
 */
int rdma_cm_execute(struct cm_channel *channel, const void *bytes, size_t size);

/* What a path record is for, where librdmacm and the kernel pass one. */
#define RDMA_CM_PATH_FLAGS (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL)

union rdma_cm_answer {
    struct rdma_ucm_query_addr_resp ends;
    struct {
        uint32_t count, reserved;
        struct ib_path_rec_data first;
    } paths;
};

/* What the answers hold, in rdma_cm_answers.c. Each is given a structure full of zeroes. */
void rdma_cm_describe_notice(const struct cm_notice *notice, struct rdma_ucm_event_resp *event);
void rdma_cm_describe_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *route);
int rdma_cm_describe_part(const struct cm_id *id, uint32_t part, union rdma_cm_answer *answer);
int rdma_cm_describe_qp(struct cm_id *id, uint32_t state, struct ib_uverbs_qp_attr *qp);
