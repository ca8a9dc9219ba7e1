/*
 * Exported verbs that the device does not offer. Left to the stock library, they would act on a
 * context that is not its own. None reads its arguments, so this file does without verbs.h.
 */
#include <errno.h>
#include <stddef.h>

#define REFUSE(type, name, result)                                                                 \
    __attribute__((visibility("default"))) type name(void)                                         \
    {                                                                                              \
        errno = EOPNOTSUPP;                                                                        \
        return result;                                                                             \
    }

/* Exporting a dmabuf, which only the kernel can make, and DMA handles. */
REFUSE(int, ibv_dm_export_dmabuf_fd, -1)
REFUSE(void *, ibv_alloc_dmah, NULL)
REFUSE(int, ibv_dealloc_dmah, EOPNOTSUPP)

/* Completion counters. */
REFUSE(int, _ibv_query_comp_cntr_caps, EOPNOTSUPP)
REFUSE(void *, ibv_create_comp_cntr, NULL)
REFUSE(int, ibv_destroy_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_qp_attach_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_inc_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_inc_err_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_read_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_read_err_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_set_comp_cntr, EOPNOTSUPP)
REFUSE(int, ibv_set_err_comp_cntr, EOPNOTSUPP)

/* Providers from before rdma-core. */
REFUSE(void, ibv_register_driver, )
