#include "conform/end.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

static _Thread_local struct end *open_ends;

struct ibv_cq *make_cq(int entries)
{
    return MADE(ibv_create_cq(dev.context, entries, NULL, NULL, 0));
}

struct ibv_srq *make_srq(uint32_t depth)
{
    struct ibv_srq_init_attr init = {.attr = {.max_wr = depth, .max_sge = USUAL_SGES}};

    need(dev.attr.max_srq > 0, "shared receive queues");
    return MADE(ibv_create_srq(dev.pd, &init));
}

struct ibv_xrcd *make_xrcd(int fd)
{
    struct ibv_xrcd_init_attr init = {
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
        .fd = fd,
        .oflags = O_CREAT,
    };

    need(device_has(IBV_DEVICE_XRC), "XRC");
    return MADE(ibv_open_xrcd(dev.context, &init));
}

struct ibv_srq *make_xrc_srq(struct ibv_xrcd *xrcd, struct ibv_pd *pd, struct ibv_cq *cq,
                             uint32_t depth)
{
    struct ibv_srq_init_attr_ex init = {
        .attr = {.max_wr = depth, .max_sge = USUAL_SGES},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = pd,
        .xrcd = xrcd,
        .cq = cq,
    };

    return MADE(ibv_create_srq_ex(dev.context, &init));
}

struct ibv_mr *make_mr(struct ibv_pd *pd, void *memory, size_t size, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, access);
    struct rlimit limit;

    if (!mr && errno == ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur / 4 < size)
        skip("%zu bytes cannot be registered; raise 'ulimit -l'", size);
    return expect_object("ibv_reg_mr", mr, false);
}

static enum ibv_qp_type qp_type(unsigned transport)
{
    switch (transport) {
    case UC:
        return IBV_QPT_UC;
    case UD:
        return IBV_QPT_UD;
    case XRC:
        return IBV_QPT_XRC_SEND;
    default:
        return IBV_QPT_RC;
    }
}

static void create_qp(struct end *end, const struct end_options *options)
{
    bool receives = end->transport != XRC;
    struct ibv_qp_init_attr init = {
        .qp_context = end,
        .send_cq = end->send_cq,
        .recv_cq = receives ? end->recv_cq : NULL,
        .srq = receives ? end->srq : NULL,
        .cap = {.max_send_wr = options->depth,
                .max_recv_wr = receives ? options->depth : 0,
                .max_send_sge = options->sges,
                .max_recv_sge = receives ? options->sges : 0,
                .max_inline_data = options->inline_size},
        .qp_type = qp_type(end->transport),
        .sq_sig_all = options->signal_all,
    };
    struct ibv_qp_init_attr_ex extended = {
        .qp_context = end,
        .send_cq = init.send_cq,
        .recv_cq = init.recv_cq,
        .srq = init.srq,
        .cap = init.cap,
        .qp_type = init.qp_type,
        .sq_sig_all = init.sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD |
                     (options->send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0) |
                     (options->create_flags ? IBV_QP_INIT_ATTR_CREATE_FLAGS : 0),
        .pd = end->pd,
        .create_flags = options->create_flags,
        .send_ops_flags = options->send_ops,
    };

    if (options->id) {
        MUST_SYS(rdma_create_qp(options->id, end->pd, &init));
        end->qp = options->id->qp;
        end->cap = init.cap;
    } else if (options->send_ops || options->create_flags || end->transport == XRC) {
        end->qp = OPTIONAL(ibv_create_qp_ex(dev.context, &extended));
        end->cap = extended.cap;
    } else {
        end->qp = OPTIONAL(ibv_create_qp(end->pd, &init));
        end->cap = init.cap;
    }
}

static void create_xrc_receiver(struct end *end, const struct end_options *options)
{
    end->xrcd = options->xrcd ? options->xrcd : make_xrcd(-1);
    end->srq = make_xrc_srq(end->xrcd, end->pd, end->recv_cq, options->depth);

    struct ibv_qp_init_attr_ex init = {
        .qp_type = IBV_QPT_XRC_RECV,
        .comp_mask = IBV_QP_INIT_ATTR_XRCD,
        .xrcd = end->xrcd,
    };
    end->xrc_recv_qp = MADE(ibv_create_qp_ex(dev.context, &init));
}

static struct ibv_qp_attr usual_attributes(void)
{
    int reads = 4;

    if (reads > dev.attr.max_qp_rd_atom)
        reads = dev.attr.max_qp_rd_atom;
    if (reads > dev.attr.max_qp_init_rd_atom)
        reads = dev.attr.max_qp_init_rd_atom;
    return (struct ibv_qp_attr){
        .path_mtu = dev.port.active_mtu,
        .qkey = QKEY,
        /* Any check that sends more than a few packets takes the 24-bit PSN round to zero. */
        .sq_psn = 0xfffff0 + self.side,
        .qp_access_flags = REMOTE_ACCESS,
        .ah_attr = own_path(target->gid_index),
        .max_rd_atomic = reads,
        .max_dest_rd_atomic = reads,
        .min_rnr_timer = 12, /* 0.64 ms */
        .port_num = target->port,
        .timeout = 17, /* 0.54 s */
        .retry_cnt = 7,
        .rnr_retry = 7, /* without end */
    };
}

static struct ibv_cq *own_cq(struct end *end, uint32_t depth)
{
    /* A device may round a queue's depth up, and checks fill queues to the brim. */
    return MADE(ibv_create_cq(end->pd->context, 4 * depth + 64, end, end->channel, 0));
}

struct end *end_open(struct end_options options)
{
    struct end *end = allocate(sizeof(*end));

    options.depth = options.depth ? options.depth : 32;
    options.sges = options.sges ? options.sges : USUAL_SGES;
    end->transport = options.transport ? options.transport : self.transport;
    end->size = options.size ? options.size : 64 * KIB;
    end->id = options.id;
    end->pd = options.pd ? options.pd : dev.pd;
    if (options.id)
        end->pd = MADE(ibv_alloc_pd(options.id->verbs));
    if (options.channel)
        end->channel = MADE(ibv_create_comp_channel(end->pd->context));
    end->send_cq = options.send_cq ? options.send_cq : own_cq(end, options.depth);
    end->recv_cq = options.recv_cq ? options.recv_cq : own_cq(end, options.depth);
    end->srq = options.srq;
    if (end->transport == XRC)
        create_xrc_receiver(end, &options);
    create_qp(end, &options);

    end->buffer = allocate(end->size + GRH_SIZE);
    end->mr = make_mr(end->pd, end->buffer, end->size + (end->transport == UD ? GRH_SIZE : 0),
                      FULL_ACCESS | options.extra_access);
    end->attr = usual_attributes();
    end->next = open_ends;
    open_ends = end;
    return end;
}

void end_destroy_qp(struct end *end)
{
    if (end->qp && end->id)
        rdma_destroy_qp(end->id);
    else if (end->qp)
        MUST(ibv_destroy_qp(end->qp));
    if (end->xrc_recv_qp)
        MUST(ibv_destroy_qp(end->xrc_recv_qp));
    end->qp = end->xrc_recv_qp = NULL;
}

void end_destroy_all_qps(void)
{
    for (struct end *end = open_ends; end; end = end->next) {
        /* A window of type 2A that is still bound holds on to its QP. */
        if (end->qp && !end->id) {
            EXPECT_EITHER(ibv_destroy_qp(end->qp), 0, EBUSY);
            end->qp = NULL;
        }
        end_destroy_qp(end);
    }
}

void end_close(struct end *end)
{
    struct end **link = &open_ends;

    end_destroy_qp(end);
    if (end->xrcd) {
        MUST(ibv_destroy_srq(end->srq));
        MUST(ibv_close_xrcd(end->xrcd));
    }
    if (end->ah)
        MUST(ibv_destroy_ah(end->ah));
    MUST(ibv_dereg_mr(end->mr));
    MUST(ibv_destroy_cq(end->send_cq));
    MUST(ibv_destroy_cq(end->recv_cq));
    if (end->channel)
        MUST(ibv_destroy_comp_channel(end->channel));
    if (end->id)
        MUST(ibv_dealloc_pd(end->pd));
    while (*link != end)
        link = &(*link)->next;
    *link = end->next;
    munmap(end->buffer, end->size + GRH_SIZE);
    munmap(end, sizeof(*end));
}
