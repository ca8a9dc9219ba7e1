/* Send WQEs, turned into the engine's requests. */
#pragma once

#include "card/mlx4/send_queue.h"

/* The context's service types. An MLX QP sends what the driver has built: Ethernet, QP0 or QP1. */
enum service { SERVICE_RC = 0, SERVICE_UC = 1, SERVICE_UD = 3, SERVICE_MLX = 7 };

static inline enum hca_qp_type service_type(enum service service)
{
    return service == SERVICE_RC ? HCA_RC : service == SERVICE_UC ? HCA_UC : HCA_UD;
}

struct request {
    struct wqe wqe;
    struct hca_send send; /* points into what follows */
    struct wire_path path;
    struct hca_sge sges[HCA_MAX_SGES];
    uint8_t inline_data[MAX_SEND_WQE_SIZE];
};

/* Fills the request from its WQE. */
void request_parse(struct request *request, const struct qp *qp);

const char *request_name(const struct request *request);

/*
 * Copies the data segments of an MLX QP's WQE, from `offset` on. `size` gives the room, and returns
 * what was used. On failure chassis_diagnose() or the WQE's defect says why.
 */
enum hca_status request_gather(struct qp *qp, struct wqe *wqe, uint32_t offset, uint8_t *bytes,
                               size_t *size);
