/* mistakes NAME: a small wrong program for each explanation, and for each finding of --strict. */
#include "rig.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

static struct end a, b;

static void open_both(enum ibv_qp_type type)
{
    open_end(&a, type, false);
    open_end(&b, type, false);
    a.attr.timeout = 6;
}

static void join_both(void)
{
    REQUIRE(!join(&a, b.card) && !join(&b, a.card));
}

static void finish(struct request request)
{
    REQUIRE(!post(&a, request));
    puts(ibv_wc_status_str(await_completion(&a).status));
}

static void join_and(enum ibv_wr_opcode opcode, uint32_t length)
{
    join_both();
    finish(make_request(&a, opcode, length));
}

static void send_datagram(uint32_t qkey, uint32_t room)
{
    if (a.qp->qp_type != IBV_QPT_UD)
        open_both(IBV_QPT_UD);
    join_both();

    struct request request = make_request(&a, IBV_WR_SEND, 64);

    request.wr.wr.ud.ah = ibv_create_ah(a.pd, &a.attr.ah_attr);
    request.wr.wr.ud.remote_qpn = b.card.qpn;
    request.wr.wr.ud.remote_qkey = qkey;
    REQUIRE(!post_receive(&b, room));
    finish(request);
    pause();
}

#define MISTAKE(name) static void name(void)

MISTAKE(none)
{
    REQUIRE(!post_receive(&b, 8) && !post_receive(&b, 8));
    join_and(IBV_WR_SEND, 8);
    finish(make_request(&a, IBV_WR_RDMA_WRITE, BUFFER_SIZE));
    finish(make_request(&a, IBV_WR_RDMA_READ, BUFFER_SIZE));
    REQUIRE(!move_to(&b, IBV_QPS_ERR, 0));
    close_end(&a);
    close_end(&b);
}

MISTAKE(wrong_gid)
{
    b.card.gid.raw[15] ^= 0x40;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(wrong_qpn)
{
    b.card.qpn = 0x42;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(peer_has_wrong_qpn)
{
    a.card.qpn = 0x42;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(wrong_psn)
{
    a.attr.sq_psn = 0x500;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(stale_psn)
{
    b.attr.rq_psn = 0x500;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(no_grh)
{
    a.attr.ah_attr.is_global = 0;
    puts(strerror(join(&a, b.card)));
}

MISTAKE(wrong_lid)
{
    b.card.lid = 77;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(lid_of_another_port)
{
    b.card.lid--;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(peer_has_wrong_lid)
{
    a.card.lid = 77;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(wrong_gid_with_lid)
{
    a.attr.ah_attr.is_global = 1;
    wrong_gid();
}

MISTAKE(wrong_pkey)
{
    b.attr.pkey_index = 1;
    REQUIRE(!move_to(&b, IBV_QPS_INIT, IBV_QP_PKEY_INDEX));
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(datagram_to_wrong_lid)
{
    open_both(IBV_QPT_UD);
    b.card.lid = 77;
    send_datagram(QKEY, 128);
}

MISTAKE(datagram_with_wrong_pkey)
{
    open_both(IBV_QPT_UD);
    a.attr.pkey_index = 1;
    REQUIRE(!move_to(&a, IBV_QPS_INIT, IBV_QP_PKEY_INDEX));
    send_datagram(QKEY, 128);
}

MISTAKE(missing_attribute)
{
    puts(strerror(move_to(&a, IBV_QPS_RTR, IBV_QP_DEST_QPN)));
}

MISTAKE(peer_not_ready)
{
    REQUIRE(!join(&a, b.card));
    finish(make_request(&a, IBV_WR_SEND, 8));
}

MISTAKE(peer_in_error)
{
    join_both();
    REQUIRE(!move_to(&b, IBV_QPS_ERR, 0));
    finish(make_request(&a, IBV_WR_SEND, 8));
}

MISTAKE(peer_dead)
{
    struct card *card =
        mmap(NULL, sizeof(*card), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();

    if (!child) {
        open_end(&b, IBV_QPT_RC, false);
        *card = b.card;
        raise(SIGSTOP);
    }
    REQUIRE(waitpid(child, NULL, WUNTRACED) == child && !join(&a, *card));
    REQUIRE(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    finish(make_request(&a, IBV_WR_SEND, 8));
}

MISTAKE(unequal_mtu)
{
    b.attr.path_mtu = IBV_MTU_512;
    join_and(IBV_WR_RDMA_WRITE, 4096);
}

MISTAKE(no_receive)
{
    a.attr.rnr_retry = 1;
    join_and(IBV_WR_SEND, 8);
}

MISTAKE(no_receive_for_ever)
{
    join_and(IBV_WR_SEND, 8);
}

MISTAKE(small_receive)
{
    REQUIRE(!post_receive(&b, 100));
    join_and(IBV_WR_SEND, 200);
}

MISTAKE(no_room_for_grh)
{
    send_datagram(QKEY, 64);
}

MISTAKE(wrong_qkey)
{
    send_datagram(0x2222, 200);
}

MISTAKE(all_unsignaled)
{
    int error;

    join_both();

    struct request request = make_request(&a, IBV_WR_RDMA_WRITE, 8);

    request.wr.send_flags = 0;
    while (!(error = post(&a, request)))
        continue;
    puts(strerror(error));
}

MISTAKE(cq_overrun)
{
    REQUIRE(!ibv_resize_cq(a.cq, 2));
    join_both();
    for (int i = 0; i < 3; i++)
        REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8)));
    pause();
}

MISTAKE(region_right)
{
    register_buffer(&b, b.pd, IBV_ACCESS_LOCAL_WRITE);
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(local_region_right)
{
    register_buffer(&a, a.pd, 0);
    join_and(IBV_WR_RDMA_READ, 8);
}

MISTAKE(qp_right)
{
    b.attr.qp_access_flags = 0;
    REQUIRE(!move_to(&b, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS));
    join_and(IBV_WR_RDMA_READ, 8);
}

MISTAKE(bad_rkey)
{
    b.card.rkey ^= 0x100;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(bad_lkey)
{
    a.mr->lkey ^= 0x100;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(remote_range)
{
    b.card.address += BUFFER_SIZE - 4000;
    join_and(IBV_WR_RDMA_WRITE, 4096);
}

MISTAKE(local_range)
{
    a.buffer -= 16;
    join_and(IBV_WR_RDMA_WRITE, 64);
}

MISTAKE(wrong_pd)
{
    register_buffer(&a, ibv_alloc_pd(a.context), ALL_RIGHTS);
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(deregistered)
{
    REQUIRE(!post_receive(&b, 8) && !ibv_dereg_mr(b.mr));
    join_and(IBV_WR_SEND, 8);
}

MISTAKE(unaligned_atomic)
{
    b.card.address += 4;
    join_and(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
}

MISTAKE(read_depth)
{
    b.attr.max_dest_rd_atomic = 0;
    join_and(IBV_WR_RDMA_READ, 8);
}

MISTAKE(unacknowledged_cq_event)
{
    struct ibv_cq *cq;
    void *context;

    REQUIRE(!ibv_req_notify_cq(a.cq, 0));
    join_and(IBV_WR_RDMA_WRITE, 8);
    REQUIRE(!ibv_get_cq_event(a.channel, &cq, &context));
    close_end(&a);
}

MISTAKE(unacknowledged_async_event)
{
    struct ibv_async_event event;

    bad_rkey();
    REQUIRE(!ibv_get_async_event(b.context, &event));
    close_end(&b);
}

MISTAKE(limit_exceeded)
{
    struct ibv_qp_init_attr request = qp_request(&a, IBV_QPT_RC);

    request.cap.max_send_wr = 1000000;
    REQUIRE(!ibv_create_qp(a.pd, &request));
    puts(strerror(errno));
}

/* From here on, a card might let each pass. */

MISTAKE(buffer_reused)
{
    join_both();
    REQUIRE(!post(&a, make_request(&a, IBV_WR_SEND, 64)));
    a.buffer[63] = 1;
    REQUIRE(!post_receive(&b, 64));
    puts(ibv_wc_status_str(await_completion(&a).status));
}

MISTAKE(unmapped_source)
{
    REQUIRE(!munmap(a.buffer + BUFFER_SIZE / 2, BUFFER_SIZE / 2));
    join_and(IBV_WR_RDMA_WRITE, BUFFER_SIZE);
}

MISTAKE(unmapped_target)
{
    REQUIRE(!munmap(b.buffer + BUFFER_SIZE / 2, BUFFER_SIZE / 2));
    join_and(IBV_WR_RDMA_WRITE, BUFFER_SIZE);
}

MISTAKE(trusts_failed_completion)
{
    REQUIRE(!post_receive(&a, 8) && !move_to(&a, IBV_QPS_ERR, 0));

    struct ibv_wc wc = await_completion(&a);

    REQUIRE(wc.wr_id == 9 && wc.status == IBV_WC_WR_FLUSH_ERR && wc.qp_num == a.card.qpn);
    puts(wc.opcode == IBV_WC_RECV ? "success" : "no receive");
}

MISTAKE(lkey_as_rkey)
{
    b.card.rkey = b.mr->lkey;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

MISTAKE(rkey_as_lkey)
{
    a.mr->lkey = a.mr->rkey;
    join_and(IBV_WR_RDMA_WRITE, 8);
}

/* It would now wait for an event, and the completion came before the arming. */
MISTAKE(no_poll_after_arming)
{
    struct ibv_cq *cq;
    void *context;

    join_both();
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8))); /* the first takes longer */
    await_completion(&a);
    REQUIRE(!post(&a, make_request(&a, IBV_WR_RDMA_WRITE, 8)) && !ibv_req_notify_cq(a.cq, 0));
    await_completion(&a);
    REQUIRE(!fcntl(a.channel->fd, F_SETFL, O_NONBLOCK));
    puts(ibv_get_cq_event(a.channel, &cq, &context) ? "no event" : "success");
}

MISTAKE(leak)
{
    for (int i = 0; i < 3; i++)
        REQUIRE(ibv_alloc_pd(a.context)); /* the leak */
    close_end(&a);
    close_end(&b);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*make)(void);
    } mistakes[] = {
#define M(name) {#name, name}
        M(none),
        M(wrong_gid),
        M(wrong_qpn),
        M(peer_has_wrong_qpn),
        M(wrong_psn),
        M(stale_psn),
        M(no_grh),
        M(wrong_lid),
        M(lid_of_another_port),
        M(peer_has_wrong_lid),
        M(wrong_gid_with_lid),
        M(wrong_pkey),
        M(datagram_to_wrong_lid),
        M(datagram_with_wrong_pkey),
        M(missing_attribute),
        M(peer_not_ready),
        M(peer_in_error),
        M(peer_dead),
        M(unequal_mtu),
        M(no_receive),
        M(no_receive_for_ever),
        M(small_receive),
        M(no_room_for_grh),
        M(wrong_qkey),
        M(all_unsignaled),
        M(cq_overrun),
        M(region_right),
        M(local_region_right),
        M(qp_right),
        M(bad_rkey),
        M(bad_lkey),
        M(remote_range),
        M(local_range),
        M(wrong_pd),
        M(deregistered),
        M(unaligned_atomic),
        M(read_depth),
        M(unacknowledged_cq_event),
        M(unacknowledged_async_event),
        M(limit_exceeded),
        M(buffer_reused),
        M(unmapped_source),
        M(unmapped_target),
        M(trusts_failed_completion),
        M(lkey_as_rkey),
        M(rkey_as_lkey),
        M(no_poll_after_arming),
        M(leak),
    };

    setlinebuf(stdout);
    for (size_t i = 0; argc == 2 && i < sizeof(mistakes) / sizeof(*mistakes); i++) {
        if (strcmp(argv[1], mistakes[i].name) == 0) {
            open_both(IBV_QPT_RC);
            mistakes[i].make();
            return 0;
        }
    }
    return 2;
}
